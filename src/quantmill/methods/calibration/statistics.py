"""This module gathers the second moments of the activations that enter weight matrices."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quantmill.errors import QuantmillError
from quantmill.model.hooks import Watcher
from quantmill.model.matrices import Matrix
from quantmill.model.shapes import pools_experts
from quantmill.quant import factor
from quantmill.quant.moments import Moments


@dataclass
class ActivationStatistics:
    """Matrices that read the same input share one set of moments, under the name of the first, which is their owner."""

    owners: dict[str, str] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    folded: dict[str, Tensor] = field(default_factory=dict)  # These scales have since multiplied a matrix's columns.

    def watcher(
        self, matrices: Sequence[Matrix], *, hessians: bool = True, rough: bool = False, share_experts: bool = True
    ) -> Watcher:
        """Return a watcher that adds the inputs of these matrices. Without `hessians` it keeps only the diagonals.

        `rough` allows products in bfloat16, and `share_experts` lets two tensors of experts have one owner.
        """
        # The reference is weak because the input's graph holds this watcher, in a cycle that Python cannot collect.
        last: tuple[weakref.ref[Tensor], int, str] | None = None

        def watch(parameter: str, index: int, inputs: Tensor) -> None:
            nonlocal last
            for matrix in (m for m in matrices if m.parameter == parameter and inputs.is_floating_point()):
                name, (count, _, columns) = matrix.name, matrix.shape
                shares = isinstance(matrix.columns, slice) and (share_experts or not matrix.fused)
                owner = last[2] if shares and last and last[0]() is inputs and last[1] == index else name
                if self.owners.setdefault(name, owner) != name:
                    continue
                if name not in self.moments:
                    hessian_count = hessians * (1 if pools_experts(name, matrix.shape) else count)
                    self.moments[name] = Moments.empty(count, columns, inputs.device, hessian_count)
                self.moments[name].add(inputs.detach().reshape(-1, columns)[:, matrix.columns], index, rough=rough)
                last = (weakref.ref(inputs), index, name) if shares else None

        return watch

    def check(self) -> None:
        for name, moments in self.moments.items():
            if not moments.diagonal.isfinite().all():
                raise QuantmillError(f"the input of {name} is not finite; check the model's weights up to there")

    def cast(self, dtype: torch.dtype) -> "ActivationStatistics":
        return ActivationStatistics(self.owners, {name: found.cast(dtype) for name, found in self.moments.items()})

    def unreached(self, matrices: Iterable[Matrix]) -> list[str]:
        """Name those of these matrices, and the experts, that no token reached."""
        found = [matrix.name for matrix in matrices if matrix.name not in self.owners]
        counts = ((name, moments.counts) for name, moments in self.moments.items())
        return found + [f"{name}[{index}]" for name, own in counts for index, count in enumerate(own) if not count]

    def importance(self, matrix: Matrix) -> Tensor | None:
        """Return the cost of squared error in each column, as [matrices, columns], if any token reached the matrix."""
        if matrix.name not in self.owners:
            return None
        return factor.importance(self.moments[self.owners[matrix.name]]) / self.folded.get(matrix.name, 1.0) ** 2
