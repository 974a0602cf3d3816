"""Column scales can make the weights of a group alike, so that they share a scale with less error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantmill.quant.grids import STEP

# A scale is a power of the column's mean square times one of its importance. The third is SINQ's; the last nears AWQ.
POWERS = ((0.0, 0.0), (-0.25, 0.0), (-0.5, 0.0), (-0.375, 0.125))
AWARE = ((0.0, 0.0), (0.0, 0.125), (0.0, 0.25), (0.0, 0.375), (-0.125, 0.125), (-0.125, 0.25), (-0.25, 0.25))
_SINKHORN_ROUNDS = 4
_LIMIT = 8.0
_ROWS = 128


def column_scales(
    consumers: Sequence[Tensor], importance: Tensor, powers: Sequence[tuple[float, float]] = POWERS, group: int = STEP
) -> Tensor:
    """Return the best scales [sets, columns] for each set of the matrices [sets, rows, columns] that read one input.

    Rounding error goes with the largest weight of a group, so that is what the candidates are judged by. If
    `importance` has one set and a consumer several, as the experts that read one norm do, they count as one matrix.
    """
    mean_square, samples = (
        _mean_square(consumers, len(importance)),
        [_sample(own, len(importance)) for own in consumers],
    )
    candidates, losses = [], []
    for of_weights, of_importance in powers:
        scales = mean_square**of_weights * importance**of_importance
        scales = (scales / scales.median(1, keepdim=True).values).clamp(1 / _LIMIT, _LIMIT)
        costs = (importance / scales.square()).unflatten(1, (-1, group)).sum(2)
        loss = torch.zeros_like(costs[:, 0])
        for share, sample in zip(_shares(consumers), samples, strict=True):
            steps = (sample * scales[:, None]).abs_().unflatten(2, (-1, group)).amax(3).square_().mean(1)
            loss += share * (steps * costs).sum(1).clamp(min=1e-30).log()
        candidates.append(scales)
        losses.append(loss)
    return torch.stack(candidates)[torch.stack(losses).argmin(0), torch.arange(len(importance))]


def activation_aware(consumers: Sequence[Tensor], importance: Tensor | None, group: int, start: Tensor) -> Tensor:
    """Refine the scales `start` as AWQ does, so that the columns which meet large activations are rounded finely."""
    if importance is None:
        return start
    scaled = [weights * start[:, None] for weights in consumers]
    return start * column_scales(scaled, importance / start.square(), AWARE, group)


def sinkhorn(weights: Tensor, group: int) -> Tensor:
    """Return SINQ's column scales [sets, columns]. Divided by them, each strip has rows and columns of one spread."""
    squares = weights.square().unflatten(2, (-1, group)).transpose(1, 2).contiguous()
    columns = torch.ones_like(squares[:, :, :1])
    for _ in range(_SINKHORN_ROUNDS):
        rows = (squares @ columns.reciprocal().mT).clamp_(min=1e-30)
        columns = (rows.reciprocal_().mT @ squares).clamp_(min=1e-30)
        columns = (columns / columns.median(3, keepdim=True).values).clamp_(_LIMIT**-2, _LIMIT**2)
    return columns.sqrt_().flatten(1)


def smoothing(consumers: Sequence[Tensor], importance: Tensor) -> Tensor:
    """Return SmoothQuant's scales, with which inputs and weights share each column's uneven mean square equally."""
    scales = (importance / _mean_square(consumers, len(importance))) ** 0.25
    return (scales / scales.median(1, keepdim=True).values).clamp(_LIMIT**-2, _LIMIT**2)


def _mean_square(consumers: Sequence[Tensor], sets: int) -> Tensor:
    squares = [weights.norm(dim=1).square_().unflatten(0, (sets, -1)).sum(1) for weights in consumers]
    parts = zip(_shares(consumers), squares, strict=True)
    mean_square = sum(share * part / part.mean(1, keepdim=True) for share, part in parts)
    return torch.as_tensor(mean_square).nan_to_num(1).clamp(min=1e-12)


def _shares(consumers: Sequence[Tensor]) -> list[float]:
    return [weights.numel() / sum(other.numel() for other in consumers) for weights in consumers]


def _sample(weights: Tensor, sets: int) -> Tensor:
    """Return evenly spaced rows of each set. Joining its matrices first would copy them all."""
    matrices, rows, columns = weights.shape
    own = torch.arange(matrices * rows, device=weights.device).view(sets, -1)
    picked = own[:, :: max(1, own.shape[1] // _ROWS)].flatten()
    return weights[picked // rows, picked % rows].view(sets, -1, columns)
