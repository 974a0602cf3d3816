"""A matrix's Hessian is the sum of the second moments of the activations that enter it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quantmill.errors import QuantmillError
from quantmill.model.hooks import Watcher
from quantmill.model.matrices import Matrix
from quantmill.model.routing import Routing
from quantmill.model.shapes import pools_experts
from quantmill.quant.moments import Moments


@dataclass
class ActivationStatistics:
    """Matrices that read the same input share one set of moments, under the name of the first, which is their owner."""

    owners: dict[str, str] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)

    def watcher(
        self, matrices: Sequence[Matrix], routing: Routing | None = None, *, hessians: bool = True, rough: bool = False
    ) -> Watcher:
        """Return a watcher that adds the inputs of these matrices. Without `hessians` it keeps only the diagonals.

        `rough` allows products in bfloat16. With `routing`, an expert's token counts by its squared weight, as the
        error that it meets in that expert does.
        """
        # The reference is weak because the input's graph holds this watcher, in a cycle that Python cannot collect.
        last: tuple[weakref.ref[Tensor], int, str] | None = None

        def watch(parameter: str, index: int, inputs: Tensor) -> None:
            nonlocal last
            views = [matrix for matrix in matrices if matrix.parameter == parameter and inputs.is_floating_point()]
            for matrix in views:
                name, (count, _, columns) = matrix.name, matrix.shape
                # A whole parameter beside other views of it may be tied embeddings, whose Hessian becomes a blend.
                is_extra = name == parameter and len(views) > 1
                shares = isinstance(matrix.columns, slice) and not is_extra
                owner = last[2] if shares and last and last[0]() is inputs and last[1] == index else name
                if self.owners.setdefault(name, owner) != name:
                    continue
                if name not in self.moments:
                    hessian_count = 1 if pools_experts(name, matrix.shape) else count
                    self.moments[name] = Moments.empty(count, columns, inputs.device, hessian_count if hessians else 0)
                vectors = inputs.detach().reshape(-1, columns)[:, matrix.columns]
                weights = routing[parameter][index] if routing and parameter in routing else None
                self.moments[name].add(vectors, index, weights, rough=rough)
                last = (weakref.ref(inputs), index, name) if shares else None

        return watch

    def check(self) -> None:
        for name, moments in self.moments.items():
            if not moments.diagonal.isfinite().all():
                raise QuantmillError(f"the input of {name} is not finite; check the model's weights up to there")

    def cast(self, dtype: torch.dtype) -> "ActivationStatistics":
        return ActivationStatistics(self.owners, {name: found.cast(dtype) for name, found in self.moments.items()})
