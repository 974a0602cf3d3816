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
    """This is one Gauss-Newton step for each of a tensor's matrices. The loss is a sum of squares over tokens."""

    moments: Moments
    descent: Tensor  # This is minus the gradient of the loss, [matrices, rows, columns].
    curvature: Tensor  # The loss depends this much on each row.

    @staticmethod
    def empty(shape: tuple[int, int, int], device: str, home: str) -> "Regression":
        """The gradient, which is as large as the tensor, is kept on the device `home`."""
        moments = Moments.empty(shape[0], shape[2], torch.device(device))
        return Regression(moments, torch.zeros(shape, device=home), torch.zeros(shape[1], device=device))

    def add(self, matrix: int, inputs: Tensor, descents: Tensor, probes: Tensor) -> None:
        """Add the inputs [tokens, columns] of one matrix, with two gradients [tokens, rows] at its outputs.

        `descents` is that of the errors. `probes` is that of random signs in their place, and so shows how much of a
        change of the outputs arrives where the errors are. For an expert this includes the routing weight.
        """
        lengths = inputs.norm(dim=1) * probes.square().mean(1).sqrt()
        shares = capped(lengths)
        self.moments.add(inputs, matrix, lengths * shares, rough=True)
        self.curvature += probes.square().sum(0)
        shorten = precision.halved if precision.halves(inputs) else Tensor.detach
        self.descent[matrix] += (shorten(descents * shares.square()[:, None]).T @ shorten(inputs)).to(self.descent)

    def step(self) -> Tensor:
        """Return the change [matrices, rows, columns], in the place of the gradient."""
        diagonal = self.moments.diagonal
        counts = torch.tensor(self.moments.counts, device=diagonal.device).clamp(min=1)[:, None]
        diagonal = diagonal + diagonal.median(1, keepdim=True).values * (_RIDGE * diagonal.shape[1] / counts)
        factor = factorize(replace(self.moments, diagonal=diagonal), STEP, together=STEP)
        rows = (self.curvature / self.curvature.mean() + _ROW_DAMPING) / (1 + _ROW_DAMPING)
        traces = diagonal.sum(1).clamp(min=1e-20)  # A factor's Hessian has been divided by its trace.
        for index, descent in enumerate(self.descent):
            solved = factor[index : index + 1].solve(descent[None].to(diagonal.device))[0]
            descent.copy_(solved / (traces[index] * rows[:, None]))
        return self.descent


def capped(lengths: Tensor) -> Tensor:
    """Return the factors that shorten these lengths to a few times their median, so that no outlier rules a fit."""
    return (_MOST_RATIO * lengths.median() / lengths.clamp(min=1e-30)).clamp(max=1)
