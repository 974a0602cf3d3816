"""This module measures how far the inputs of matrices have drifted because earlier matrices are rounded.

A block runs twice on each batch: as it is now on the rounded model's hidden states, and as it was on the original's.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantmill.errors import QuantmillError
from quantmill.methods.calibration.statistics import ActivationStatistics
from quantmill.methods.calibration.walk import HIDDEN, CalibrationWalk
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.hooks import MatmulHooks, Watcher
from quantmill.model.matrices import Matrix
from quantmill.model.walk import ReachedError
from quantmill.quant import precision
from quantmill.quant.factor import Factor

ROUNDED = "rounded"  # This names the hidden states of the rounded model in a walk.

_SAMPLED_ROWS = 64


class Drift(NamedTuple):
    inputs: ActivationStatistics  # These are the moments of the inputs in the rounded model.
    sums: dict[str, Tensor]  # These sum the inputs times what the outputs lack, laid out as the parameters are.
    early: dict[str, Tensor]  # These are some rows of each matrix's sums, over the first half of the windows.
    early_counts: dict[str, list[int]]

    def changes(self, matrix: Matrix, factor: Factor) -> Tensor:
        """Return the step towards a matrix's least-squares refit, shortened by the share of it that is noise.

        The noise is what the two halves of the windows disagree on. A whole step would add more error than it removes.
        """
        owner, changes = self.inputs.owners[matrix.name], matrix.weights(self.sums)
        traces = self.inputs.moments[owner].diagonal.sum(1)  # A factor's Hessian has been divided by its trace.
        for index, count in enumerate(self.inputs.moments[owner].counts):
            own, first = slice(index, index + 1), self.early_counts.get(owner, [0] * len(changes))[index]
            if not 0 < first < count:
                changes[own] = 0
                continue
            sums, part = _sample(changes[own]).clone(), first / count
            spread = (self.early[matrix.name][own] - part * sums) / math.sqrt(part * (1 - part))
            both = factor[own].solve(torch.cat([changes[own], spread], 1))
            refit, noise = both.split([changes.shape[1], spread.shape[1]], 1)
            share = 1 - (noise * spread).sum() / (_sample(refit) * sums).sum().clamp(min=1e-30)
            changes[own] = refit * (share.clamp(min=0) / traces[index])
        return changes


def _sample(matrices: Tensor) -> Tensor:
    return matrices[:, :: matrices.shape[1] // _SAMPLED_ROWS | 1]


class Twin:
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
        with MatmulHooks(self.original, lambda name, *_: used.setdefault(name)):
            self._run(HIDDEN, self._walk.batches[0])
        return list(used)

    def drift(self, matrices: Sequence[Matrix], later: Collection[str]) -> Drift:
        """Measure the inputs of these matrices. A pass stops before it multiplies with a `later` parameter."""
        inputs, own = ActivationStatistics(), {matrix.parameter: matrix for matrix in matrices}
        sums = {name: torch.zeros_like(self.original[name]) for name in own}
        observe, seen = inputs.watcher(matrices, rough=True), deque[Tensor]()

        def in_rounded(name: str, index: int, vectors: Tensor) -> None:
            observe(name, index, vectors)
            seen.append(vectors.reshape(-1, vectors.shape[-1]))

        def in_original(name: str, index: int, vectors: Tensor) -> None:
            if not seen or (drifted := seen.popleft()).numel() != vectors.numel():
                raise QuantmillError("effort: quantmill cannot follow how this model chooses experts; use `normal`")
            lacking = (vectors.reshape(drifted.shape) - drifted) @ own[name].view(self.original)[index].T
            lacking /= drifted.square().sum(1, keepdim=True).clamp_(min=1e-30)  # Every token counts equally.
            if precision.halves(drifted):
                lacking, drifted = precision.halved(lacking), precision.halved(drifted)
            own[name].view(sums)[index].add_(lacking.T @ drifted)

        def until_later(watcher: Watcher) -> Watcher:
            def watch(name: str, index: int, vectors: Tensor) -> None:
                if vectors.is_floating_point():
                    if name in own:
                        watcher(name, index, vectors)
                    if name in later:
                        raise ReachedError

            return watch

        with self._fast():
            for index, batch in enumerate(self._walk.batches):
                if index == len(self._walk.batches) // 2:
                    early = {matrix.name: _sample(matrix.weights(sums)).clone() for matrix in matrices}
                    early_counts = {name: list(moments.counts) for name, moments in inputs.moments.items()}
                choices = _SameExperts()
                with choices, MatmulHooks(self.rounded, until_later(in_rounded)), suppress(ReachedError):
                    self._run(ROUNDED, batch)
                choices.repeats = True
                with choices, MatmulHooks(self.original, until_later(in_original)), suppress(ReachedError):
                    self._run(HIDDEN, batch)
        return Drift(inputs, sums, early, early_counts)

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
