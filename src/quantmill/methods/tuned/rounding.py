"""The tensors of a tuned GGUF are read from the reference, rounded with a calibration's factors, and written."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from quantmill.calibration import memory
from quantmill.calibration.store import Statistics
from quantmill.errors import QuantmillError
from quantmill.methods.tuned.memory import BATCH_BYTES, BYTES_PER_WEIGHT, piece_bytes
from quantmill.model.stored import StoredTensor
from quantmill.model.values import FLOATS, read_rows
from quantmill.quant import precision, solver
from quantmill.quant.factor import Factor
from quantmill.quant.grids import SUPERBLOCK, Grid
from quantmill.quant.replay import Replayer
from quantmill.quant.wavefront import Wavefront

_COPIED_BYTES = 2**26


class Piece(NamedTuple):
    """A piece is a range of rows of one matrix."""

    source: StoredTensor
    target: StoredTensor
    matrix: int
    rows: range
    span: int = 1  # For reading factors, it may stand for this many matrices from its own on.

    @property
    def first_row(self) -> int:
        return self.matrix * self.source.rows + self.rows.start

    @property
    def matrices(self) -> slice:
        return slice(self.matrix, self.matrix + self.span)


class _Recipe(NamedTuple):
    """Pieces are rounded together only if they agree in all of this."""

    kind: str
    rows: int
    columns: int
    compensated: bool
    band: int | None
    block: str

    @property
    def rows_at_once(self) -> int:
        """Return about how many rows a step rounds. Each band lags the one before by 256 columns."""
        return min(self.rows, self.band * max(1, self.columns // SUPERBLOCK)) if self.band else self.rows

    @property
    def work_bytes(self) -> int:
        return piece_bytes(self.rows, self.columns, banded=bool(self.band))


class TensorRounder:
    """Pieces of one shape and type are rounded together, to keep the device busy.

    They are always from one block, so a file does not depend on how its blocks are shared among jobs.
    """

    def __init__(
        self,
        statistics: Statistics,
        grids: Mapping[str, Grid],
        compensated: Collection[str],
        folds: Mapping[str, Sequence[str]],
        device: str,
        max_memory_bytes: int | None = None,
    ) -> None:
        """GPTQ rounds the tensors that `compensated` names. `folds` gives the consumers of each fold's producer."""
        self._statistics, self._grids, self._device = statistics, grids, device
        self._compensated, self._folds = compensated, folds
        self._producers = {consumer: producer for producer, consumers in folds.items() for consumer in consumers}
        self._max_memory_bytes = max_memory_bytes
        self._width = solver.rows_at_once(torch.device(device))
        self._last_key: list[tuple[str, int]] = []
        self._gptq: Wavefront | None = None
        self._replayer = Replayer()
        memory.reuse()

    def write(self, sources: Sequence[StoredTensor], targets: Sequence[StoredTensor], *, quiet: bool = False) -> None:
        alike: dict[_Recipe, list[Piece]] = {}
        batch_bytes = self._batch_bytes()
        with targets[0].path.open("r+b") as file, torch.no_grad():
            for source, target in zip(sources, targets, strict=True):
                if target.kind == source.kind and source.name not in self._folds and source.name not in self._producers:
                    copy_tensor(source, target, file)
                else:
                    for recipe, piece in self._pieces(source, target, batch_bytes):
                        alike.setdefault(recipe, []).append(piece)
            total = sum(recipe.rows * recipe.columns * len(pieces) for recipe, pieces in alike.items())
            with tqdm(total=total, desc="Rounding", unit="weight", unit_scale=True, disable=quiet) as progress:
                for recipe, pieces in alike.items():
                    fitting = batch_bytes // recipe.work_bytes
                    count = max(1, min(fitting, 2 * self._width // recipe.rows_at_once))
                    for batch in (pieces[first : first + count] for first in range(0, len(pieces), count)):
                        for piece, packed in zip(batch, self._round(recipe, batch).cpu(), strict=True):
                            file.seek(piece.target.offset + piece.first_row * piece.target.row_bytes)
                            file.write(packed.contiguous().numpy().data)
                        progress.update(len(batch) * recipe.rows * recipe.columns)
        self._gptq = None  # This frees the last factor, which the next tensors must not use either.

    def _batch_bytes(self) -> int:
        """Return how much a batch may take. What a GPU has free now allows for a block that the caller holds."""
        on_cpu = self._device == "cpu"
        limits = [self._max_memory_bytes, None if on_cpu else precision.free_bytes(self._device)]
        return min([BATCH_BYTES["cpu" if on_cpu else "gpu"], *(limit // 2 for limit in limits if limit)])

    def _pieces(self, source: StoredTensor, target: StoredTensor, batch_bytes: int) -> Iterator[tuple[_Recipe, Piece]]:
        compensated = source.name in self._compensated
        band = self._statistics.tensors[source.name].band if compensated else None
        height = (
            source.rows if band else max(1, min(2 * self._width, batch_bytes // (BYTES_PER_WEIGHT * source.columns)))
        )
        block = source.name.removeprefix("blk.").split(".")[0]
        for matrix in range(source.matrices):
            for first in range(0, source.rows, height):
                rows = range(first, min(first + height, source.rows))
                yield (
                    _Recipe(target.kind, len(rows), source.columns, compensated, band, block),
                    Piece(source, target, matrix, rows),
                )

    def _round(self, recipe: _Recipe, batch: Sequence[Piece]) -> Tensor:
        weights = torch.stack([self._folded(piece, self._unrounded(piece)) for piece in batch])
        for piece, finite in zip(batch, weights.sum((1, 2)).isfinite().tolist(), strict=True):
            if not finite:
                raise QuantmillError(f"{piece.source.name} holds values that are not finite; check the model's weights")
        if recipe.kind in FLOATS:
            return weights.to(FLOATS[recipe.kind]).view(torch.uint8)
        return self._solve(recipe, batch, weights).packed

    def _solve(self, recipe: _Recipe, batch: Sequence[Piece], weights: Tensor) -> solver.Solution:
        grid = self._grids[recipe.kind]
        if not recipe.compensated:
            return solver.plain(weights, grid, torch.cat([self._importance(piece) for piece in batch]))
        # The slabs of a tall matrix follow one another, and share its factor.
        key = [(piece.source.name, piece.matrix) for piece in batch]
        if key != self._last_key or not self._gptq:
            self._gptq = None  # This frees the old factor before the new one is read.
            inputs = Factor.join([self._inputs(piece) for piece in _spanning(batch)])
            self._last_key, self._gptq = key, Wavefront(inputs, self._replayer)
        outputs = None
        if recipe.band:
            names = (piece.source.name for piece in _spanning(batch))
            outputs = Factor.join([self._statistics.outputs(name, self._device) for name in names])
        return self._gptq.solve(weights, grid, outputs)

    def _unrounded(self, piece: Piece) -> Tensor:
        return read_rows(piece.source, piece.first_row, len(piece.rows), self._device)

    def _folded(self, piece: Piece, weights: Tensor) -> Tensor:
        """Apply the folds to a piece's weights, in place."""
        if (name := piece.source.name) in self._producers:
            weights *= self._statistics.scales(self._producers[name], piece.matrices, self._device)
        if name in self._folds:
            scales = self._statistics.scales(name, piece.matrices, self._device)
            weights /= scales if piece.source.rows == 1 else scales.T[piece.rows.start : piece.rows.stop]
        return weights

    def _importance(self, piece: Piece) -> Tensor:
        if piece.source.name in self._statistics.tensors:
            return self._inputs(piece).importance
        return torch.ones(1, piece.source.columns, device=self._device)

    def _inputs(self, piece: Piece) -> Factor:
        factor = self._statistics.inputs(piece.source.name, piece.matrices, self._device)
        if producer := self._producers.get(piece.source.name):
            return factor.scaled(self._statistics.scales(producer, piece.matrices, self._device))
        return factor


def _spanning(batch: Sequence[Piece]) -> Sequence[Piece]:
    """Let one piece stand for a run of one tensor's experts, so that a factor which they share is prepared once."""
    first = batch[0]
    is_run = all(piece.source is first.source and piece.matrix == first.matrix + at for at, piece in enumerate(batch))
    return [first._replace(span=len(batch))] if is_run else batch


def copy_tensor(source: StoredTensor, target: StoredTensor, file: BinaryIO) -> None:
    rows, count = source.matrices * source.rows, max(1, _COPIED_BYTES // source.row_bytes)
    file.seek(target.offset)
    for first in range(0, rows, count):
        file.write(source.read_bytes(first, min(count, rows - first)))
