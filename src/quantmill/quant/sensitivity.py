"""The KL divergence that a tensor adds on each grid is predicted from tokens held out of its Hessian.

Let g be the gradient, at a matrix's output, of the log-probability of tokens drawn from the model itself. An error E in
the weights then adds half the square of the sum of g'Ex over a passage. Taking that product token by token, and not as
a product of two averages, is what keeps massive activations from being overrated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from quantmill.quant import solver
from quantmill.quant.factor import Factor, factorize
from quantmill.quant.grids import Grid
from quantmill.quant.moments import Moments

_ROWS, _EXPERT_ROWS = 64, 8  # This many rows of a matrix are rounded on trial.
_PASSAGE = 128  # A passage has this many tokens.
_SLOTS = 64  # The passages that share a slot are independent, so their squares still add up.
_LEVEL_GRIDS = 3  # The sketch weighs the errors of this many grids, which averages out some of its noise.


class Losses(NamedTuple):
    """These are predicted KL divergences, in nats for each token."""

    plain: float
    compensated: float


class Estimate(NamedTuple):
    """The losses are those on the grids that were tried. With the other two figures, `predict` serves any grid."""

    losses: dict[str, Losses]
    level: float  # This is the compensated loss for each unit of relative cost.
    growth: float  # Corrections add this much squared error for each unit of relative cost.


@dataclass
class Sketch:
    """This sums a tensor's gradients, passage by passage, onto the few rows that are rounded on trial.

    Each of those stands for many rows, whose gradients are added with random signs and in proportion to their size.
    """

    sample: Tensor  # These are the weights as they will be rounded, [matrices, trial rows, columns].
    sizes: Tensor  # These are the norms of all rows, [matrices, rows].
    trial_sizes: Tensor  # These are the trial rows' norms at that time, which a later fold does not change.
    gradients: Tensor  # Its shape is [matrices, slots, trial rows, columns].
    passages: list[int]  # Each matrix has had this many passages so far.

    @staticmethod
    def trial_rows(matrices: int, rows: int) -> list[int]:
        count = min(rows, _ROWS if matrices == 1 else _EXPERT_ROWS)
        return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:count].tolist()

    @staticmethod
    def empty(sample: Tensor, sizes: Tensor) -> "Sketch":
        slots = _SLOTS if len(sample) == 1 else _SLOTS // 4
        gradients = sample.new_zeros(len(sample), slots, *sample.shape[1:])
        return Sketch(sample, sizes, sample.norm(dim=2, keepdim=True), gradients, [0] * len(sample))

    def add(self, inputs: Tensor, gradients: Tensor, matrix: int) -> None:
        """Add a matrix product of `inputs` [tokens, columns] whose output had these `gradients` [tokens, rows]."""
        count = self.sample.shape[1]
        signed = gradients * self._signed_sizes(matrix)
        if spare := -signed.shape[1] % count:
            signed = functional.pad(signed, (0, spare))
        self._accumulate(signed.view(len(signed), -1, count).sum(1), inputs, matrix)

    def add_lookups(self, rows: Tensor, gradients: Tensor) -> None:
        """Add `rows` that were looked up as embeddings and had these `gradients` [tokens, columns]."""
        count = self.sample.shape[1]
        self._accumulate(functional.one_hot(rows % count, count) * self._signed_sizes(0)[rows, None], gradients, 0)

    def loss(self, errors: Tensor) -> Tensor:
        """Return the loss over all tokens, if every row had errors like these of the trial rows."""
        relative = errors / self.trial_sizes.clamp(min=1e-20)
        squares: Tensor = (self.gradients * relative[:, None]).sum(3).square().sum((1, 2))
        return (squares * self._blank_correction()).sum() / 2

    def _blank_correction(self) -> Tensor:
        """Return the factor that makes up for trial rows of zeros, such as the padding of a vocabulary."""
        return self.sample.shape[1] / self.sample.any(2).sum(1).clamp(min=1)

    def _signed_sizes(self, matrix: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.passages[matrix])
        signs = 2 * torch.randint(2, self.sizes.shape[1:], generator=generator) - 1
        return self.sizes[matrix] * signs.to(self.sizes.device)

    def _accumulate(self, folded: Tensor, vectors: Tensor, matrix: int) -> None:
        for left, right in zip(folded.split(_PASSAGE), vectors.split(_PASSAGE), strict=True):
            self.gradients[matrix, self.passages[matrix] % self.gradients.shape[1]].addmm_(left.T, right)
            self.passages[matrix] += 1


class Trial(NamedTuple):
    sketch: Sketch
    inputs: Factor  # This comes from other tokens than the sketch does.


def estimate(trials: Sequence[Trial], grids: Mapping[str, Grid], tokens: int) -> list[Estimate]:
    """Predict the losses of tensors whose samples have one shape, without running the solver.

    The solver's steps miss their aims by what plain rounding would, if it knew their costs. Those misses rank the grids
    with little noise. The errors that they would leave follow linearly, and the sketch gives the level of their loss.
    """
    sample = torch.cat([trial.sketch.sample for trial in trials])
    inputs, matrices = Factor.join([trial.inputs for trial in trials]), len(trials[0].sketch.sample)
    squares, left = sample.square().sum(2).clamp(min=1e-30), inputs.compensated_importance()

    def per_trial(rows: Tensor) -> Tensor:
        return (rows / squares).reshape(len(trials), -1).mean(1).clamp(min=1e-30)

    def measured(errors: Tensor) -> Tensor:
        pairs = zip(trials, errors.split(matrices), strict=True)
        return torch.stack([trial.sketch.loss(own) for trial, own in pairs])

    costs, distortions, misses = {}, {}, dict[str, Tensor]()
    for name, grid in grids.items():
        _, errors, rows = solver.plain(sample, grid, left)
        costs[name], distortions[name] = per_trial(rows), per_trial(errors.square().sum(2))
        if len(misses) < _LEVEL_GRIDS:
            misses[name] = errors
    final = inputs.spread_errors(torch.cat([*misses.values()], 1)).chunk(len(misses), 1)
    levels = []
    for (name, own), errors in zip(misses.items(), final, strict=True):
        corrections = per_trial(((errors - own).square() @ left[:, :, None])[..., 0])
        plain = solver.plain(sample, grids[name], inputs.importance).errors
        levels.append(torch.stack([measured(plain) / tokens, measured(errors) / tokens, corrections]) / costs[name])
    plain_level, level, growth = torch.stack(levels).mean(0)

    swelling = {name: _swelling(growth, distortion) for name, distortion in distortions.items()}
    losses = torch.stack([torch.stack([plain_level, level * swelling[name]]) * costs[name] for name in grids])
    by_grid = (dict(zip(grids, map(Losses._make, own), strict=True)) for own in losses.permute(2, 0, 1).tolist())
    return list(map(Estimate, by_grid, level.tolist(), growth.tolist()))


def predict(sample: Tensor, errors: Tensor, costs: Tensor, level: float, growth: float) -> float:
    """Return a tensor's compensated loss on a grid that leaves these errors in its sample, if rounded plainly.

    `costs` is the compensated importance of the columns, and the two figures are those of the tensor's `Estimate`.
    """
    squares = sample.square().sum(2).clamp(min=1e-30)
    cost = ((errors.square() @ costs[:, :, None])[..., 0] / squares).mean()
    distortion = (errors.square().sum(2) / squares).mean()
    return float(level * _swelling(growth, distortion) * cost)


def _swelling(growth: Tensor | float, distortion: Tensor) -> Tensor:
    """Corrections make the weights that are still unrounded larger, and so their errors too, by this factor."""
    return 1 / (1 - growth * distortion).clamp(min=0.5)


def band_height(rows: int, bands: int) -> int:
    return 16 * max(2, round(rows / bands / 16))


def row_factor(halves: Sequence[Moments], sizes: Tensor, bands: int) -> tuple[Factor, float]:
    """Return the factor of a Hessian of outputs, and the share of the loss that is left when rows compensate.

    That share is measured on the second half of the gradients, with a factor from the first.
    """
    first, second = halves
    rows = sizes.shape[1]
    band = band_height(rows, bands)
    trial = factorize(first, band, together=1)
    order = trial.order[0]
    hessian, noise = second.dense(slice(1))[0][order][:, order], sizes.square().mean(0)[order]
    spread = torch.diag(noise.sqrt())  # Each column has the errors that one row's own error leaves in all the rows.
    for feedback, _ in trial.feedback():
        _, height, start = feedback.shape
        spread[start : start + height, :start] -= feedback[0] @ spread[:start, :start]
    share = ((hessian @ spread) * spread).sum() / (hessian.diagonal() @ noise)
    first.merge(second)
    return factorize(first, band, together=1), float(share.nan_to_num(1))
