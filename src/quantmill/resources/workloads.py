"""How much each job of a plan has to do: the size of its model, of its file, and of its text."""

import math
import re
from collections.abc import Sequence
from functools import cached_property

from quantmill.config import hardware
from quantmill.config.expansion import Scheme, Variant
from quantmill.config.gguf_types import HIGHEST_TYPE
from quantmill.config.variants import SINQ_METHODS
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, architectures, memory
from quantmill.fit.setup import Setup
from quantmill.jobs.costs import ParameterCounts, Workload, bulk
from quantmill.model import folder
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.records.lock import ModelPin
from quantmill.records.outline import Outline
from quantmill.resources.sizing import Sizer
from quantmill.system import hub

_USUAL_TASK_ITEMS, _USUAL_ITEM_TOKENS, _CHAT_TOKENS = 2000, 120, 400


class Workloads:
    def __init__(self, manifest: Manifest, sizer: Sizer | None = None) -> None:
        self._manifest, self._sizer, self._table = manifest, sizer, hardware.table(manifest.devices)
        self._specs = {spec.link.fingerprint: spec for spec in manifest.jobs}
        self._variants = {row.file.fingerprint: row.variant for row in manifest.rows}
        engine = manifest.engine.config
        self._native = bool(engine.git or engine.source or engine.path)
        self.models: dict[str, SizedModel] = {}

    def model(self, name: str) -> "SizedModel":
        if name not in self.models:
            variants = [row.variant for row in self._manifest.rows if row.variant and row.model == name]
            self.models[name] = SizedModel(self._manifest.pins[name], variants, self._sizer)
        return self.models[name]

    def file_bytes(self, file: Link) -> int:
        if file.step == "existing":
            return _weight_bytes(_pin(self._specs[self._specs[file.fingerprint].parents["download"].fingerprint]))
        return self.model(file.key["model"]).file_bytes(self._variants.get(file.fingerprint), self._table)

    def of(self, spec: Spec, cores: int, *, gpu: bool) -> Workload:
        work = Workload(cores=cores, gpu=gpu, native=self._native)
        if spec.step in ("weights", "download"):
            pin = self._manifest.pins[spec.key["model"]] if spec.step == "weights" else _pin(spec)
            absent = hub.absent(pin, pin.weight_files) if pin.commit else pin.weight_files * pin.provisional
            work.file_bytes = sum(pin.files[name].bytes for name in absent)
        elif "model" in spec.key:
            file = spec.parents.get("file", spec.link)
            work.bulk, work.file_bytes = self.model(spec.key["model"]).bulk, self.file_bytes(file)
            work.in_transformers = spec.step == "timing" or (file.step == "checkpoint" and file != spec.link)
            corpus = self._specs[spec.parents["corpus"].fingerprint] if "corpus" in spec.parents else spec
            work.tokens = _tokens(spec, corpus)
        return work


def _pin(download: Spec) -> ModelPin:
    return ModelPin.model_validate(download.settings)


def _weight_bytes(pin: ModelPin) -> int:
    return sum(pin.files[name].bytes for name in pin.weight_files)


