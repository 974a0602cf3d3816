"""A model is folded, rounded and written one block at a time, while a probe text runs through the result."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from quantmill import files
from quantmill.calibration import allocation
from quantmill.calibration.memory import release, shapes_for
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.rounding import ParameterStatistics, RoundedMatrices
from quantmill.calibration.store import Statistics
from quantmill.calibration.walk import HIDDEN, CalibrationWalk, batched
from quantmill.config.expansion import Scheme
from quantmill.evaluate import reload_check
from quantmill.fit.vllm import joined_with
from quantmill.methods.safetensors import folds, memory
from quantmill.methods.safetensors.method import method_of
from quantmill.methods.safetensors.writers import FolderWriter
from quantmill.model import matrices
from quantmill.model.matrices import Matrix
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel
from quantmill.quant.floats import Nvfp4
from quantmill.quant.grids import STEP
from quantmill.quant.uniform import Uniform
from quantmill.records.checkpoints import KEPT, Layers, Quantization, SensitivityResult
from quantmill.records.results import FileResult
from quantmill.runtimes.runtime import Logits
from quantmill.runtimes.transformers import whole_model
from quantmill.schema import fingerprint


@dataclass
class WrittenFolder:
    writer: FolderWriter
    logits: Logits  # The probe has these logits with the weights as they were before they were packed.
    tensor_bytes: int
    folded: int | None  # Scales were moved between this many parameters, if the method does that.
    types: dict[str, str] = field(default_factory=dict)  # This names the type of each quantized matrix.


@dataclass
class Quantizer:
    model: StreamedModel
    scheme: Scheme
    probe: Sequence[int]
    statistics: Statistics | None = None
    windows: Sequence[Sequence[int]] = ()  # These are run only for the peaks of activations.
    max_memory_bytes: int | None = None

    def __post_init__(self) -> None:
        self._method = method_of(self.scheme)

    def sensitivity(self) -> SensitivityResult:
        """Predict the bytes and the loss of each type, for each group of matrices that must share one."""
        assert self.statistics
        model, writer, offered = self.model, self._method.writer(), self._offered()
        losses, groups = allocation.predict(self.statistics, offered, model.device), dict[str, list[Matrix]]()
        for matrix in offered:
            names = self.statistics.covering(matrix.name)
            first_reader = self.statistics.tensors[names[0]].inputs if names else matrix.name
            groups.setdefault(self._method.precision_group(matrix, first_reader), []).append(matrix)
        layers = []
        for members in groups.values():
            kinds = offered[members[0]]
            sizes = {kind: sum(writer.stored_bytes(model, m, offered[m][kind]) for m in members) for kind in kinds}
            klds = {kind: sum(losses[matrix][kind] for matrix in members) for kind in kinds}
            if self._method.can_keep and not members[0].fused:
                sizes[KEPT], klds[KEPT] = sum(m.elements for m in members) * model.checkpoint.dtype.itemsize, 0.0
            layers.append(Layers(names=[matrix.name for matrix in members], bytes=sizes, klds=klds))
        other_tensor_bytes, other_bytes = writer.other_bytes(model, list(offered))
        return SensitivityResult(
            layers=layers,
            other_tensor_bytes=other_tensor_bytes,
            other_bytes=other_bytes,
            parameters=writer.parameters(model),
        )

    def quantize(
        self, folder: Path, types: Mapping[str, str] | None = None, shares: Sequence[Path] = ()
    ) -> WrittenFolder:
        """Write the quantized model. `types` can give each matrix its own, and `shares` hold those rounded already."""
        kinds, grids = self._chosen(types)
        rounding_inputs = {matrix for matrix, grid in grids.items() if self._method.rounds_inputs(self.scheme, grid)}
        writer = self._method.writer()(self.model, folder, self.scheme, grids, rounding_inputs)
        fold_group = (self._group_size() or STEP) if self._method.folds(self.scheme) else None
        return replace(self._write(writer, list(grids), fold_group, shares), types=kinds)

    def fold(self, folder: Path) -> WrittenFolder:
        """Write the unquantized model with the method's scales folded in, chosen for llama.cpp's blocks."""
        writer = FolderWriter(self.model, folder, self.scheme, {}, ())
        return self._write(writer, matrices.find(self.model, self.scheme.keep), STEP, ())

    def round_range(self, blocks: BlockRange, folder: Path, types: Mapping[str, str] | None = None) -> None:
        """Round the matrices of some blocks into `folder`, from which `quantize` takes them."""
        _, grids = self._chosen(types)
        self._fit_memory(list(grids), len(self.probe))
        folder.mkdir()
        for index in tqdm(blocks.blocks(len(self.model.decoder_blocks)), "Rounding", unit="block"):
            part = self.model.decoder_blocks[index]
            with torch.no_grad(), self.model.holding(part):
                for matrix, rounded in self._round(part, grids, self._statistics(), ()):
                    rounded.save(folder / matrix.name)
            release()

    def describe(self, written: WrittenFolder, predicted_kld: float | None = None) -> FileResult:
        """Describe a quantized folder. Its hash is that of its files' names and hashes."""
        scheme, writer, folder = self.scheme, written.writer, written.writer.folder
        hashes = {str(path.relative_to(folder)): files.sha256(path) for path in files.walk(folder)}
        tensor_hashes = [digest for name, digest in hashes.items() if name.endswith(".safetensors")]
        parameters, notes = writer.parameters(self.model), writer.notes()
        if written.folded == 0:
            notes.append("no scales could be folded into this architecture")
        return FileResult(
            type=" + ".join(sorted({self._method.kind(scheme, grid.bits) for grid in writer.grids.values()})),
            bytes=files.size_bytes(folder),
            sha256=fingerprint(hashes),
            tensors_sha256=fingerprint([scheme.activations, tensor_hashes]),
            parameters=parameters,
            bpw=8 * written.tensor_bytes / parameters,
            tensor_types=writer.tensor_types(written.types),
            fallback_tensors=[],
            engine=whole_model.engine_info("float32"),
            probe=reload_check.probe(self.probe, written.logits),
            quantization=Quantization(
                layout=writer.layout,
                group_size=self._group_size(),
                symmetric=scheme.symmetric and writer.can_be_symmetric,
                activations=scheme.activations,
                predicted_kld=predicted_kld,
                needs_loader=not writer.is_for_transformers,
                cache_scales=scheme.cache_scales,
                unseen=[name for matrix in writer.grids for name in self._statistics().unreached(matrix)],
                notes=notes,
            ),
        )

    def _statistics(self) -> ParameterStatistics:
        return ParameterStatistics(self.statistics, self.model.device)

    def _group_size(self) -> int | None:
        found = self._method.writer().matrices(self.model, self.scheme)
        return self._method.group_size(self.scheme, (matrix.shape[1:] for matrix in found))

    def _offered(self) -> dict[Matrix, dict[str, Uniform]]:
        found = self._method.writer().matrices(self.model, self.scheme)
        group, dtype = self._group_size(), self.model.checkpoint.dtype
        return {matrix: self._method.grids(self.scheme, matrix, group, dtype) for matrix in found}

    def _chosen(self, types: Mapping[str, str] | None) -> tuple[dict[str, str], dict[Matrix, Uniform]]:
        """Return the type and the grid of each matrix that is not kept. Without `types`, each is offered only one."""
        kinds, grids = {}, {}
        for matrix, offered in self._offered().items():
            kind = types[matrix.name] if types else next(iter(offered))
            if kind != KEPT:
                kinds[matrix.name], grids[matrix] = kind, offered[kind]
        return kinds, grids

    def _fit_memory(self, found: Sequence[Matrix], length: int) -> int:
        """Return the windows of a batch, or refuse a limit that one block exceeds."""
        shapes, hessians = shapes_for(self.model, found), self._method.needs_hessians
        return memory.footprint(shapes, self.scheme, length, hessians=hessians).fit(self.model, self.max_memory_bytes)

    @contextmanager
    def _walking(self, folder: Path, found: Sequence[Matrix], *, folding: bool) -> Iterator[CalibrationWalk | None]:
        """Yield a walk through the unquantized model, if folds are to be tried in it or peaks to be measured."""
        windows = self.windows if self.scheme.measures_peaks else [self.probe]
        batches = batched(range(len(windows)), self._fit_memory(found, len(windows[0])))
        if not (folding or self.scheme.measures_peaks):
            yield None
            return
        with files.local_scratch(folder / "walk") as scratch:
            walk = CalibrationWalk(self.model, windows, batches, scratch)
            walk.embed()
            yield walk

    def _write(
        self, writer: FolderWriter, found: Sequence[Matrix], fold_group: int | None, shares: Sequence[Path]
    ) -> WrittenFolder:
        """Write each part when the probe gets to it. With `fold_group`, fold scales that suit groups of that size."""
        model, folded, table = self.model, set[str](), matrices.embeddings(self.model)
        later = {matrix: grid for matrix, grid in writer.grids.items() if matrix != table}

        def finish_part(part: str) -> None:
            parameters, statistics, changed = model.parameters(part), self._statistics(), set[str]()
            if walk and part:
                index = walk.parts.index(part)
                walk.forward(range(index, index + 1))
                if fold_group:
                    own = [matrix for matrix in found if matrix.name in parameters]
                    changed = folds.apply(self._method.fold_scales, walk, index, own, statistics, fold_group)
            if walk and self.scheme.measures_peaks:
                writer.measure_peaks(walk, part)
            if walk and part:
                walk.discard(HIDDEN, index)
            for matrix, rounded in self._round(part, later, statistics, shares):
                rounded.assign(matrix.view(parameters))
                writer.quantized(matrix, rounded)
            if rounded_table and part == OUTSIDE_BLOCKS:  # The embeddings have been read again, and may be the head.
                rounded_table.assign(table.view(parameters))
            writer.unquantized(part, changed - {matrix.name for matrix in later})
            folded.update(changed)
            release()
            progress.update()

        with (
            self._walking(writer.folder, found, folding=bool(fold_group)) as walk,
            tqdm(desc="Quantizing", total=len(model.decoder_blocks) + 1, unit="block") as progress,
            torch.no_grad(),
            model.holding(OUTSIDE_BLOCKS),
        ):
            rounded_table = self._write_embeddings(writer, table) if table in writer.grids else None
            logits = model.logits(self.probe, prepare=finish_part)
        tensor_bytes = writer.finish()
        if folded:
            writer.mark_as_folded()
        return WrittenFolder(writer, logits, tensor_bytes, len(folded) if fold_group else None)

    def _write_embeddings(self, writer: FolderWriter, table: Matrix) -> RoundedMatrices:
        ((_, rounded),) = self._round(OUTSIDE_BLOCKS, {table: writer.grids[table]}, self._statistics(), ())
        rounded.assign(table.view(self.model.parameters(OUTSIDE_BLOCKS)))
        writer.quantized(table, rounded)
        return rounded

    def _round(
        self, part: str, grids: Mapping[Matrix, Uniform], statistics: ParameterStatistics, shares: Sequence[Path]
    ) -> Iterator[tuple[Matrix, RoundedMatrices]]:
        """Round the matrices of a part that the caller holds, or read those of a block from the `shares`."""
        parameters, way = self.model.parameters(part), partial(self._method.round, self.scheme)
        own = {matrix: grid for matrix, grid in grids.items() if matrix.name in parameters}
        for matrix, grid in _with_units(own, parameters).items():
            if shares and part != OUTSIDE_BLOCKS:
                (path,) = (share / matrix.name for share in shares if (share / matrix.name).exists())
                yield matrix, RoundedMatrices.load(path, grid, self.model.device)
            else:
                weights = matrix.view(parameters)
                yield matrix, statistics.round(matrix, weights, grid, way, hessians=self._method.needs_hessians)


def _with_units(grids: Mapping[Matrix, Uniform], parameters: Mapping[str, torch.Tensor]) -> dict[Matrix, Uniform]:
    """Give the NVFP4 matrices that vLLM joins one unit, as it can apply only one to them."""
    places = {m: joined_with(m.name) or m.name for m, grid in grids.items() if isinstance(grid, Nvfp4)}
    largest: dict[object, float] = {}
    for matrix, place in places.items():
        low, high = parameters[matrix.name].aminmax()
        largest[place] = max(largest.get(place, 0), -float(low), float(high))
    return {**grids, **{matrix: Nvfp4(largest=largest[place]) for matrix, place in places.items()}}
