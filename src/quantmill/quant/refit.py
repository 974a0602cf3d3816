"""A refit moves a matrix towards the weights with which drifted inputs would give its original outputs."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from quantmill.quant import precision
from quantmill.quant.factor import Factor

_SAMPLED_ROWS = 64


class Shortfalls:
    """This sums the drifted inputs times what the outputs lack, for weights that all read one input.

    The weights are [matrices, rows, columns]. Where they have far more rows than columns, it is cheaper to sum what
    the inputs lack, and to multiply by the weights once at the end.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights, first = weights, next(iter(weights.values()))
        count, _, columns = first.shape
        tall = sum(own.shape[1] for own in weights.values()) >= 2 * columns
        self._of_inputs = first.new_zeros(count, columns, columns) if tall else None
        self._of_outputs = {} if tall else {name: own.new_zeros(own.shape) for name, own in weights.items()}

    def add(self, original: Tensor, drifted: Tensor, matrix: int) -> None:
        """Add the inputs [tokens, columns] of one matrix. Every token counts equally, whatever its length."""
        shifts = (original - drifted) / drifted.square().sum(1, keepdim=True).clamp_(min=1e-30)
        shorten = precision.halved if precision.halves(drifted) else Tensor.detach
        drifted = shorten(drifted)
        if self._of_inputs is not None:
            self._of_inputs[matrix] += shorten(shifts).T @ drifted
        for name, sums in self._of_outputs.items():
            sums[matrix] += shorten(shifts @ self._weights[name][matrix].T).T @ drifted

    def sums(self, name: str, rows: Tensor | slice) -> Tensor:
        """Return the sums so far for some rows of these weights. For a slice they may be a view."""
        if self._of_inputs is None:
            return self._of_outputs[name][:, rows]
        return self._weights[name][:, rows] @ self._of_inputs


def sampled_rows(count: int) -> slice:
    """Select the rows from which the noise of a refit is estimated."""
    return slice(None, None, count // _SAMPLED_ROWS | 1)


def to_step(sums: Tensor, early: Tensor, part: float, factor: Factor) -> None:
    """Turn one matrix's sums into the step to its least-squares refit, shortened by the share of it that is noise.

    `early` has the sampled rows of `sums` after the first `part` of the tokens. The noise is what those tokens and the
    others disagree on. A whole step would add more error than it removes.
    """
    if not 0 < part < 1:
        sums.zero_()
        return
    sample = sums[:, sampled_rows(sums.shape[1])].clone()
    spread = (early - part * sample) / math.sqrt(part * (1 - part))
    refit, noise = factor.solve(torch.cat([sample, spread], 1)).chunk(2, 1)
    share = (1 - (noise * spread).sum() / (refit * sample).sum().clamp(min=1e-30)).clamp(min=0)
    for slab in sums.split(sums.shape[2], 1):  # Solving copies its rows several times, and a head has very many.
        slab.copy_(factor.solve(slab).mul_(share))
