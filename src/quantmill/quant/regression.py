"""A ridge regression finds the change of a matrix that best cancels an error further on in the model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantmill.quant import precision
from quantmill.quant.factor import factorize
from quantmill.quant.grids import STEP
from quantmill.quant.moments import Moments

_RIDGE = 10  # The ridge is this many times a typical column's share of the Hessian, at one token for each column.
_MOST_RATIO = 3  # No token counts for more than this many times the median, in length.
_ROW_DAMPING = 0.1


@dataclass
class Regression:
    """This is one Gauss-Newton step for a matrix. The loss is a sum of squares over tokens."""

    moments: Moments
    descent: Tensor  # This is minus the gradient of the loss, [rows, columns].
    curvature: Tensor  # The loss depends this much on each row.

    @staticmethod
    def empty(rows: int, columns: int, device: str) -> "Regression":
        moments = Moments.empty(1, columns, torch.device(device))
        return Regression(moments, torch.zeros(rows, columns, device=device), torch.zeros(rows, device=device))

    def add(self, inputs: Tensor, descents: Tensor, probes: Tensor) -> None:
        """Add the inputs [tokens, columns] with two gradients [tokens, rows] at the outputs.

        `descents` is that of the errors. `probes` is that of random signs in their place, and so shows how much of a
        change of the outputs arrives where the errors are.
        """
        lengths = inputs.norm(dim=1) * probes.square().mean(1).sqrt()
        shares = capped(lengths)
        self.moments.add(inputs, 0, lengths * shares, rough=True)
        self.curvature += probes.square().sum(0)
        shorten = precision.halved if precision.halves(inputs) else Tensor.detach
        self.descent += shorten(descents * shares.square()[:, None]).T @ shorten(inputs)

    def step(self) -> Tensor:
        """Return the change [rows, columns]."""
        diagonal, (count,) = self.moments.diagonal, self.moments.counts
        diagonal = diagonal + diagonal.median() * (_RIDGE * diagonal.shape[1] / count)
        factor = factorize(replace(self.moments, diagonal=diagonal), STEP, together=STEP)
        rows = (self.curvature / self.curvature.mean() + _ROW_DAMPING) / (1 + _ROW_DAMPING)
        trace = diagonal.sum().clamp(min=1e-20)  # A factor's Hessian has been divided by its trace.
        return factor.solve(self.descent[None])[0].div_(trace * rows[:, None])


def capped(lengths: Tensor) -> Tensor:
    """Return the factors that shorten these lengths to a few times their median, so that no outlier rules a fit."""
    return (_MOST_RATIO * lengths.median() / lengths.clamp(min=1e-30)).clamp(max=1)
