"""Writing a checkpoint as its blocks are finished. Whatever of the source is not replaced is copied as it is."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantmill.config.expansion import Scheme
from quantmill.errors import QuantmillError
from quantmill.formats import compressed, sinq
from quantmill.methods.safetensors.rounding import Rounded
from quantmill.model.matrices import Matrix
from quantmill.model.shards import Shards
from quantmill.model.streamed import StreamedModel
from quantmill.quant.uniform import Uniform


class Writer:
    """Of an unquantized checkpoint."""

    def __init__(self, model: StreamedModel, folder: Path) -> None:
        self._model, self._shards = model, Shards(folder)
        self._replaced: set[str] = set()

    def changed(self, name: str, parameter: Tensor) -> None:
        """The parameter is rounded to what is stored."""
        stored = parameter.to(self._model.checkpoint.dtype)
        parameter.copy_(stored)
        for key, tensor in self._model.stored_form(name, stored).items():
            self._shards.add(key, tensor)
        self._replaced |= set(self._model.sources[name])

    def quantized(self, matrix: Matrix, rounded: Rounded) -> None:
        raise NotImplementedError

    def finish(self) -> int:
        """Returns the bytes of all tensors."""
        checkpoint, names = self._model.checkpoint, self._new_names()
        for key in checkpoint.keys:
            if key not in self._replaced:
                self._shards.add(names.get(key, key), checkpoint.plain(key))
        self._shards.finish(checkpoint.folder, self._settings())
        return sum(self._shards.sizes.values())

    def _new_names(self) -> dict[str, str]:
        return {}

    def _settings(self) -> dict[str, Any] | None:
        return None

    def _add(self, matrix: Matrix, stem: str, parts: Mapping[str, Tensor]) -> None:
        for part, tensor in parts.items():
            self._shards.add(f"{stem}.{part}", tensor)
        self._replaced |= set(self._model.sources[matrix.name])


class CompressedWriter(Writer):
    def __init__(self, model: StreamedModel, folder: Path, grids: Mapping[Matrix, Uniform], activations: bool) -> None:
        super().__init__(model, folder)
        self._grids, self._activations = grids, activations

    def quantized(self, matrix: Matrix, rounded: Rounded) -> None:
        scheme, dtype = compressed.scheme_of(*self._kind(matrix)), self._model.checkpoint.dtype
        arrays = (self._model.parameters(matrix.part)[matrix.name], rounded.scales.scale, rounded.scales.zero)
        shaped = (array if matrix.fused else array.reshape(matrix.shape[1], -1) for array in arrays)
        values, scales, zeros = (self._model.stored_form(matrix.name, array) for array in shaped)
        for key in values:
            parts = compressed.pack(scheme, values[key], scales[key], zeros[key], dtype)
            self._add(matrix, key.removesuffix(".weight"), parts)

    def _kind(self, matrix: Matrix) -> tuple[Uniform, bool]:
        """transformers reads integer experts only in the form that has 16-bit activations."""
        grid = self._grids[matrix]
        return grid, self._activations and (grid.floating or not matrix.fused)

    def _settings(self) -> dict[str, Any]:
        targets: dict[tuple[tuple[Uniform, bool], bool], list[str]] = {}
        several = len({self._kind(matrix) for matrix in self._grids}) > 1
        for matrix in self._grids:
            own = [compressed.EXPERTS] if matrix.fused else self._layers(matrix.name)
            targets.setdefault((self._kind(matrix), several and matrix.fused), []).extend(
                own if several else ["Linear"]
            )
        schemes = [compressed.scheme_of(*kind, list(dict.fromkeys(names))) for (kind, _), names in targets.items()]
        quantized = {matrix.name for matrix in self._grids}
        ignored = [
            layer
            for name, parameter in self._model.module.named_parameters(remove_duplicate=False)
            if parameter.dim() == 2 and name.endswith(".weight") and name not in quantized
            if not isinstance(self._model.module.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
            for layer in self._layers(name)
        ]
        unused = set(self._model.checkpoint.keys).difference(*self._model.sources.values())
        ignored += sorted(key.removesuffix(".weight") for key in unused if key.endswith(".weight"))
        return compressed.describe(schemes, list(dict.fromkeys(ignored)))

    def _layers(self, name: str) -> list[str]:
        """transformers goes by the model's name for a layer, and other engines by the stored one."""
        return [key.removesuffix(".weight") for key in (name, *self._model.sources.get(name, ()))]


def check_compressible(model: StreamedModel, matrices: list[Matrix]) -> None:
    experts = [matrix for matrix in matrices if matrix.fused]
    if any(len(model.sources[matrix.name]) < matrix.shape[0] for matrix in experts):
        raise QuantmillError(
            "this model stores each layer's experts as one tensor, which transformers cannot load from a "
            "compressed-tensors checkpoint; use sinq, asinq or a GGUF method, or add `experts` to `keep`"
        )
    split = [name for name, keys in model.sources.items() if len(keys) > 1 and "experts" in name]
    if kept := [name for name in split if name not in {matrix.name for matrix in experts}]:
        raise QuantmillError(
            f"keep: transformers loads a compressed-tensors checkpoint only if all its experts are quantized, and "
            f"{kept[0]} is kept; keep no experts, or use sinq or asinq"
        )


class SinqWriter(Writer):
    """Layers have the names that transformers gives them in memory."""

    def __init__(self, model: StreamedModel, folder: Path, scheme: Scheme, group: int | None) -> None:
        super().__init__(model, folder)
        self._scheme, self._group, self._layers = scheme, group, dict[str, Any]()

    def quantized(self, matrix: Matrix, rounded: Rounded) -> None:
        assert rounded.columns is not None
        arrays, square = (rounded.levels.short(), rounded.scales, rounded.columns), self._scheme.tiling == "2d"
        parts, settings = sinq.pack(rounded.grid, *arrays, self._model.checkpoint.dtype, square=square)
        fused = {"experts": matrix.shape[0], "transposed": matrix.transposed} if matrix.fused else {}
        self._layers[matrix.layer] = {"meta": settings | fused | {"format_version": sinq.FORMAT_VERSION}}
        self._add(matrix, matrix.layer, parts)

    def finish(self) -> int:
        for name, buffer in sinq.derived_buffers(self._model.module).items():
            if name not in self._model.checkpoint.keys:
                self._shards.add(name, buffer)
        return super().finish()

    def _new_names(self) -> dict[str, str]:
        return {keys[0]: name for name, keys in self._model.sources.items() if self._model.is_stored_whole(name)}

    def _settings(self) -> dict[str, Any]:
        """Without these, transformers would fill the quantized layers with random weights."""
        (self._shards.folder / sinq.SIDECAR).write_text(json.dumps(self._layers))
        scheme = self._scheme
        sizes = {"nbits": scheme.bits, "group_size": self._group, "tiling_mode": scheme.tiling.upper()}
        return {"quant_method": sinq.METHOD, "method": scheme.method, **sizes}
