"""A model's outline and the sizes of its files are worked out before any weights are downloaded."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from quantmill.config import hardware, matrix, type_lists
from quantmill.config.expansion import Variant
from quantmill.config.gguf_types import FLOAT_TYPES, HIGHEST_TYPE, with_recipes
from quantmill.config.models import DEFAULT_TYPES
from quantmill.config.type_lists import TypeRule
from quantmill.errors import QuantmillError, suggestion
from quantmill.fit import anatomy, architectures
from quantmill.jobs.costs import ParameterCounts, parameter_counts
from quantmill.model import experts, folder, widths
from quantmill.model.shapes import ModelShapes, from_count, from_outline
from quantmill.records.lock import ModelPin
from quantmill.records.outline import Outline
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import converter, gguf_files, provision, sparse
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import hub


class Sizer:
    def __init__(self, request: EngineRequest | None = None) -> None:
        """It takes an engine that needs no build, which is the config's wherever that can be."""
        self.engine = Engine(provision.for_sizing(request), min(8, os.cpu_count() or 1)).sizing

    def from_config(self, path: Path) -> Outline:
        config = folder.text_config(folder.read_json(path))
        stated = str(config.get("dtype") or config.get("torch_dtype"))
        kind = {"float16": "F16", "float32": "F32"}.get(stated, "BF16")
        try:
            outline = architectures.outline(config, kind, prediction_layers=converter.keeps_prediction(self.engine))
        except QuantmillError as error:
            raise QuantmillError(f"{path}: {error}") from error
        return outline.model_copy(update={"block_sizes": gguf_files.block_sizes(self.engine)})

    def from_gguf(self, path: Path) -> tuple[Outline, int]:
        """With the bytes that the file has when it is whole."""
        return gguf_files.outline(self.engine, path)

    def stock(self, outline: Outline, kinds: Iterable[str], *, imatrix: bool = True) -> dict[str, anatomy.Sizes]:
        kinds = list(kinds)
        if unusual := [kind for kind in kinds if kind not in with_recipes(matrix.PINNED_TYPES)]:
            offered = with_recipes(self.engine.types())
            if unknown := next((kind for kind in unusual if kind not in offered), None):
                raise QuantmillError(f'"{unknown}" is not a GGUF type; {suggestion(unknown, offered)}')
        found = sparse.recipes(self.engine, outline, kinds, imatrix=imatrix)
        return {kind: anatomy.gguf_sizes(outline, found[kind]) for kind in kinds}

    def listed(self, outline: Outline, kind: str, rules: Sequence[TypeRule]) -> anatomy.Sizes:
        """Return the sizes of a stock file in which these rules come before the recipe."""
        types = sparse.recipes(self.engine, outline, [kind], imatrix=True)[kind]
        columns = {tensor.name: tensor.shape[0] for tensor in outline.tensors if types[tensor.name] not in FLOAT_TYPES}
        for name, listed in type_lists.apply(rules, list(columns)).items():
            if listed in outline.block_sizes and columns[name] % outline.block_sizes[listed][0] == 0:
                types[name] = listed
        return anatomy.gguf_sizes(outline, types)


class SizedModel:
    """This estimates the sizes of a model's files. Without a sizer, a type has the bits that its name says."""

    def __init__(
        self,
        pin: ModelPin,
        variants: Sequence[Variant],
        sizer: Sizer | None,
        downloads: Mapping[str, ModelPin],
        devices: Sequence[hardware.Device],
        stand_in: str | None = None,
    ) -> None:
        self._pin, self.downloads, self.devices = pin, downloads, devices
        self.variants = {variant.name: variant for variant in variants}
        self._sizer, self._listed = sizer, dict[str, int]()
        self.stock: dict[str, anatomy.Sizes] = {}
        self.outline: Outline | None = None
        self.problem: str | None = None
        self._pruned: dict[int, SizedModel] = {}
        try:
            outline = _outline(pin, sizer)
            if outline.guessed:
                raise QuantmillError("quantmill cannot vouch for its architecture")
            if sizer:
                named = filter(None, [*(variant.recipe for variant in variants), stand_in])
                self.stock = sizer.stock(outline, [*DEFAULT_TYPES, HIGHEST_TYPE, *named])
            self.outline = outline
        except QuantmillError as error:
            self.problem = str(error)

    def pruned(self, kept: int) -> "SizedModel":
        """Return this model with fewer experts. If its shape is not known, its sizes stay as they are."""
        if self.outline and kept not in self._pruned:
            self._pruned[kept] = smaller = copy.copy(self)
            for name in ("parameters", "counts", "shapes", "reference_bytes"):
                vars(smaller).pop(name, None)
            smaller.outline, smaller._listed = experts.pruned_outline(self.outline, kept), {}
            smaller.stock = self._sizer.stock(smaller.outline, self.stock) if self._sizer else {}
        return self._pruned.get(kept, self)

    def padded(self, wider: Mapping[int, int]) -> "SizedModel":
        """Return this model with wider layers. Targets go by its parameters and stock files, which stay as they are."""
        if not (wider and self.outline):
            return self
        padded = copy.copy(self)
        for name in ("counts", "shapes", "reference_bytes"):
            vars(padded).pop(name, None)
        padded.outline, padded.parameters = widths.padded_outline(self.outline, wider), self.parameters
        return padded

    @cached_property
    def parameters(self) -> int:
        return self.outline.parameters if self.outline else self.reference_bytes // 2

    @cached_property
    def counts(self) -> ParameterCounts:
        return parameter_counts(self.outline, self.parameters, self.shapes)

    @cached_property
    def shapes(self) -> ModelShapes:
        return from_outline(self.outline) if self.outline else from_count(self.parameters)

    @cached_property
    def reference_bytes(self) -> int:
        if self.outline and self.stock:
            return anatomy.gguf_sizes(self.outline).file_bytes
        widened = self.outline and self._pin.shape.quantization != "mxfp4" and not self._pin.is_gguf
        return max(self._pin.weight_bytes, 2 * self.parameters if widened else 0)

    @property
    def header_bytes(self) -> int:
        return self.outline.header_bytes if self.outline else 0

    def recipe_bytes(self, kind: str, rules: Sequence[TypeRule] = ()) -> int:
        if rules and self.outline and self._sizer:
            if (key := kind + type_lists.text_of(rules)) not in self._listed:
                self._listed[key] = self._sizer.listed(self.outline, kind, rules).file_bytes
            return self._listed[key]
        if kind in self.stock:
            return self.stock[kind].file_bytes
        return int(self.parameters * (int(next(iter(re.findall(r"\d+", kind)), 8)) + 0.5) / 8)


def _outline(pin: ModelPin, sizer: Sizer | None) -> Outline:
    if pin.is_gguf:
        if not sizer or (pin.commit and hub.absent(pin, pin.weight_files)):
            raise QuantmillError("its GGUF is not fetched yet")
        return sizer.from_gguf(folder.gguf_of(pin))[0]
    path = folder.locate(pin, ["config.json"]) / "config.json"
    return sizer.from_config(path) if sizer else architectures.outline(folder.text_config(folder.read_json(path)))
