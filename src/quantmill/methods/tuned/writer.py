"""The writer of tuned GGUFs asks an engine for the header, and has the tensors rounded into their places."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.store import Statistics
from quantmill.methods.tuned.rounding import TensorRounder, copy_tensor
from quantmill.model.stored import StoredTensor
from quantmill.quant.codebooks import GGUF_GRIDS
from quantmill.quant.precision import usual_device
from quantmill.records.allocation import FOLDED_KEY, Allocation
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.engine import Engine

Rounder = TypeVar("Rounder", bound=TensorRounder)


@dataclass
class GgufWriter:
    """This rounds a reference GGUF as an allocation says."""

    engine: Engine
    reference: Path
    statistics: Statistics
    allocation: Allocation
    max_memory_bytes: int | None = None
    tensors: Sequence[StoredTensor] = ()  # These are the reference's, which must be given if it is hollow.

    def write(self, output: Path, label: str | None = None, shares: Sequence[Path] = ()) -> None:
        """Write the tuned file, from the files of its shares if it has any.

        Its header names the recipe `label`, or else the one that is named after its main type.
        """
        targets = self._start(output, label)
        if not shares:
            return self.rounder(TensorRounder, usual_device()).write(self.sources, targets)
        with output.open("r+b") as file:
            for number, path in enumerate(shares):
                own = _in_range(BlockRange(number, len(shares)), targets)
                for source, target in zip(_end_to_end(own, path), own, strict=True):
                    copy_tensor(source, target, file)

    def write_share(self, share: BlockRange, output: Path) -> None:
        """Write the tensors of one share end to end, without a header."""
        output.touch()
        sources, known = _in_range(share, self.sources), self.engine.tensor_types
        kinds = (found.type if (found := self.allocation.tensors.get(t.name)) else t.kind for t in sources)
        targets = [
            replace(source, kind=kind, size_bytes=known[kind].bytes_for(source.elements))
            for source, kind in zip(sources, kinds, strict=True)
        ]
        if targets:
            self.rounder(TensorRounder, usual_device()).write(sources, _end_to_end(targets, output))

    def _start(self, output: Path, label: str | None) -> list[StoredTensor]:
        kinds = {name: choice.type for name, choice in self.allocation.tensors.items()}
        marks = [FOLDED_KEY] if self.allocation.folds else []
        return gguf_files.start_file(self.engine, self.reference, output, kinds, label, marks)

    def rounder(self, kind: type[Rounder], device: str) -> Rounder:
        compensated = {name for name, choice in self.allocation.tensors.items() if choice.rounding == "compensated"}
        return kind(self.statistics, GGUF_GRIDS, compensated, self.allocation.folds, device, self.max_memory_bytes)

    @property
    def sources(self) -> Sequence[StoredTensor]:
        return self.tensors or gguf_files.tensors(self.engine, self.reference)


def _in_range(share: BlockRange, tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    """Return the tensors of a range of blocks. Those outside the blocks go to the first or the last range."""
    blocks = {tensor.name: int(tensor.name.split(".")[1]) for tensor in tensors if tensor.name.startswith("blk.")}
    own = share.blocks(max(blocks.values(), default=-1) + 1)
    outer = sorted((t for t in tensors if t.name not in blocks), key=lambda tensor: -tensor.elements)
    taken = {tensor.name for turn, tensor in enumerate(outer) if share.number == (0, share.of - 1)[turn % 2]}
    return [tensor for tensor in tensors if blocks.get(tensor.name) in own or tensor.name in taken]


def _end_to_end(tensors: Sequence[StoredTensor], path: Path) -> list[StoredTensor]:
    placed, offset = [], 0
    for tensor in tensors:
        placed.append(replace(tensor, path=path, offset=offset))
        offset += tensor.size_bytes
    return placed
