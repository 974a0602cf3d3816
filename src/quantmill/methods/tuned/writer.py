"""The writer of tuned GGUFs asks an engine for the header, and has the tensors rounded into their places."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.methods.tuned.rounding import TensorRounder, copy_tensor
from quantmill.model.stored import StoredTensor
from quantmill.quant.codebooks import GGUF_GRIDS, THOROUGH_GRIDS
from quantmill.quant.precision import usual_device, wide_products
from quantmill.records.allocation import FOLDED_KEY, Allocation
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.engine import Engine

_log = logging.getLogger(__name__)

_IN_ORDER_PERCENT = 62  # Rounding in order takes about this much of the time of `effort: high`.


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
            return self._rounder().write(self._sources, targets)
        with output.open("r+b") as file:
            for number, path in enumerate(shares):
                own = _in_range(BlockRange(number, len(shares)), targets)
                for source, target in zip(_end_to_end(own, path), own, strict=True):
                    copy_tensor(source, target, file)

    def write_in_order(self, output: Path, label: str | None, source: ModelAndText, scratch: Path) -> None:
        """Write the tuned file with each matrix refitted to the rounded layers before it, and distil its scales."""
        from quantmill.methods.tuned.distillation import Distiller
        from quantmill.methods.tuned.sequential import SequentialRounder, plan_walk

        sources, targets = self._sources, self._start(output, label)
        block_bytes = {kind: own.block_bytes for kind, own in self.engine.tensor_types.items()}
        walk = plan_walk(source.model(), sources, source.windows, scratch, self.max_memory_bytes)
        rounder = SequentialRounder(
            self.statistics, THOROUGH_GRIDS, *self._rounding, walk.model.device, self.max_memory_bytes
        )
        # One bar covers both stages, since the time left of a whole run is estimated from it.
        with wide_products(), tqdm(total=100, desc="Rounding in order", unit="%", unit_scale=True, miniters=0) as bar:
            rounded = scratch / "model"
            gains = rounder.write_in_order(walk, sources, targets, rounded, lambda s: bar.update(s * _IN_ORDER_PERCENT))
            bar.set_description("Distilling")
            model = source._replace(folder=rounded).model()
            model.move_to(walk.model.device)
            distiller = Distiller(walk, model, source.windows, gains, scratch / "distilling")
            before, after = distiller.run(lambda share: bar.update(share * (100 - _IN_ORDER_PERCENT)))
        verdict = "are kept" if after < before else "do not help, and are left out"
        _log.info(
            "The distilled scales %s: the KLD of the checked windows goes from %.4g to %.4g", verdict, before, after
        )
        if after < before:
            gains.write({target.name: target for target in targets}, block_bytes)

    def write_share(self, share: BlockRange, output: Path) -> None:
        """Write the tensors of one share end to end, without a header."""
        output.touch()
        sources, known = _in_range(share, self._sources), self.engine.tensor_types
        kinds = (found.type if (found := self.allocation.tensors.get(t.name)) else t.kind for t in sources)
        targets = [
            replace(source, kind=kind, size_bytes=known[kind].bytes_for(source.elements))
            for source, kind in zip(sources, kinds, strict=True)
        ]
        if targets:
            self._rounder().write(sources, _end_to_end(targets, output))

    def _start(self, output: Path, label: str | None) -> list[StoredTensor]:
        kinds = {name: choice.type for name, choice in self.allocation.tensors.items()}
        marks = [FOLDED_KEY] if self.allocation.folds else []
        return gguf_files.start_file(self.engine, self.reference, output, kinds, label, marks)

    def _rounder(self) -> TensorRounder:
        return TensorRounder(self.statistics, GGUF_GRIDS, *self._rounding, usual_device(), self.max_memory_bytes)

    @property
    def _sources(self) -> Sequence[StoredTensor]:
        return self.tensors or gguf_files.tensors(self.engine, self.reference)

    @property
    def _rounding(self) -> tuple[set[str], dict[str, list[str]]]:
        """Return the names of the tensors that are rounded with compensation, and the folds."""
        tensors = self.allocation.tensors
        return {name for name, choice in tensors.items() if choice.rounding == "compensated"}, self.allocation.folds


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
