"""With `effort: high`, a model is rounded in the order in which it runs.

Each matrix is first moved towards its least-squares refit, with which the inputs that it gets in the rounded model give
its original outputs. It is then rounded with the Hessian of those inputs. Only one block is held at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from quantmill.calibration.walk import CalibrationWalk, batched
from quantmill.methods import gguf_layout
from quantmill.methods.tuned.drift import ROUNDED, PairedBlock
from quantmill.methods.tuned.gains import Gains
from quantmill.methods.tuned.memory import sequential_footprint
from quantmill.methods.tuned.rounding import Piece, TensorRounder
from quantmill.model.matrices import Matrix
from quantmill.model.shards import Shards
from quantmill.model.stored import EMBEDDINGS, HEAD, StoredTensor
from quantmill.model.streamed import StreamedModel
from quantmill.model.values import FLOATS
from quantmill.quant.factor import Factor, factorize
from quantmill.quant.grids import STEP


def plan_walk(
    model: StreamedModel,
    tensors: Sequence[StoredTensor],
    windows: Sequence[Sequence[int]],
    scratch: Path,
    max_memory_bytes: int | None,
) -> CalibrationWalk:
    """Return a walk whose batches keep a rounding in order within the limit. It has at least two."""
    shapes = gguf_layout.GgufLayout(model, tensors, {tensor.name for tensor in tensors if tensor.rows > 1}).shapes()
    count = sequential_footprint(shapes, len(windows[0])).fit(model, max_memory_bytes)
    return CalibrationWalk(model, windows, batched(range(len(windows)), min(count, len(windows) // 2)), scratch)


class SequentialRounder(TensorRounder):
    def write_in_order(
        self,
        walk: CalibrationWalk,
        sources: Sequence[StoredTensor],
        targets: Sequence[StoredTensor],
        folder: Path,
        advance: Callable[[float], object],
    ) -> Gains:
        """Round the model, and write it to `folder` for transformers too. Return the gains that can be tuned in it.

        `advance` is told each share of the work that gets done.
        """
        self._model, self._shards, gains = walk.model, Shards(folder), Gains()
        self._left = {source.name: (source, target) for source, target in zip(sources, targets, strict=True)}
        self._changes: dict[str, Tensor] = {}
        self._factors: dict[str, Factor] = {}
        self._values: dict[str, Tensor] = {}
        self._matrices: dict[str, Matrix] = {}
        self._replaced, kinds = set[str](), {target.name: target.kind for target in targets}
        self._embeddings(walk)
        for index in range(walk.depth):
            with walk.holding(index) as parameters:
                paired = self._hold(walk, index, parameters, [n for n in self._left if n.startswith(f"blk.{index}.")])
                order = paired.order_of_use()
                for matrices in self._stages(order):
                    self._refit(paired, matrices, order)
                paired.advance()
                self._keep(paired)
                rounded = [m for m in self._matrices.values() if kinds[m.name] not in FLOATS]
                gains.add(rounded, gguf_layout.norms(gguf_layout.in_part(sources, index), parameters), parameters)
                del paired
                self._values, self._matrices = {}, {}
            advance(1 / walk.depth)
        with walk.holding(walk.depth) as parameters:
            gains.add([], gguf_layout.norms(gguf_layout.in_part(sources, None), parameters), parameters)
            if HEAD in self._left:
                head = {name: values for name, values in parameters.items() if values is walk.model.head_weights}
                paired = self._hold(walk, walk.depth, head, [HEAD])
                self._refit(paired, [*self._matrices.values()], list(paired.original))
                self._keep(paired)
        self._matrices, self._values = {}, {}
        self._write_now(list(self._left))
        for key in walk.model.checkpoint.keys:
            if key not in self._replaced:
                self._shards.add(key, walk.model.checkpoint.plain(key))
        self._shards.finish(walk.model.checkpoint.folder, None)
        return gains

    def _keep(self, paired: PairedBlock) -> None:
        """Add a part's rounded parameters to the model for transformers. Tied ones stay as the embeddings are."""
        for name, values in paired.rounded.items():
            if self._replaced.isdisjoint(keys := self._model.sources[name]):
                self._replaced.update(keys)
                for key, stored in self._model.stored_form(name, values.bfloat16()).items():
                    self._shards.add(key, stored)

    def _embeddings(self, walk: CalibrationWalk) -> None:
        walk.embed()
        with walk.holding(walk.depth) as parameters:
            paired = self._hold(walk, walk.depth, parameters, [EMBEDDINGS])
            self._write_now([EMBEDDINGS])
            self._keep(paired)
            with paired.using(ROUNDED):
                for batch in walk.batches:
                    walk.write(ROUNDED, 0, batch, walk.layers.embed(walk.tokens(batch)))
            self._values = {}

    def _hold(
        self, walk: CalibrationWalk, index: int, parameters: Mapping[str, Tensor], names: Sequence[str]
    ) -> PairedBlock:
        measured = [self._left[name][0] for name in names if name in self._statistics.tensors]
        self._matrices = {matrix.name: matrix for matrix in gguf_layout.match(measured, parameters)}
        paired = PairedBlock(walk, index, parameters, [*self._matrices.values()])
        self._values = paired.rounded
        return paired

    def _stages(self, order: Sequence[str]) -> list[list[Matrix]]:
        """Group a block's matrices by their input, in the order in which their parameters are used."""
        stages: dict[str, list[Matrix]] = {}
        for matrix in (matrix for name in order for matrix in self._matrices.values() if matrix.parameter == name):
            stages.setdefault(self._statistics.tensors[matrix.name].inputs, []).append(matrix)
        return list(stages.values())

    def _refit(self, paired: PairedBlock, matrices: Sequence[Matrix], order: Sequence[str]) -> None:
        """Refit and round matrices that read one input."""
        if compensated := [matrix for matrix in matrices if matrix.name in self._compensated]:
            self._measure(paired, compensated, order[order.index(compensated[0].parameter) + 1 :])
        self._write_now([matrix.name for matrix in matrices])
        self._changes, self._factors = {}, {}

    def _measure(self, paired: PairedBlock, matrices: Sequence[Matrix], later: Sequence[str]) -> None:
        """Give these matrices the factor of the input that they now get, and their steps towards a refit."""
        if drift := paired.drift(matrices, later):
            if (name := matrices[0].name).startswith("blk."):
                drift.moments.add_sinks(self._statistics.sinks(name, self._device))
            producer = self._producers.get(name)
            scales = self._statistics.scales(producer, slice(None), self._device) if producer else None
            factor = factorize(drift.moments, STEP, together=STEP, scales=scales)
            self._factors = {matrix.name: factor for matrix in matrices}
            self._changes = {matrix.name: drift.changes(matrix, factor) for matrix in matrices}

    def _write_now(self, names: Sequence[str]) -> None:
        if pairs := [self._left.pop(name) for name in names]:
            self.write(*zip(*pairs, strict=True), quiet=True)

    def _unrounded(self, piece: Piece) -> Tensor:
        weights = super()._unrounded(piece)
        if (changes := self._changes.get(piece.source.name)) is not None:
            weights += changes[piece.matrix, piece.rows.start : piece.rows.stop]
        return weights

    def _factor(self, piece: Piece) -> Factor:
        if piece.source.name in self._factors:
            return self._factors[piece.source.name][piece.matrices]
        return super()._factor(piece)

    def _rounded(self, batch: Sequence[Piece], weights: Tensor, errors: Tensor) -> None:
        for piece, own, error in zip(batch, weights, errors, strict=True):
            if matrix := self._matrices.get(piece.source.name):  # The model that runs here has no folds.
                values = (own - error) / self._folded(piece, torch.ones_like(own))
                matrix.assign(self._values, piece.matrix, slice(piece.rows.start, piece.rows.stop), values)
