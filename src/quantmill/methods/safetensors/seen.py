"""What entered the matrices of one block."""

import weakref
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from quantmill.errors import QuantmillError
from quantmill.model.matrices import Matrix
from quantmill.quant import factor
from quantmill.quant.moments import Moments, pools


def pools_experts(matrix: Matrix) -> bool:
    return "down" not in matrix.name and pools(matrix.shape[0], matrix.shape[2])


class ActivationStatistics:
    """A `Watcher`. Matrices that read the same input share the moments of the first, their owner."""

    def __init__(self, matrices: Sequence[Matrix] = (), *, correlations: bool = False) -> None:
        self.owners, self.moments = dict[str, str](), dict[str, Moments]()
        self._matrices, self._correlations = {matrix.name: matrix for matrix in matrices}, correlations
        self._last: tuple[weakref.ref[Tensor], str] | None = None
        self._scales: dict[str, Tensor] = {}

    def __call__(self, name: str, index: int, inputs: Tensor) -> None:
        if (matrix := self._matrices.get(name)) is None or not inputs.is_floating_point():
            return
        shared = self._last[1] if self._last and self._last[0]() is inputs and not matrix.fused else name
        if self.owners.setdefault(name, shared) == name:
            if name not in self.moments:
                empty = partial(Moments.empty, pooled=pools_experts(matrix))
                start = empty if self._correlations else Moments.diagonal_only
                self.moments[name] = start(matrix.shape[0], matrix.shape[2], inputs.device)
            self.moments[name].add(inputs.detach().reshape(-1, inputs.shape[-1]), index, rough=True)
            self._last = None if matrix.fused else (weakref.ref(inputs), name)

    def check(self) -> None:
        for name, moments in self.moments.items():
            if not moments.diagonal.isfinite().all():
                raise QuantmillError(f"the input of {name} is not finite; check the model's weights up to there")

    def unseen(self) -> list[str]:
        """The matrices, and the experts, that no token reached."""
        found = [name for name in self._matrices if name not in self.owners]
        counts = ((name, moments.counts) for name, moments in self.moments.items())
        return found + [f"{name}[{index}]" for name, own in counts for index, count in enumerate(own) if not count]

    def by_input(self, matrices: Sequence[Matrix]) -> list[list[Matrix]]:
        groups: dict[str, list[Matrix]] = {}
        for matrix in matrices:
            groups.setdefault(self.owners.get(matrix.name, matrix.name), []).append(matrix)
        return list(groups.values())

    def importance(self, matrix: Matrix) -> Tensor | None:
        """[matrices, columns]: the cost of squared error in each column."""
        if matrix.name not in self.owners:
            return None
        return factor.importance(self.moments[self.owners[matrix.name]]) / self._scales.get(matrix.name, 1.0) ** 2

    def rescale(self, matrix: Matrix, scales: Tensor) -> None:
        """Its columns have been multiplied by these. Only `importance` follows."""
        self._scales[matrix.name] = scales
