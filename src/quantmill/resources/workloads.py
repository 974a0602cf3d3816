"""This module works out how much each job of a plan has to do, from the sizes of its model, its file and its text."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from quantmill import files, paths
from quantmill.config import hardware, type_lists
from quantmill.config.expansion import Variant
from quantmill.config.gguf_types import HIGHEST_TYPE
from quantmill.config.models import DEFAULT_TYPES, Corpus
from quantmill.config.sizes import parse_bytes
from quantmill.config.type_lists import TypeRule
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, architectures
from quantmill.jobs.costs import ParameterCounts, Workload, as_limit, parameter_counts
from quantmill.model import experts, folder, widths
from quantmill.model.shapes import ModelShapes, from_count, from_outline
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.records.lock import ModelPin
from quantmill.records.outline import Outline
from quantmill.registry.method import GGUF
from quantmill.resources.sizing import Sizer
from quantmill.steps.outputs import RELEASE
from quantmill.system import hub
from quantmill.system.machine import Machine, this_machine

_NO_MODEL = from_count(0)


class Workloads:
    def __init__(self, manifest: Manifest, sizer: Sizer | None = None) -> None:
        self._manifest, self._sizer = manifest, sizer
        self._specs = {spec.link.fingerprint: spec for spec in manifest.jobs}
        self._variants = {row.file.fingerprint: row.variant for row in manifest.rows}
        self._variants |= {
            spec.link.fingerprint: row.variant for row in manifest.rows for spec in manifest.candidates(row)
        }
        self._wholes = {  # A share's file is sized by that of the job which gathers it.
            parent.fingerprint: spec.link
            for spec in manifest.jobs
            for parent in spec.parents.values()
            if parent.kind.share
        }
        engine = manifest.engine.config
        self._native = bool(engine.git or engine.source or engine.path)
        self.models: dict[str, SizedModel] = {}

    @cached_property
    def machine(self) -> Machine:
        return this_machine()

    def on(self, machine: Machine) -> "Workloads":
        """Return the same workloads for another machine."""
        moved = copy.copy(self)
        moved.machine = machine
        return moved

    def model(self, name: str) -> "SizedModel":
        if name not in self.models:
            variants = [row.variant for row in self._manifest.rows if row.variant and row.model == name]
            downloads = {
                spec.key["variant"]: ModelPin.model_validate(spec.settings)
                for spec in self._manifest.jobs
                if spec.kind.downloads and spec.key["model"] == name and "variant" in spec.key
            }
            devices = hardware.table(self._manifest.devices)
            self.models[name] = SizedModel(self._manifest.pins[name], variants, self._sizer, downloads, devices)
        return self.models[name]

    def model_of(self, job: Link) -> "SizedModel":
        """Return the model that a job works on, which may be pruned and padded."""
        whole, left = self.model(job.key["model"]), self._manifest.pruned_experts(job)
        return (whole.pruned(left.kept) if left else whole).padded(self._manifest.padded_widths(job))

    def file_bytes(self, file: Link) -> int:
        model, variant = self.model_of(file), self._variants.get(file.fingerprint)
        if file.key.get("variant", "").startswith(paths.STAND_IN_NAME):
            return model.recipe_bytes(self._specs[file.fingerprint].settings["type"])
        return variant.maker.estimate_bytes(model, variant) if variant else model.reference_bytes

    def _shard_bytes(self, spec: Spec) -> int:
        """Return the disk that a release job takes for the shards of large GGUFs that it has not split yet."""
        if not (spec.kind is RELEASE and (publish := self._manifest.publish)) or publish.upload:
            return 0
        own = (row.file for row in self._manifest.rows if row.variant and not row.variant.source)
        sizes = [self.file_bytes(file) for file in own if file.kind.format == GGUF]
        split_bytes = sum(size for size in sizes if size > parse_bytes(publish.shard_size))
        return max(0, split_bytes - files.size_bytes(Path(paths.SHARDS)))

    def pin_of(self, spec: Spec) -> ModelPin:
        """Return what a job downloads."""
        name = spec.key["model"]
        return self.model(name).downloads[spec.key["variant"]] if "variant" in spec.key else self._manifest.pins[name]

    def of(self, spec: Spec, cores: int, *, gpu: bool) -> Workload:
        machine = self.machine if gpu else self.machine._replace(gpu_bytes=())
        if "model" not in spec.key:
            counts = parameter_counts(None, 0, _NO_MODEL)
            return Workload(spec, cores, machine, self._native, counts, _NO_MODEL, file_bytes=self._shard_bytes(spec))
        model = self.model_of(spec.link)
        work = Workload(
            spec, cores, machine, self._native, model.counts, model.shapes, self._manifest.max_memory_bytes(spec.link)
        )
        if spec.kind.downloads:
            pin = self.pin_of(spec)
            absent = hub.absent(pin, pin.weight_files) if pin.commit else pin.weight_files * pin.provisional
            work.file_bytes = sum(pin.files[name].bytes for name in absent)
        else:
            whole = self._wholes.get(spec.link.fingerprint, spec.link)
            work.file_bytes = self.file_bytes(spec.parents.get("file", whole))
            source = spec.parents.get("reference")
            if source and source.key.get("variant", "").startswith(paths.STAND_IN_NAME):
                work.file_bytes = self.file_bytes(source)
        origin = spec
        while "corpus" in origin.parents:  # A corpus with images has the size of the one that it is made from.
            origin = self._specs[origin.parents["corpus"].fingerprint]
        text = origin.settings
        if "length" in text:
            work.length = text["length"]
            work.tokens = text["corpus"].get("samples", Corpus.model_fields["samples"].default) * work.length
        return work

    def check_memory_limits(self) -> None:
        """Refuse a `max_memory` that a job which makes the variant cannot keep, and name the least that all can."""
        for row in self._manifest.rows:
            if row.variant and (limit_bytes := row.variant.max_memory_bytes) and self.model(row.model).outline:
                specs = [self._specs[link.fingerprint] for link in self._manifest.bounded_jobs(row)]
                works = [replace(self.of(spec, 1, gpu=False), limit_bytes=limit_bytes) for spec in specs]
                least_bytes, step = max((w.spec.kind.cost(w).memory_bytes, w.spec.step) for w in works)
                if least_bytes > limit_bytes:
                    raise QuantmillError(
                        f"{row.variant.key}.max_memory: {row.name} of {row.model} needs at least "
                        f"{as_limit(least_bytes)} in its {step} job; allow that much, or remove the key"
                    )


class SizedModel:
    """This estimates the sizes of a model's files. Without a sizer, a type has the bits that its name says."""

    def __init__(
        self,
        pin: ModelPin,
        variants: Sequence[Variant],
        sizer: Sizer | None,
        downloads: Mapping[str, ModelPin],
        devices: Sequence[hardware.Device],
    ) -> None:
        self._pin, self.downloads, self.devices = pin, downloads, devices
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
                self.stock = sizer.stock(
                    outline, [*DEFAULT_TYPES, HIGHEST_TYPE, *filter(None, (variant.recipe for variant in variants))]
                )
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
