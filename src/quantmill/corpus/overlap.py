"""An evaluation set may share text with a calibration set, and the share of it is measured in tokens."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from quantmill.corpus.windows import Window

NOTABLE_SHARE = 0.01  # With this much overlap, a measurement flatters the variants that were calibrated.
RUN_TOKENS = 24  # Chance and common phrases give shorter runs.
_TEMPLATE_RUN_TOKENS = 6

Tokens = Sequence[int]


def scored_runs(windows: Iterable[Window]) -> list[Tokens]:
    """Return the texts that an evaluation set is judged on. Prompts that it only reads may be shared."""
    return [
        window.tokens[start:stop] for window in windows for start, stop in window.scored or [(0, len(window.tokens))]
    ]


def shared_share(evaluation: Sequence[Tokens], calibration: Sequence[Tokens], template: Sequence[Tokens]) -> float:
    """Return the share of evaluation tokens that lie in a run found in both. A template's own text does not count."""
    size = min(RUN_TOKENS, len(calibration[0]) - 1)
    if len({len(window) for window in evaluation}) == 1:  # Windows may be short, but a short reply proves nothing.
        size = min(size, max(len(evaluation[0]) - 1, _TEMPLATE_RUN_TOKENS + 1))
    known = {run for window in calibration for _, run in _runs(window, size)}
    boilerplate = {run for tokens in template for _, run in _runs(tokens, _TEMPLATE_RUN_TOKENS)}
    shared = 0
    for window in evaluation:
        masked = list(window)
        for start, run in _runs(window, _TEMPLATE_RUN_TOKENS):
            if run in boilerplate:
                masked[start : start + _TEMPLATE_RUN_TOKENS] = [-1] * _TEMPLATE_RUN_TOKENS
        found = [start for start, run in _runs(masked, size) if run in known]
        # Indentation and rules are long runs of few tokens.
        varied = [start for start in found if len(set(window[start : start + size])) > size / 3]
        shared += len({start + at for start in varied for at in range(size)})
    return shared / sum(map(len, evaluation))


def common_runs(few: Iterable[Tokens], many: Iterable[Tokens]) -> set[int]:
    """Return the hashes of the runs that two sets of texts share. Memory grows only with the first set."""
    known = {run for tokens in few for _, run in _runs(tokens, RUN_TOKENS)}
    return known.intersection(run for tokens in many for _, run in _runs(tokens, RUN_TOKENS))


def within_runs(tokens: Tokens, runs: Collection[int]) -> NDArray[np.bool_]:
    """Say of each token whether it lies in one of these runs."""
    mask = np.zeros(len(tokens), dtype=np.bool_)
    for start, run in _runs(tokens, RUN_TOKENS):
        if run in runs:
            mask[start : start + RUN_TOKENS] = True
    return mask


def _runs(tokens: Tokens, size: int) -> Iterator[tuple[int, int]]:
    return ((start, hash(tuple(tokens[start : start + size]))) for start in range(len(tokens) - size + 1))
