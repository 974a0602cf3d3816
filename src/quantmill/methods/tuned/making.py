"""This module calibrates a model and writes tuned files, with an engine for the header and the tensor types."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray
from tqdm import tqdm

from quantmill.methods.tuned import budget
from quantmill.methods.tuned.building import Builder, copy_tensor
from quantmill.methods.tuned.shares import Share
from quantmill.methods.tuned.statistics import Statistics
from quantmill.model.stored import StoredTensor
from quantmill.model.tokenizer import Tokenizer
from quantmill.quant.codebooks import GGUF_GRIDS, THOROUGH_GRIDS
from quantmill.quant.precision import usual_device, wide_products
from quantmill.records.allocation import FOLDED_KEY, Allocation
from quantmill.runtimes.llamacpp import tables
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.runtimes.llamacpp.library import Library, open_library
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary

if TYPE_CHECKING:
    from quantmill.methods.tuned.calibration import Calibration
    from quantmill.model.streamed import StreamedModel

_IN_ORDER_PERCENT = 62  # Rounding in order takes about this much of the time of `effort: high`.


class Source(NamedTuple):
    """This is the transformers model that a reference GGUF was converted from, and the tokens to run it on."""

    folder: Path
    windows: Sequence[Sequence[int]]
    trust_remote_code: bool = False
    images: NDArray[Any] | None = None  # The windows' negative ids stand for these embeddings.

    def model(self) -> "StreamedModel":
        from quantmill.model.streamed import StreamedModel  # Most roundings have no use for transformers.

        model = StreamedModel(self.folder, trust_remote_code=self.trust_remote_code, device=usual_device(), exact=False)
        model.images = self.images
        return model


@contextmanager
def calibration(
    engine: Engine, source: Source, reference: Path, folder: Path, max_memory_bytes: int | None = None
) -> Iterator["Calibration"]:
    """Prepare to write the statistics of the GGUF `reference` into `folder`."""
    from quantmill.methods.tuned import first_tokens
    from quantmill.methods.tuned.prediction import WholeCalibration

    with open_library(engine.layout, engine.threads) as library:
        tensors = tables.tensors(library, reference)
    quantized = budget.quantized_names(engine, reference, tensors)
    model = source.model()
    count = first_tokens.count(model, source.windows)
    with open_vocabulary(engine, reference) as vocabulary:
        openers = first_tokens.Openers.choose(Tokenizer(vocabulary), source.windows, count)
    yield WholeCalibration(model, tensors, quantized, source.windows, folder, max_memory_bytes, openers)


@dataclass
class Rounding:
    """This rounds a reference GGUF as an allocation says."""

    engine: Engine
    reference: Path
    statistics: Statistics
    allocation: Allocation
    max_memory_bytes: int | None = None

    def write(self, output: Path, label: str | None = None, shares: Sequence[Path] = ()) -> None:
        """Write the tuned file, from the files of its shares if it has any.

        Its header names the recipe `label`, or else the one that is named after its main type.
        """
        with open_library(self.engine.layout, self.engine.threads) as library:
            targets = self._start(library, output, label)
            if not shares:
                return self._builder().write(tables.tensors(library, self.reference), targets)
        with output.open("r+b") as file:
            for number, path in enumerate(shares):
                own = Share(number, len(shares)).tensors(targets)
                for source, target in zip(_end_to_end(own, path), own, strict=True):
                    copy_tensor(source, target, file)

    def write_in_order(self, output: Path, label: str | None, source: Source, scratch: Path) -> None:
        """Write the tuned file with each matrix refitted to the rounded layers before it, and distil its scales."""
        from quantmill.methods.tuned.distilling import Distiller
        from quantmill.methods.tuned.sequential import SequentialBuilder, plan_walk

        with open_library(self.engine.layout, self.engine.threads) as library:
            sources, targets = tables.tensors(library, self.reference), self._start(library, output, label)
            block_bytes = {kind: own.block_bytes for kind, own in tables.types(library).items()}
        walk = plan_walk(source.model(), sources, source.windows, scratch, self.max_memory_bytes)
        builder = SequentialBuilder(
            self.statistics, THOROUGH_GRIDS, *self._rounding, walk.model.device, self.max_memory_bytes
        )
        # One bar covers both stages, since the time left of a whole run is estimated from it.
        with wide_products(), tqdm(total=100, desc="Rounding in order", unit="%", unit_scale=True, miniters=0) as bar:
            rounded = scratch / "model"
            gains = builder.write_in_order(walk, sources, targets, rounded, lambda s: bar.update(s * _IN_ORDER_PERCENT))
            bar.set_description("Distilling")
            model = source._replace(folder=rounded).model()
            model.move_to(walk.model.device)
            distiller = Distiller(walk, model, source.windows, gains, scratch / "distilling")
            before, after = distiller.run(lambda share: bar.update(share * (100 - _IN_ORDER_PERCENT)))
        verdict = "are kept" if after < before else "do not help, and are left out"
        print(f"The distilled scales {verdict}: the KLD of the checked windows goes from {before:.4g} to {after:.4g}")
        if after < before:
            gains.write({target.name: target for target in targets}, block_bytes)

    def write_share(self, share: Share, output: Path) -> None:
        """Write the tensors of one share end to end, without a header."""
        output.touch()
        with open_library(self.engine.layout, self.engine.threads) as library:
            sources, known = share.tensors(tables.tensors(library, self.reference)), tables.types(library)
            kinds = (found.type if (found := self.allocation.tensors.get(t.name)) else t.kind for t in sources)
            targets = [
                replace(source, kind=kind, size_bytes=known[kind].bytes_for(source.elements))
                for source, kind in zip(sources, kinds, strict=True)
            ]
            if targets:
                self._builder().write(sources, _end_to_end(targets, output))

    def _start(self, library: Library, output: Path, label: str | None) -> list[StoredTensor]:
        kinds = {name: choice.type for name, choice in self.allocation.tensors.items()}
        marks = [FOLDED_KEY] if self.allocation.folds else []
        return tables.start_file(library, self.reference, output, kinds, label, marks)

    def _builder(self) -> Builder:
        return Builder(self.statistics, GGUF_GRIDS, *self._rounding, usual_device(), self.max_memory_bytes)

    @property
    def _rounding(self) -> tuple[set[str], dict[str, list[str]]]:
        """Return the names of the tensors that are rounded with compensation, and the folds."""
        tensors = self.allocation.tensors
        return {name for name, choice in tensors.items() if choice.rounding == "compensated"}, self.allocation.folds


def _end_to_end(tensors: Sequence[StoredTensor], path: Path) -> list[StoredTensor]:
    placed, offset = [], 0
    for tensor in tensors:
        placed.append(replace(tensor, path=path, offset=offset))
        offset += tensor.size_bytes
    return placed
