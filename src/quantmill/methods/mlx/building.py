"""This module spends a budget on the matrices of an MLX variant, and rounds and writes them a block at a time."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from quantmill import files
from quantmill.config.expansion import Scheme
from quantmill.config.methods import MLX
from quantmill.errors import QuantmillError
from quantmill.evaluate import reload_check
from quantmill.methods.calibration.statistics import ActivationStatistics
from quantmill.methods.calibration.walk import HIDDEN, CalibrationWalk, batched
from quantmill.methods.mlx import memory
from quantmill.methods.mlx.measuring import USUAL_GROUP, load_moments
from quantmill.methods.mlx.writing import Contents, Writer
from quantmill.methods.safetensors import folding, rounding
from quantmill.methods.safetensors.building import Builder
from quantmill.methods.safetensors.memory import shapes_for
from quantmill.methods.safetensors.method import method_of
from quantmill.model.matrices import Matrix
from quantmill.model.walk import LayerWalk
from quantmill.quant import allocation
from quantmill.quant.affine import Affine
from quantmill.records.checkpoints import Quantization
from quantmill.records.mlx import MlxSensitivityResult, Option
from quantmill.records.results import FileResult
from quantmill.runtimes.runtime import Logits
from quantmill.runtimes.transformers import whole_model
from quantmill.schema import fingerprint


def allocate(measured: MlxSensitivityResult, scheme: Scheme) -> dict[str, Option]:
    """Return the bits and the group of each matrix that lose the least within the scheme's budget."""
    options = [[(option.bytes, option.kld) for option in own] for own in measured.options.values()]
    fixed = measured.other_tensor_bytes + (0 if scheme.bpw else measured.other_bytes)
    budget = (scheme.size_bytes or math.floor((scheme.bpw or 0) * measured.parameters / 8)) - fixed
    if budget < (least := sum(min(own)[0] for own in options)):
        least += measured.other_tensor_bytes
        raise QuantmillError(
            f"the budget is too small: with every matrix at 2 bits the variant has "
            f"{math.ceil(800 * least / measured.parameters) / 100} bpw, or {least + measured.other_bytes} bytes; "
            "ask for at least that"
        )
    picks = allocation.choose(options, budget)
    return {name: own[pick] for (name, own), pick in zip(measured.options.items(), picks, strict=True)}


def build(given: Builder, chosen: Mapping[str, Option], embedding_moments: Path, target: Path) -> FileResult:
    """Write the variant, and describe it. Its hash is that of its files' names and hashes."""
    contents = Contents(given.model)
    grids = {
        matrix: Affine(chosen[matrix.name].bits, chosen[matrix.name].group_size, contents.dtype)
        for matrix in contents.matrices(given.scheme.keep)
    }
    rounder = _Rounder(given, contents, grids, Writer(contents, target))
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        logits = rounder.run(Path(scratch), embedding_moments)
    tensor_bytes, names = (
        rounder.writer.finish(folded=bool(given.scheme.fold)),
        {matrix.name: grid.name for matrix, grid in grids.items()},
    )
    hashes = {str(path.relative_to(target)): files.sha256(path) for path in files.walk(target)}
    plain = "F16" if contents.dtype == torch.float16 else "BF16"
    is_full = all(grid.bits == 8 for grid in grids.values())
    return FileResult(
        type=" + ".join(f"INT{bits}" for bits in sorted({grid.bits for grid in grids.values()})),
        bytes=files.size_bytes(target),
        sha256=fingerprint(hashes),
        tensors_sha256=fingerprint([digest for name, digest in hashes.items() if name.endswith(".safetensors")]),
        parameters=contents.parameters,
        bpw=8 * tensor_bytes / contents.parameters,
        tensor_types={own: names.get(name, plain) for name, own in contents.names.items()},
        fallback_tensors=[],
        engine=whole_model.engine_info("float32"),
        probe=reload_check.probe(given.probe, logits),
        quantization=Quantization(
            layout=MLX,
            group_size=None,
            symmetric=False,
            activations=False,
            predicted_kld=sum(option.kld for option in chosen.values()),
            unseen=rounder.unreached,
            notes=["every matrix has 8 bits, which is the most that MLX has"] * is_full,
        ),
    )


class _Rounder:
    """Each block is calibrated on the unquantized model's hidden states. A probe text passes through the result."""

    def __init__(self, given: Builder, contents: Contents, grids: Mapping[Matrix, Affine], writer: Writer) -> None:
        self._given, self._contents, self._grids, self.writer = given, contents, grids, writer
        self.unreached: list[str] = []

    def run(self, scratch: Path, embedding_moments: Path) -> Logits:
        given, model, name = self._given, self._given.model, self._contents.embedding
        footprint = memory.footprint(shapes_for(model, list(self._grids)), len(given.windows[0]))
        batches = batched(range(len(given.windows)), footprint.fit(model, given.max_memory_bytes))
        walk, probed = (
            CalibrationWalk(model, given.windows, batches, scratch),
            LayerWalk(model, [(1, len(given.probe))]),
        )
        walk.embed()
        with walk.holding(walk.depth) as parameters:
            inputs = ActivationStatistics({name: name}, {name: load_moments(embedding_moments, model.device)})
            embeddings = [matrix for matrix in self._grids if matrix.name == name]
            # Tied embeddings are the head too, so they are kept until the probe gets there.
            tied = [each for each in self._round(embeddings, parameters, inputs) if self._contents.is_tied]
            hidden = probed.embed(torch.tensor([given.probe], device=model.device))
        for index in tqdm(range(walk.depth + 1), "Quantizing", unit="block"):
            with walk.holding(index) as parameters:
                own, inputs = (
                    [m for m in self._grids if m.name in parameters and m.name != name],
                    ActivationStatistics(),
                )
                watcher = inputs.watcher(own, rough=True, share_experts=False)
                if is_block := index < walk.depth:
                    walk.forward(range(index, index + 1), watcher)
                elif own:
                    walk.observe(index, watcher, batches)
                inputs.check()
                if is_block and given.scheme.fold:
                    folding.apply(method_of(given.scheme), walk, index, own, inputs, USUAL_GROUP)
                walk.discard(HIDDEN, index)
                self.unreached += inputs.unreached(own)
                self._round(own, parameters, inputs)
                for matrix, rounded in () if is_block else tied:
                    _assign(matrix.view(parameters), rounded)
                self.writer.others(walk.parts[index])
                hidden = probed.run(walk.parts[index], hidden) if is_block else probed.logits(hidden)
        return hidden[0].float().cpu().numpy()

    def _round(
        self, own: Sequence[Matrix], parameters: Mapping[str, Tensor], inputs: ActivationStatistics
    ) -> list[tuple[Matrix, rounding.Rounded]]:
        """Round and write these matrices, and put their new values in the model. Return the embeddings' levels."""
        embeddings, grids = [], {matrix: self._grids[matrix] for matrix in own}
        for matrix, rounded in rounding.round_all(self._given.scheme, grids, parameters, inputs):
            _assign(matrix.view(parameters), rounded)
            self.writer.quantized(matrix, rounded)
            embeddings += [(matrix, rounded)] * (matrix.name == self._contents.embedding)
        return embeddings


def _assign(weights: Tensor, rounded: rounding.Rounded) -> None:
    for place, values in memory.pieces(rounded):
        weights[place] = values
