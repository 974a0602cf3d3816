"""This module gives the 95% interval of a ratio of KLDs, by resampling the documents that the files were scored on.

The ratio is a product of the files' total KLDs, each raised to a power: 1 and -1 for two files, or 1, -w and w - 1
against a point between two. The jackknife leaves out one document at a time from all the files together, so whatever
they have in common cancels.

A few documents often hold most of a KLD. An interval that takes their number at face value then covers only 83 to 93%
of the time, and so the degrees of freedom here count documents by their weight, as Bell and McCaffrey's do.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantmill.maths.divergence import Floats

_LEAST_REST = 1e-6  # Each total must have at least this share outside its largest document.


class _Jackknife(NamedTuple):
    variance: float
    bias: float
    freedom: float


def log_margins(sets: Sequence[Floats], powers: Sequence[float]) -> tuple[float, float] | None:
    """Return how far the interval reaches below and above the mean log ratio of some evaluation sets.

    Each set is an array of [documents, files] with sums of KLD. There is no interval if a set has only one document
    that counts.
    """
    from scipy.special import stdtrit

    shares = [sums / sums.sum(axis=0) for sums in sets]
    if any(own.max() > 1 - _LEAST_REST for own in shares):
        return None
    variances, biases, freedoms = np.array([_jackknife(own, np.array(powers)) for own in shares]).T
    if not variances.any():
        return 0.0, 0.0
    parts = variances / variances.sum()
    freedom = 1 / (parts**2 / freedoms).sum()  # This is Welch and Satterthwaite's rule.
    margin, bias = stdtrit(freedom, 0.975) * np.sqrt(variances.sum()) / len(sets), biases.mean()
    return float(margin + max(bias, 0)), float(margin + max(-bias, 0))


def _jackknife(shares: Floats, powers: Floats) -> _Jackknife:
    count = len(shares)
    shifts = (np.log1p(-shares) * powers).sum(axis=1)  # Without each document, the log ratio changes by this much.
    variance, bias = (count - 1) / count * (shifts**2).sum(), (count - 1) * shifts.mean()
    return _Jackknife(variance, bias, _freedom(shares.mean(axis=1)))


def _freedom(weights: Floats) -> float:
    """Return the degrees of freedom of the jackknife's variance for a mean with these weights, which add up to 1.

    Equal weights give one less than their number, and a single large one gives little more than 1.
    """
    leverage = weights / (1 - weights)
    residuals = np.eye(len(weights)) - weights[:, None] - weights + weights @ weights  # This is their covariance.
    shifts = leverage[:, None] * residuals * leverage
    return max(1.0, float(np.trace(shifts) ** 2 / (shifts**2).sum()))
