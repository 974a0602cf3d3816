"""This module writes a checkpoint as its blocks are finished, and copies the source's other tensors unchanged."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from quantmill.config.expansion import Scheme
from quantmill.formats import sinq
from quantmill.methods.calibration.walk import CalibrationWalk
from quantmill.methods.safetensors.rounding import Rounded
from quantmill.model.folder import read_json
from quantmill.model.matrices import Matrix, find
from quantmill.model.shards import Shards
from quantmill.model.streamed import StreamedModel
from quantmill.quant.uniform import Uniform
from quantmill.records.allocation import FOLDED_KEY


class Writer:
    """This writes an unquantized checkpoint. A subclass packs the matrices in `grids` into its own layout."""

    layout = ""

    def __init__(self, model: StreamedModel, folder: Path, scheme: Scheme, grids: Mapping[Matrix, Uniform]) -> None:
        self.folder, self.grids, self._model, self._scheme, self._shards = folder, grids, model, scheme, Shards(folder)
        self._replaced: set[str] = set()

    @classmethod
    def matrices(cls, model: StreamedModel, scheme: Scheme) -> list[Matrix]:
        """Return the matrices to quantize, or raise a QuantmillError if the layout cannot hold the model like that."""
        return find(model, scheme.keep)

    @property
    def is_for_transformers(self) -> bool:
        """Say whether transformers loads the checkpoint without quantmill's loader."""
        return True

    def notes(self) -> list[str]:
        """Say where the layout made the variant differ from its scheme."""
        return []

    def calibrate(self, walk: CalibrationWalk, part: str) -> None:
        """Measure what the layout stores about a part's activations, after any fold and before it is rounded."""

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


class SinqWriter(Writer):
    """This writes the layout of the `sinq` package, whose layers have the names that transformers gives them."""

    layout, is_for_transformers = sinq.METHOD, False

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
