"""A compressed-tensors checkpoint stores every expert as linear layers of its own."""

import re
from typing import Any

import torch
from torch import Tensor

from quantmill.calibration.rounding import RoundedMatrices
from quantmill.calibration.walk import CalibrationWalk
from quantmill.config.expansion import Scheme
from quantmill.errors import QuantmillError
from quantmill.formats import compressed, experts
from quantmill.methods.safetensors import peaks
from quantmill.methods.safetensors.refusals import BIASED_EXPERTS
from quantmill.methods.safetensors.writers import FolderWriter
from quantmill.model.matrices import Matrix, upright
from quantmill.model.streamed import StreamedModel
from quantmill.quant.floats import Float4, Nvfp4, TiledFloat8
from quantmill.quant.uniform import Uniform


def _is_stacked(model: StreamedModel, matrix: Matrix) -> bool:
    """Say whether the source stores these experts as one tensor."""
    return matrix.fused and len(model.sources[matrix.name]) < matrix.shape[0]


def _kept_experts(model: StreamedModel, matrices: list[Matrix]) -> list[str]:
    quantized = {matrix.name for matrix in matrices}
    named = model.module.named_parameters()
    return [name for name, values in named if values.dim() == 3 and "experts" in name and name not in quantized]


class CompressedWriter(FolderWriter):
    layout = compressed.METHOD
    _input_peaks: dict[str, Tensor]  # These are of the part that is being written.

    @classmethod
    def matrices(cls, model: StreamedModel, scheme: Scheme) -> list[Matrix]:
        found = [upright(model, matrix) for matrix in super().matrices(model, scheme)]
        parents = {matrix.name.rpartition(".")[0] for matrix in found if matrix.fused}
        if any(f"{matrix.name}_bias" in model.sources for matrix in found if matrix.fused):
            raise QuantmillError(BIASED_EXPERTS)
        for name in _kept_experts(model, found):
            if name.rpartition(".")[0] in parents or (not parents and len(model.sources[name]) > 1):
                raise QuantmillError(
                    f"keep: {name} is kept; keep all of a layer's experts or none, and not those of every layer, "
                    "or use sinq or asinq"
                )
        return found

    @property
    def is_for_transformers(self) -> bool:
        if self._model.checkpoint.dtype != torch.bfloat16 and any(isinstance(g, Float4) for g in self.grids.values()):
            return False
        fused = [matrix for matrix in self.grids if matrix.fused]
        is_novel = any(isinstance(self.grids[matrix], Float4 | TiledFloat8) for matrix in fused)
        return not (fused and (is_novel or self._stacked() or _kept_experts(self._model, fused)))

    def measure_peaks(self, walk: CalibrationWalk, part: str) -> None:
        own, cache = self._model.parameters(part), self._scheme.cache_scales
        watched = [m.name for m, grid in self.grids.items() if m.name in own and isinstance(grid, Nvfp4)]
        found = peaks.measure(walk, walk.parts.index(part), watched if self._scheme.activations else [], cache=cache)
        self._input_peaks = found.inputs
        for layer, pair in found.cached.items():
            stored = next(keys[0] for name, keys in self._model.sources.items() if name.startswith(f"{layer}."))
            stem = stored[: stored.rindex(last := f".{layer.rpartition('.')[2]}.")] + last
            for name, scale in compressed.cache_scales(pair, self._model.checkpoint.dtype).items():
                self._shards.add(stem + name, scale)

    def notes(self) -> list[str]:
        grids = [grid for matrix, grid in self.grids.items() if matrix.fused]
        notes = {
            "its experts are symmetric, as transformers reads no zero points for them": not self._scheme.symmetric,
            "its experts take 16-bit activations, as transformers reads no other integer form of them": (
                self._scheme.activations and not all(grid.floating for grid in grids)
            ),
        }
        return [note for note, holds in notes.items() if grids and holds]

    def quantized(self, matrix: Matrix, rounded: RoundedMatrices) -> None:
        scheme, dtype = compressed.scheme_of(*self._kind(matrix)), self._model.checkpoint.dtype
        weights = matrix.view({matrix.parameter: self._model.module.get_parameter(matrix.name)})
        if isinstance(grid := rounded.grid, Float4):
            levels, scales = (self._by_layer(matrix, array) for array in (rounded.levels.half(), rounded.scales.scale))
            for layer in levels:
                parts = compressed.pack_float4(grid, levels[layer], scales[layer])
                self._add(matrix, layer, parts | self._input_scale(matrix))
            return
        values, scales, zeros = (self._by_layer(matrix, array) for array in (weights, *rounded.scales[:2]))
        for layer in values:
            self._add(matrix, layer, compressed.pack(scheme, values[layer], scales[layer], zeros[layer], dtype))

    def _input_scale(self, matrix: Matrix) -> dict[str, Tensor]:
        if not (isinstance(self.grids[matrix], Nvfp4) and self._scheme.activations):
            return {}
        if matrix.name not in self._input_peaks:
            raise QuantmillError(
                f"calibration never saw the inputs of {matrix.name}, so they cannot get a scale; "
                "set `activations: false`, or `keep` that layer"
            )
        return compressed.input_scale(self._input_peaks[matrix.name])

    def _by_layer(self, matrix: Matrix, array: Tensor) -> dict[str, Tensor]:
        """Divide an array [matrices, rows, any] between the layers that store the matrix."""
        if _is_stacked(self._model, matrix):
            return dict(experts.split(self._stacked_name(matrix), array))
        shaped = (array.mT if matrix.transposed else array) if matrix.fused else array[0]
        return {k.removesuffix(".weight"): part for k, part in self._model.stored_form(matrix.name, shaped).items()}

    def _stacked_name(self, matrix: Matrix) -> str:
        """Return the stored name of stacked experts, or the model's where that does not call them experts."""
        key = self._model.sources[matrix.name][0]
        return key if key.split(".")[-2] == "experts" else matrix.name

    def _stacked(self) -> dict[str, dict[str, Any]]:
        """Describe the source's tensors that were split into experts, so that a reader can join them again."""
        return {
            self._model.sources[matrix.name][0]: {
                "name": self._stacked_name(matrix),
                "experts": matrix.shape[0],
                "transposed": matrix.transposed,
            }
            for matrix in self.grids
            if _is_stacked(self._model, matrix)
        }

    def _kind(self, matrix: Matrix) -> tuple[Uniform, bool]:
        """Return the grid, and whether activations are quantized. transformers cannot do that for integer experts."""
        grid = self.grids[matrix]
        return grid, matrix in self._rounding_inputs and (grid.floating or not matrix.fused)

    def _settings(self) -> dict[str, Any]:
        targets: dict[tuple[tuple[Uniform, bool], bool], list[str]] = {}
        several = len({self._kind(matrix) for matrix in self.grids}) > 1
        for matrix in self.grids:
            own = [compressed.EXPERTS] if matrix.fused else self._layers(matrix.name)
            targets.setdefault((self._kind(matrix), several and matrix.fused), []).extend(
                own if several else ["Linear"]
            )
        schemes = [compressed.scheme_of(*kind, list(dict.fromkeys(names))) for (kind, _), names in targets.items()]
        settings = compressed.describe(schemes, list(dict.fromkeys(self._ignored())), cache=self._scheme.cache_scales)
        own_settings = {"format_version": compressed.FORMAT_VERSION, "fused_experts": self._stacked()}
        return settings if self.is_for_transformers else settings | {compressed.OWN_KEY: own_settings}

    def _ignored(self) -> list[str]:
        quantized = {matrix.name for matrix in self.grids}
        ignored = [
            layer
            for name, parameter in self._model.module.named_parameters(remove_duplicate=False)
            if parameter.dim() == 2 and name.endswith(".weight") and name not in quantized
            if not isinstance(self._model.module.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
            for layer in self._layers(name)
        ]
        unused = set(self._model.checkpoint.keys).difference(*self._model.sources.values())
        ignored += sorted(key.removesuffix(".weight") for key in unused if key.endswith(".weight"))
        if any(matrix.fused for matrix in self.grids):
            # Engines differ in what stands before a block's number, and between that and its experts.
            kept = _kept_experts(self._model, list(self.grids))
            blocks = (block for block in self._model.decoder_blocks if any(n.startswith(f"{block}.") for n in kept))
            ignored += [rf"re:.*{re.escape('.'.join(block.split('.')[-2:]))}\.(.*\.)?experts\..*" for block in blocks]
        return ignored

    def _layers(self, name: str) -> list[str]:
        """Return a layer's name in the model, which transformers goes by, and its stored names, for other engines."""
        return [key.removesuffix(".weight") for key in (name, *self._model.sources.get(name, ()))]
