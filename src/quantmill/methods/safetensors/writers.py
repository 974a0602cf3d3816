"""A writer stores a model's blocks as they are finished, and copies the source's other tensors unchanged."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantmill.calibration.rounding import RoundedMatrices
from quantmill.calibration.walk import CalibrationWalk
from quantmill.config.expansion import Scheme
from quantmill.formats import experts, sinq
from quantmill.model.folder import read_json
from quantmill.model.matrices import Matrix, find
from quantmill.model.shards import Shards, small_files
from quantmill.model.streamed import StreamedModel
from quantmill.quant.uniform import Uniform
from quantmill.records.allocation import FOLDED_KEY

_KEY_BYTES = 1500  # A tensor takes up to this much in the headers, the index and the config.


class FolderWriter:
    """This writes an unquantized checkpoint. A subclass packs the matrices in `grids` into its own layout."""

    layout, framework, can_be_symmetric = "", "pt", True

    def __init__(
        self,
        model: StreamedModel,
        folder: Path,
        scheme: Scheme,
        grids: Mapping[Matrix, Uniform],
        rounding_inputs: Collection[Matrix],
    ) -> None:
        """The inputs of the matrices in `rounding_inputs` are to be quantized as the model runs."""
        self.folder, self.grids, self._model, self._scheme = folder, grids, model, scheme
        self._rounding_inputs, self._shards = rounding_inputs, Shards(folder, self.framework)
        self._replaced: set[str] = set()
        self._layer_settings: dict[str, Any] = {}

    @classmethod
    def matrices(cls, model: StreamedModel, scheme: Scheme) -> list[Matrix]:
        """Return the matrices to quantize, or raise a QuantmillError if the layout cannot hold the model like that."""
        return find(model, scheme.keep)

    @classmethod
    def parameters(cls, model: StreamedModel) -> int:
        return int(model.module.num_parameters())

    @classmethod
    def stored_bytes(cls, model: StreamedModel, matrix: Matrix, grid: Uniform) -> int:
        """Return the bytes of a matrix on a symmetric grid."""
        scale_bytes = matrix.elements // (grid.group or matrix.shape[2]) * (grid.dtype.itemsize if grid.dtype else 1)
        return matrix.elements * grid.bits // 8 + scale_bytes + 16 * _layer_count(model, matrix)

    @classmethod
    def other_bytes(cls, model: StreamedModel, quantized: Sequence[Matrix]) -> tuple[int, int]:
        """Return the bytes of the other tensors, and the most that the headers and the small files take."""
        checkpoint, replaced = model.checkpoint, {key for matrix in quantized for key in model.sources[matrix.name]}
        keys = len(checkpoint.keys) - len(replaced) + sum(_layer_count(model, matrix) for matrix in quantized)
        tensor_bytes = sum(checkpoint.plain(key).nbytes for key in checkpoint.keys if key not in replaced)
        small_bytes = sum(path.stat().st_size for path in small_files(checkpoint.folder))
        return tensor_bytes, small_bytes + _KEY_BYTES * (keys + 4)

    def tensor_types(self, quantized: Mapping[str, str]) -> dict[str, str]:
        """Name the type of every tensor, given those of the quantized ones."""
        plain = {torch.bfloat16: "BF16", torch.float16: "F16"}.get(self._model.checkpoint.dtype, "F32")
        return {name: quantized.get(name, plain) for name, _ in self._model.module.named_parameters()}

    @property
    def is_for_transformers(self) -> bool:
        """Say whether transformers loads the checkpoint without quantmill's loader."""
        return True

    def notes(self) -> list[str]:
        """Say where the layout made the variant differ from its scheme."""
        return []

    def measure_peaks(self, walk: CalibrationWalk, part: str) -> None:
        """Measure what the layout stores about a part's activations, after any fold and before it is rounded."""

    def unquantized(self, part: str, changed: Collection[str]) -> None:
        """Store the parameters of a part that a fold has changed, and round them in memory to what is stored."""
        parameters = self._model.parameters(part)
        for name in sorted(changed):
            stored = parameters[name].to(self._model.checkpoint.dtype)
            parameters[name].copy_(stored)
            for key, tensor in self._model.stored_form(name, stored).items():
                self._shards.add(key, tensor)
            self._replaced |= set(self._model.sources[name])

    def quantized(self, matrix: Matrix, rounded: RoundedMatrices) -> None:
        raise NotImplementedError

    def finish(self) -> int:
        """Copy the remaining tensors, write the config, and return the bytes of all tensors."""
        checkpoint, names = self._model.checkpoint, self._new_names()
        for key in checkpoint.keys:
            if key not in self._replaced:
                self._shards.add(names.get(key, key), checkpoint.plain(key))
        self._shards.finish(checkpoint.folder, self._settings())
        return sum(self._shards.sizes.values())

    def mark_as_folded(self) -> None:
        """Say in the finished folder's config that its tensors do not each stand for the original's."""
        path = self.folder / "config.json"
        path.write_text(json.dumps(read_json(path) | {FOLDED_KEY: True}, indent=2) + "\n")

    def _new_names(self) -> dict[str, str]:
        return {}

    def _settings(self) -> dict[str, Any] | None:
        return None

    def _add(self, matrix: Matrix, stem: str, parts: Mapping[str, Tensor]) -> None:
        for part, tensor in parts.items():
            self._shards.add(f"{stem}.{part}", tensor)
        self._replaced |= set(self._model.sources[matrix.name])


def _layer_count(model: StreamedModel, matrix: Matrix) -> int:
    """Return the number of layers that store a matrix, of which each expert has its own."""
    stored = len(model.sources[matrix.name])
    return max(stored, len(experts.layers(matrix.name, matrix.shape[0]))) if matrix.fused else stored


class SinqWriter(FolderWriter):
    """This writes the layout of the `sinq` package, whose layers have the names that transformers gives them."""

    layout, is_for_transformers = sinq.METHOD, False

    def quantized(self, matrix: Matrix, rounded: RoundedMatrices) -> None:
        assert rounded.columns is not None
        arrays, square = (rounded.levels.short(), rounded.scales, rounded.columns), self._scheme.tiling == "2d"
        parts, settings = sinq.pack(rounded.grid, *arrays, self._model.checkpoint.dtype, square=square)
        fused = {"experts": matrix.shape[0], "transposed": matrix.transposed} if matrix.fused else {}
        self._layer_settings[matrix.layer] = {"meta": settings | fused | {"format_version": sinq.FORMAT_VERSION}}
        self._add(matrix, matrix.layer, parts)

    def finish(self) -> int:
        for name, buffer in sinq.derived_buffers(self._model.module).items():
            if name not in self._model.checkpoint.keys:
                self._shards.add(name, buffer)
        return super().finish()

    def _new_names(self) -> dict[str, str]:
        return {keys[0]: name for name, keys in self._model.sources.items() if self._model.is_stored_whole(name)}

    def _settings(self) -> dict[str, Any]:
        """Return the quantization config, without which transformers would give the quantized layers random weights."""
        (self._shards.folder / sinq.SIDECAR).write_text(json.dumps(self._layer_settings))
        scheme, group = self._scheme, next(iter(self.grids.values())).group
        sizes = {"nbits": scheme.bits, "group_size": group, "tiling_mode": scheme.tiling.upper()}
        return {"quant_method": sinq.METHOD, "method": scheme.method, **sizes}
