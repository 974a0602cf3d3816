"""The inputs of a matrix drift because earlier matrices are rounded, and a refit needs to know how far.

A block runs twice on each batch: as it is now on the rounded model's hidden states, and as it was on the original's.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantmill.calibration.hessians import ActivationStatistics
from quantmill.calibration.walk import HIDDEN, CalibrationWalk
from quantmill.errors import QuantmillError
from quantmill.model import hooks
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.matrices import Matrix
from quantmill.model.walk import ReachedError
from quantmill.quant import refit
from quantmill.quant.factor import Factor
from quantmill.quant.moments import Moments

ROUNDED = "rounded"  # This names the hidden states of the rounded model in a walk.


class Drift(NamedTuple):
    """This describes one input of a block."""

    moments: Moments  # These are of the input in the rounded model.
    shortfalls: refit.Shortfalls
    early: dict[str, Tensor]  # These are some rows of each matrix's sums, over the first half of the windows.
    early_counts: list[int]

    def changes(self, matrix: Matrix, factor: Factor) -> Tensor:
        """Return the step towards the least-squares refit of a matrix that reads the input."""
        changes = self.shortfalls.sums(matrix.parameter, matrix.rows)[:, :, matrix.columns]
        for index, count in enumerate(self.moments.counts):
            own, part = slice(index, index + 1), self.early_counts[index] / max(1, count)
            refit.to_step(changes[own], self.early[matrix.name][own], part, factor[own])
        traces = self.moments.diagonal.sum(1).clamp(min=1e-20)  # A factor's Hessian has been divided by its trace.
        return changes.div_(traces[:, None, None])


class PairedBlock:
    """This holds a part of the model twice, with its original weights and with those that are rounded so far."""

    def __init__(
        self, walk: CalibrationWalk, index: int, parameters: Mapping[str, Tensor], matrices: Sequence[Matrix]
    ) -> None:
        self._walk, self._index, self._parameters = walk, index, parameters
        self.original = {matrix.parameter: parameters[matrix.parameter].data for matrix in matrices}
        self.rounded = {name: values.clone() for name, values in self.original.items()}

    def order_of_use(self) -> list[str]:
        """Name the parameters in the order in which the block first multiplies with them."""
        used: dict[str, None] = {}
        with hooks.MatmulHooks(self.original, lambda name, *_: used.setdefault(name)):
            self._run(HIDDEN, self._walk.batches[0])
        return list(used)

    def drift(self, matrices: Sequence[Matrix], later: Collection[str]) -> Drift | None:
        """Measure the input that these matrices share, if any token reaches it.

        They are in the order of use, and the `later` parameters have no part in that input.
        """
        first, inputs, seen = matrices[0], ActivationStatistics(), deque[Tensor]()
        shortfalls = refit.Shortfalls({matrix.parameter: matrix.view(self.original) for matrix in matrices})
        observe = inputs.watcher([first], rough=True)

        def in_rounded(index: int, vectors: Tensor) -> None:
            observe(first.parameter, index, vectors)
            seen.append(vectors.reshape(-1, vectors.shape[-1]))

        def in_original(index: int, vectors: Tensor) -> None:
            if not seen or (drifted := seen.popleft()).numel() != vectors.numel():
                raise QuantmillError("effort: quantmill cannot follow how this model chooses experts; use `normal`")
            shortfalls.add(vectors.reshape(drifted.shape), drifted, index)

        def sample(matrix: Matrix) -> Tensor:
            rows = torch.arange(matrix.view(self.original).shape[1], device=self._walk.model.device)[matrix.rows]
            return shortfalls.sums(matrix.parameter, rows[refit.sampled_rows(len(rows))])[:, :, matrix.columns]

        with self._fast():
            for index, batch in enumerate(self._walk.batches):
                if index == len(self._walk.batches) // 2:
                    early = {matrix.name: sample(matrix) for matrix in matrices}
                    early_counts = list(inputs.moments[first.name].counts) if inputs.moments else [0] * first.shape[0]
                choices = _SameExperts()
                with choices, _UpTo(first, later, self.rounded, in_rounded), suppress(ReachedError):
                    self._run(ROUNDED, batch)
                choices.repeats = True
                with choices, _UpTo(first, later, self.original, in_original), suppress(ReachedError):
                    self._run(HIDDEN, batch)
        inputs.check()
        return Drift(inputs.moments[first.name], shortfalls, early, early_counts) if inputs.moments else None

    def advance(self) -> None:
        """Write the hidden states that leave the block in both models, and free the disk of those that entered."""
        with self._fast():
            for kind in (ROUNDED, HIDDEN):
                for batch in self._walk.batches:
                    self._walk.write(kind, self._index + 1, batch, self._run(kind, batch))
                self._walk.discard(kind, self._index)

    @contextmanager
    def using(self, kind: str) -> Iterator[None]:
        """Give the model the weights that belong to this kind of hidden states."""
        try:
            for name, values in (self.rounded if kind == ROUNDED else self.original).items():
                self._parameters[name].data = values
            yield
        finally:
            for name, values in self.original.items():
                self._parameters[name].data = values

    def _run(self, kind: str, batch: range) -> Tensor:
        with self.using(kind):
            return self._walk.run(self._index, self._walk.read(kind, self._index, batch))

    def _fast(self) -> Bfloat16Matmuls:
        return Bfloat16Matmuls(self.original | {f"{ROUNDED} {name}": values for name, values in self.rounded.items()})


class _UpTo(TorchFunctionMode):
    """This mode shows `watch` the inputs of a matrix, and spares the work from there on.

    The pass ends at a dense matrix. Experts take turns, so their products and all later ones give zeros instead.
    """

    def __init__(
        self,
        matrix: Matrix,
        later: Collection[str],
        parameters: Mapping[str, Tensor],
        watch: Callable[[int, Tensor], None],
    ) -> None:
        super().__init__()
        self._matrix, self._watch = matrix, watch
        self._spared = hooks.matrices({name: parameters[name] for name in [matrix.parameter, *later]})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if found := hooks.product(func, args, self._spared):
            name, index, inputs = found
            if inputs.is_floating_point():
                if name == self._matrix.parameter:
                    self._watch(index, inputs)
                    if not self._matrix.fused:
                        raise ReachedError
                weights = args[hooks.PRODUCTS[func][1]]
                return inputs.new_zeros(*inputs.shape[:-1], weights.numel() // inputs.shape[-1])
        return func(*args, **(kwargs or {}))


class _SameExperts(TorchFunctionMode):
    """This mode notes each choice of experts in one pass and repeats it in the next, so that the tokens pair up."""

    def __init__(self) -> None:
        super().__init__()
        self.repeats, self._choices = False, deque[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs := kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return found
        if not self.repeats:
            self._choices.append(found.indices)
            return found
        indices, axis = self._choices.popleft(), kwargs.get("dim", args[2] if len(args) > 2 else -1)
        return torch.return_types.topk((args[0].gather(axis, indices), indices))
