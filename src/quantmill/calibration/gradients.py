"""The gradients at a matrix's outputs say how much its errors cost, and which of its inputs matter most."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantmill.calibration.hessians import ActivationStatistics
from quantmill.model.hooks import Watcher
from quantmill.model.matrices import Matrix
from quantmill.quant import activations
from quantmill.quant.moments import Moments
from quantmill.quant.sensitivity import Sketch
from quantmill.quant.sinks import Candidates, Sinks


@dataclass
class Gradients:
    """This sums up the gradients of one tensor over the held-out tokens."""

    parameter: str
    rows: Tensor | None  # These are its rows in that parameter, if they are not in order.
    sketch: Sketch
    halves: list[Moments]  # Each half of the tokens gives a Hessian of the outputs, if the tensor is to have one.
    energy: Tensor  # This would be the loss if every weight were off by the same small amount.
    coarse_loss: Tensor  # Inputs that are rounded in blocks of 256, and not of 32, would add this loss.
    costliest: Candidates | None = None  # The head and the embeddings have none.
    costliest_first: Candidates | None = None  # These are among the first tokens.

    @staticmethod
    def empty(matrix: Matrix, parameters: Mapping[str, Tensor], *, output_hessian: bool = False) -> "Gradients":
        weights, (count, rows, _) = matrix.weights(parameters), matrix.shape
        sizes = torch.stack([torch.cat([some.norm(dim=1) for some in own.split(4096)]) for own in weights])
        sample = weights[:, Sketch.trial_rows(count, rows)].clone()  # Rows of paged experts come to the device.
        halves = [Moments.empty(1, rows, weights.device) for _ in range(2)] if output_hessian else []
        reordered = matrix.rows if isinstance(matrix.rows, Tensor) else None
        energy, coarse_loss = weights.new_zeros(()), weights.new_zeros(())
        return Gradients(matrix.parameter, reordered, Sketch.empty(sample, sizes), halves, energy, coarse_loss)

    def sinks(self) -> Sinks:
        assert self.costliest and self.costliest_first
        return self.costliest.sinks(self.energy, self.costliest_first)


def watcher(
    matrices: Sequence[Matrix],
    inputs: ActivationStatistics | None,
    gradients: Mapping[str, Gradients],
    *,
    rough: bool = False,
) -> Watcher:
    """Return a watcher that adds to the statistics of these matrices' inputs, and later to their gradients.

    With `rough` the inputs give only diagonals, and the gradients may be multiplied in bfloat16. Without `inputs` it
    watches first tokens, which add only to the predicted losses and the sinks.
    """
    observe = inputs.watcher(matrices, hessians=not rough) if inputs else None

    def watch(parameter: str, index: int, vectors: Tensor) -> Callable[[Tensor], None] | None:
        if observe:
            observe(parameter, index, vectors)
        own = [matrix for matrix in matrices if matrix.parameter == parameter and vectors.is_floating_point()]
        return partial(listen, own, index, vectors.detach().reshape(-1, vectors.shape[-1])) if own else None

    def listen(own: Sequence[Matrix], index: int, vectors: Tensor, gradient: Tensor) -> None:
        for matrix in own:
            found, slopes = gradients[matrix.name], gradient.reshape(len(vectors), -1)[:, matrix.rows]
            ordered, costs = vectors[:, matrix.columns], (slopes.norm(dim=1) * vectors.norm(dim=1)).square()
            found.sketch.add(ordered, slopes, index)
            if candidates := found.costliest if inputs else found.costliest_first:
                candidates.add(ordered, costs, index)
            if inputs:
                found.energy += costs.sum()
                found.coarse_loss += activations.coarse_loss(ordered, slopes, found.sketch.sizes[index])
                for moments, half in zip(found.halves, slopes.tensor_split(2), strict=False):
                    moments.add(half, rough=rough)

    return watch