class SizedModel:
    """Without a sizer, or for a model that it cannot size, a type has the bits that its name says."""

    def __init__(self, pin: ModelPin, variants: Sequence[Variant], sizer: Sizer | None) -> None:
        self._pin, self._stock, self.problem = pin, {}, None
        self.outline: Outline | None = None
        try:
            outline = _outline(pin, sizer)
            if outline.guessed:
                raise QuantmillError("quantmill cannot vouch for its architecture")
            if sizer:
                self._stock = sizer.stock(
                    outline, [HIGHEST_TYPE, *filter(None, (variant.recipe for variant in variants))]
                )
            self.outline = outline
        except QuantmillError as error:
            self.problem = str(error)

    @cached_property
    def parameters(self) -> int:
        return self.outline.parameters if self.outline else self.reference_bytes // 2

    @cached_property
    def bulk(self) -> ParameterCounts:
        return bulk(self.outline, self.parameters)

    @cached_property
    def reference_bytes(self) -> int:
        if self.outline and self._stock:
            return anatomy.gguf_sizes(self.outline).file_bytes
        widened = self.outline and self._pin.shape.quantization != "mxfp4" and not self._pin.is_gguf
        return max(_weight_bytes(self._pin), 2 * self.parameters if widened else 0)

    def file_bytes(self, variant: Variant | None, table: Sequence[hardware.Device]) -> int:
        if variant is None:
            return self.reference_bytes
        if scheme := variant.scheme:
            asked = scheme.size_bytes or int((scheme.bpw or 0) * self.parameters / 8)
            bits = _scheme_bits(scheme)
            if self.outline and self._stock:
                return asked or anatomy.checkpoint_sizes(self.outline, bits).file_bytes
            return asked or int(self.parameters * (bits + 1) / 8)
        if variant.recipe or variant.target is None:
            return self._recipe_bytes(str(variant.recipe))
        target = variant.target
        wanted = target.size_bytes or int((target.bpw or 32) * self.parameters / 8) + self.header_bytes
        if target.fit and self.outline and (largest := self._stock.get(HIGHEST_TYPE)):
            setup = Setup.of(target.fit, hardware.resolve(target.fit.gpu, table))
            room_bytes = memory.room_for_weights(anatomy.anatomy(self.outline), setup, largest)
            elsewhere_bytes = (largest.lookup_bytes - largest.shared_bytes) * (not setup.devices[0].unified)
            wanted = room_bytes + elsewhere_bytes + self.header_bytes if room_bytes > 0 else 0
        return min(wanted, self._recipe_bytes(HIGHEST_TYPE))

    @property
    def header_bytes(self) -> int:
        return self.outline.header_bytes if self.outline else 0

    def _recipe_bytes(self, kind: str) -> int:
        if kind in self._stock:
            return self._stock[kind].file_bytes
        return int(self.parameters * (int(next(iter(re.findall(r"\d+", kind)), 8)) + 0.5) / 8)


def _outline(pin: ModelPin, sizer: Sizer | None) -> Outline:
    if pin.is_gguf:
        if not sizer or (pin.commit and hub.absent(pin, pin.weight_files)):
            raise QuantmillError("its GGUF is not fetched yet")
        return sizer.from_gguf(folder.gguf_of(pin))[0]
    path = folder.locate(pin, ["config.json"]) / "config.json"
    return sizer.from_config(path) if sizer else architectures.outline(folder.text_config(folder.read_json(path)))


def _scheme_bits(scheme: Scheme) -> float:
    """Of a quantized weight, with its share of the scales. A KLD budget is taken to leave most layers at 8 bits."""
    if scheme.method in SINQ_METHODS:
        stored = {3: 3.2, 5: 32 / 6, 6: 6.4}.get(scheme.bits, scheme.bits)
        return stored + 16 * (1 + (scheme.tiling == "2d")) / (scheme.group_size or 64)
    scales = (16 + scheme.bits * (not scheme.symmetric)) / (scheme.group_size or 128)
    return (8 if scheme.kld else scheme.bits) + scales * (scheme.granularity == "group")


def _tokens(spec: Spec, corpus: Spec) -> int:
    """That the job runs the model on. A generated token counts as the several that could be read in its time."""
    settings = corpus.settings
    if spec.step in ("speed", "timing"):
        combinations = math.prod(
            len(values) for key, values in settings.items() if isinstance(values, list) and key != "depths"
        )
        each = settings["repetitions"] * (settings["prompt"] + 6 * settings["generate"])
        return int(combinations * sum(each + 2 * depth for depth in settings["depths"]))
    if spec.step in ("task", "solve"):  # a task's size is known only once it is fetched
        task = settings["task"]
        written = 2 * task.get("max_tokens", 256) * settings["generates"]
        return int(task.get("limit", _USUAL_TASK_ITEMS) * (_USUAL_ITEM_TOKENS + written))
    if "corpus" not in settings:
        return _CHAT_TOKENS * (spec.step == "chat")
    tokens, sources = settings["corpus"].get("samples", 128) * settings["length"], settings["corpus"]["sources"]
    if "carried" in spec.settings:
        return 0
    if spec.step == "corpus":
        weights = [(source.get("weight", 1), source.get("builtin") == "generated") for source in sources]
        tokens *= 2 * sum(weight for weight, generated in weights if generated) / sum(weight for weight, _ in weights)
    return int(tokens)
