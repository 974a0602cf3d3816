"""This module quantizes or folds a model block by block, writes each, and runs a probe text through the result."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from quantmill.config.expansion import Scheme
from quantmill.methods.calibration.memory import release
from quantmill.methods.calibration.statistics import ActivationStatistics
from quantmill.methods.calibration.walk import HIDDEN, CalibrationWalk, batched
from quantmill.methods.safetensors import folding, memory, rounding, writers
from quantmill.methods.safetensors.method import method_of
from quantmill.model import matrices
from quantmill.model.matrices import Matrix
from quantmill.model.streamed import StreamedModel
from quantmill.quant.grids import STEP
from quantmill.runtimes.runtime import Logits

KEPT_BITS = 16


@dataclass
class Built:
    logits: Logits  # The probe has these logits with the weights as they were before they were packed.
    writer: writers.Writer
    tensor_bytes: int
    group_size: int | None
    folded: int | None  # Scales were moved between this many parameters, if the method does that.
    unreached: list[str]


@dataclass
class Builder:
    model: StreamedModel
    scheme: Scheme
    probe: Sequence[int]
    windows: Sequence[Sequence[int]] = ()
    max_memory_bytes: int | None = None

    def quantize(self, folder: Path, widths: Mapping[str, int] | None = None) -> Built:
        """Write the quantized model. `widths` can give each matrix its own number of bits."""
        model, scheme, method = self.model, self.scheme, method_of(self.scheme)
        found = method.writer().matrices(model, scheme)
        group = method.group_size(scheme, (matrix.shape[1:] for matrix in found))
        bits = {matrix: widths[matrix.name] if widths else scheme.bits for matrix in found}
        grids = {
            m: method.grid(scheme, m, bits[m], group, model.checkpoint.dtype) for m in found if bits[m] < KEPT_BITS
        }
        return self._build(
            method.writer()(model, folder, scheme, grids), list(grids), group, folds=method.folds(scheme)
        )

    def fold(self, folder: Path) -> Built:
        """Write the unquantized model with the method's scales folded in, chosen for llama.cpp's blocks."""
        found = matrices.find(self.model, self.scheme.keep)
        return self._build(writers.Writer(self.model, folder, self.scheme, {}), found, STEP, folds=True)

    def _build(self, writer: writers.Writer, found: Sequence[Matrix], group: int | None, *, folds: bool) -> Built:
        """Each block is calibrated on the unquantized model's hidden states, so one pass serves it and the next."""
        model, method, windows = self.model, method_of(self.scheme), self.windows or [self.probe]
        shapes, hessians, unreached, folded = memory.shapes_for(model, found), method.needs_hessians, [], set[str]()
        footprint = memory.footprint(shapes, self.scheme, len(windows[0]), hessians=hessians)
        batches = batched(range(len(windows)), footprint.fit(model, self.max_memory_bytes))
        progress = tqdm(desc="Quantizing", total=len(model.decoder_blocks) + 1, unit="block")
        with tempfile.TemporaryDirectory(dir=writer.folder) as scratch, progress:
            if walk := CalibrationWalk(model, windows, batches, Path(scratch)) if self.windows or folds else None:
                walk.embed()

            def prepare(part: str) -> None:
                parameters, inputs, changed = model.parameters(part), ActivationStatistics(), set[str]()
                own = [matrix for matrix in found if matrix.name in parameters]
                watched = own if self.windows else []
                watcher = inputs.watcher(watched, hessians=hessians, rough=True, share_experts=False)
                if walk and part:
                    walk.forward(range(index := walk.parts.index(part), index + 1), watcher)
                elif walk and own:
                    walk.observe(walk.depth, watcher, batches)
                inputs.check()
                if walk and part:
                    changed = folding.apply(method, walk, index, own, inputs, group or STEP) if folds else changed
                if walk:
                    writer.calibrate(walk, part)
                if walk and part:
                    walk.discard(HIDDEN, index)
                unreached.extend(inputs.unreached(watched))
                folded.update(changed)
                self._write(part, inputs, changed, writer)
                release()
                progress.update()

            logits = model.logits(self.probe, prepare=prepare)
        tensor_bytes = writer.finish()
        if folded:
            writer.mark_as_folded()
        return Built(logits, writer, tensor_bytes, group, len(folded) if folds else None, unreached)

    def _write(self, part: str, inputs: ActivationStatistics, changed: set[str], writer: writers.Writer) -> None:
        parameters = self.model.parameters(part)
        grids = {matrix: grid for matrix, grid in writer.grids.items() if matrix.name in parameters}
        for matrix, rounded in rounding.round_all(self.scheme, grids, parameters, inputs):
            bands = len(rounded.levels) // matrix.shape[0]
            for index, weights in enumerate(matrix.view(parameters)):
                weights.copy_(rounded.values(slice(index * bands, (index + 1) * bands)).view_as(weights))
            writer.quantized(matrix, rounded)
        for name in sorted(changed - {matrix.name for matrix in grids}):
            writer.changed(name, parameters[name])
