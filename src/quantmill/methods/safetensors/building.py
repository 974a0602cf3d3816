"""One pass over a model that quantizes or folds each block, writes it, and runs a probe text through the result."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tqdm import tqdm

from quantmill.config.expansion import Scheme
from quantmill.fit import groups
from quantmill.fit.groups import SINQ_METHODS
from quantmill.methods.safetensors import folding, rounding, walking, writers
from quantmill.methods.safetensors.seen import ActivationStatistics
from quantmill.model import matrices, memory
from quantmill.model.streamed import StreamedModel
from quantmill.quant.grids import STEP
from quantmill.runtimes.runtime import Logits

KEPT_BITS = 16


@dataclass
class Built:
    logits: Logits  # of the probe, from the weights as they were before they were packed
    tensor_bytes: int
    bits: dict[str, int]  # of each quantized matrix
    group_size: int | None
    folded: int | None  # the parameters that scales were moved between, if the method does that
    unseen: list[str]


@dataclass
class Builder:
    model: StreamedModel
    scheme: Scheme
    probe: Sequence[int]
    windows: Sequence[Sequence[int]] = ()
    max_memory_bytes: int | None = None
    _unseen: list[str] = field(default_factory=list)
    _folded: int = 0

    def quantize(self, folder: Path, widths: Mapping[str, int] | None = None) -> Built:
        """`widths` gives each matrix its own number of bits."""
        model, scheme = self.model, self.scheme
        found = matrices.find(model, scheme.keep)
        group = groups.group_size(scheme, (matrix.shape[1:] for matrix in found))
        bits = {matrix: widths[matrix.name] if widths else scheme.bits for matrix in found}
        self._matrices = [matrix for matrix in found if bits[matrix] < KEPT_BITS]
        self._grids = {m: rounding.grid_for(scheme, m, bits[m], group, model.checkpoint.dtype) for m in self._matrices}
        if scheme.method in SINQ_METHODS:
            writer: writers.Writer = writers.SinqWriter(model, folder, scheme, group)
        else:
            writers.check_compressible(model, self._matrices)
            writer = writers.CompressedWriter(model, folder, self._grids, scheme.activations)
        folds = scheme.method == "awq" or (scheme.method == "int8" and scheme.activations)
        return self._build(writer, folder, group, folds=folds)

    def fold(self, folder: Path) -> Built:
        """Write the same model with the method's scales folded in, for llama.cpp's blocks."""
        self._matrices, self._grids = matrices.find(self.model, self.scheme.keep), {}
        return self._build(writers.Writer(self.model, folder), folder, STEP, folds=True)

    def _build(self, writer: writers.Writer, folder: Path, group: int | None, *, folds: bool) -> Built:
        model, correlations = self.model, self.scheme.method in rounding.COMPENSATED
        windows = self.windows or [self.probe]
        needs = walking.needs(model, self._matrices, correlations=correlations)
        count = memory.fit(model, needs, len(windows[0]), self.max_memory_bytes)
        progress = tqdm(desc="Quantizing", total=len(model.decoder_blocks) + 1, unit="block")
        with tempfile.TemporaryDirectory(dir=folder) as scratch, progress:
            walk = walking.Walk(model, windows, count, Path(scratch)) if self.windows or folds else None

            def prepare(part: str) -> None:
                own = [matrix for matrix in self._matrices if matrix.part == part]
                seen, changed = ActivationStatistics(own if self.windows else (), correlations=correlations), set[str]()
                if walk and (part or own):
                    walk.observe(part, seen)
                    if folds and part:
                        added = partial(walk.added, part)
                        changed = folding.apply(self.scheme.method, model, part, added, own, seen, group or STEP)
                    walk.forget(part)
                self._unseen += seen.unseen()
                self._write(part, seen, changed, writer)
                memory.release()
                progress.update()

            logits = model.logits(self.probe, prepare=prepare)
        bits = {matrix.name: grid.bits for matrix, grid in self._grids.items()}
        return Built(logits, writer.finish(), bits, group, self._folded if folds else None, self._unseen)

    def _write(self, part: str, seen: ActivationStatistics, changed: set[str], writer: writers.Writer) -> None:
        parameters = self.model.parameters(part)
        grids = {matrix: grid for matrix, grid in self._grids.items() if matrix.part == part}
        for matrix, rounded in rounding.round_all(self.scheme, grids, parameters, seen):
            bands = len(rounded.levels) // matrix.shape[0]
            for index, weights in enumerate(matrix.view(parameters)):
                weights.copy_(rounded.values(slice(index * bands, (index + 1) * bands)).view_as(weights))
            writer.quantized(matrix, rounded)
        for name in sorted(changed - {matrix.name for matrix in grids}):
            writer.changed(name, parameters[name])
        self._folded += len(changed)
