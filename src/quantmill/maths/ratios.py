"""This module gives the 95% interval of a ratio of KLDs, by resampling the documents that the files were scored on."""

from collections.abc import Sequence

import numpy as np

from quantmill.maths.divergence import Floats


def log_interval(sets: Sequence[Floats], powers: Sequence[float]) -> tuple[float, float] | None:
    """Return the interval of the mean log ratio over evaluation sets, each of which is [documents, files] of sums."""
    from scipy.special import stdtrit

    if any(len(sums) < 2 for sums in sets):
        return None
    centre = np.mean([np.log(sums.sum(0)) @ powers for sums in sets])
    variances = np.array([(len(sums) - 1) * np.var(np.log(sums.sum(0) - sums + 1e-30) @ powers) for sums in sets])
    margin = stdtrit(min(map(len, sets)) - 1, 0.975) * np.sqrt(variances.sum()) / len(sets)
    return float(centre - margin), float(centre + margin)
