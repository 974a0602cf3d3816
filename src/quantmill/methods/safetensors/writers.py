"""This module writes a checkpoint as its blocks are finished, and copies the source's other tensors unchanged."""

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
    """This writes an unquantized checkpoint. A subclass packs the matrices in `grids` into its own layout."""

    layout = ""

    def __init__(self, model: StreamedModel, folder: Path, scheme: Scheme, grids: Mapping[Matrix, Uniform]) -> None:
        self.check(model, list(grids))
        self.folder, self.grids, self._model, self._scheme, self._shards = folder, grids, model, scheme, Shards(folder)
        self._replaced: set[str] = set()

    @staticmethod
    def check(model: StreamedModel, matrices: list[Matrix]) -> None:
        """Raise a QuantmillError if the layout cannot hold a model with these matrices quantized."""

    def notes(self) -> list[str]:
        """Say where the layout made the variant differ from its scheme."""
        return []

    def changed(self, name: str, parameter: Tensor) -> None:
        """Store a parameter that a fold has changed, and round it in memory to what is stored."""
        stored = parameter.to(self._model.checkpoint.dtype)
        parameter.copy_(stored)
        for key, tensor in self._model.stored_form(name, stored).items():
            self._shards.add(key, tensor)
        self._replaced |= set(self._model.sources[name])

    def quantized(self, matrix: Matrix, rounded: Rounded) -> None:
        raise NotImplementedError

    def finish(self) -> int:
        """Copy the remaining tensors, write the config, and return the bytes of all tensors."""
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
    """This writes a compressed-tensors checkpoint."""

    layout = compressed.METHOD

    @staticmethod
    def check(model: StreamedModel, matrices: list[Matrix]) -> None:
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

    def notes(self) -> list[str]:
        experts = [grid for matrix, grid in self.grids.items() if matrix.fused]
        notes = {
            "its experts are symmetric, as transformers reads no zero points for them": not self._scheme.symmetric,
            "its experts take 16-bit activations, as transformers reads no other integer form of them": (
                self._scheme.activations and not all(grid.floating for grid in experts)
            ),
        }
        return [note for note, holds in notes.items() if experts and holds]

    def quantized(self, matrix: Matrix, rounded: Rounded) -> None:
        scheme, dtype = compressed.scheme_of(*self._kind(matrix)), self._model.checkpoint.dtype
        arrays = (self._model.module.get_parameter(matrix.name), rounded.scales.scale, rounded.scales.zero)
        shaped = (array if matrix.fused else array.reshape(matrix.shape[1], -1) for array in arrays)
        values, scales, zeros = (self._model.stored_form(matrix.name, array) for array in shaped)
        for key in values:
            parts = compressed.pack(scheme, values[key], scales[key], zeros[key], dtype)
            self._add(matrix, key.removesuffix(".weight"), parts)

    def _kind(self, matrix: Matrix) -> tuple[Uniform, bool]:
        """Return the grid, and whether activations are quantized. transformers cannot do that for integer experts."""
        grid = self.grids[matrix]
        return grid, self._scheme.activations and (grid.floating or not matrix.fused)

    def _settings(self) -> dict[str, Any]:
        targets: dict[tuple[tuple[Uniform, bool], bool], list[str]] = {}
        several = len({self._kind(matrix) for matrix in self.grids}) > 1
        for matrix in self.grids:
            own = [compressed.EXPERTS] if matrix.fused else self._layers(matrix.name)
            targets.setdefault((self._kind(matrix), several and matrix.fused), []).extend(
                own if several else ["Linear"]
            )
        schemes = [compressed.scheme_of(*kind, list(dict.fromkeys(names))) for (kind, _), names in targets.items()]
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
        return compressed.describe(schemes, list(dict.fromkeys(ignored)))

    def _layers(self, name: str) -> list[str]:
        """Return a layer's name in the model, which transformers goes by, and its stored names, for other engines."""
        return [key.removesuffix(".weight") for key in (name, *self._model.sources.get(name, ()))]


class SinqWriter(Writer):
    """This writes the layout of the `sinq` package, whose layers have the names that transformers gives them."""

    layout = sinq.METHOD

    def __init__(self, model: StreamedModel, folder: Path, scheme: Scheme, grids: Mapping[Matrix, Uniform]) -> None:
        super().__init__(model, folder, scheme, grids)
        self._layers = dict[str, Any]()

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
        """Return the quantization config, without which transformers would give the quantized layers random weights."""
        (self._shards.folder / sinq.SIDECAR).write_text(json.dumps(self._layers))
        scheme, group = self._scheme, next(iter(self.grids.values())).group
        sizes = {"nbits": scheme.bits, "group_size": group, "tiling_mode": scheme.tiling.upper()}
        return {"quant_method": sinq.METHOD, "method": scheme.method, **sizes}
