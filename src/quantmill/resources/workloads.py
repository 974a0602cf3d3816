"""Workloads say how much each job of a plan has to do, from the sizes of its model, its file and its text."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from quantmill import files, paths
from quantmill.config import hardware
from quantmill.config.corpora import Corpus
from quantmill.config.methods import GGUF
from quantmill.config.sizes import parse_bytes
from quantmill.errors import QuantmillError
from quantmill.jobs import timings
from quantmill.jobs.costs import Cost, Workload, as_limit, parameter_counts
from quantmill.jobs.method import method_of
from quantmill.jobs.sizes import SizedModel, Sizer
from quantmill.model.shapes import from_count
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.records.lock import ModelPin
from quantmill.release.jobs import RELEASE
from quantmill.system import devices, hub
from quantmill.system.machine import Machine, this_machine

_NO_MODEL = from_count(0)
_FLOPS_SHARE, _BANDWIDTH_SHARE = 0.15, 0.6  # A job is assumed to reach these shares of a GPU's data sheet.
_TRUSTED_SECONDS = 60  # An estimate counts as this long a run that kept to it, so short jobs correct little.


def with_rates(machine: Machine, gpus: Sequence[hardware.Device]) -> Machine:
    """Give a machine the rates of the weakest of these GPUs, because any job may get any of them."""
    if not gpus:
        return machine
    return machine._replace(
        gpu_flops=_FLOPS_SHARE * 1e12 * min(gpu.tflops for gpu in gpus),
        gpu_bytes_per_second=_BANDWIDTH_SHARE * 1e9 * min(gpu.bandwidth_gbs for gpu in gpus),
    )


def _bytes_to_fetch(pin: ModelPin) -> int:
    """Return the size of the weights that are not here yet. A model planned from its config alone has none here."""
    if not (pin.commit or pin.provisional):
        return 0
    absent = hub.absent(pin, pin.weight_files) if pin.commit else pin.weight_files
    return sum(pin.files[name].bytes for name in absent)


def stand_ins(manifest: Manifest) -> dict[str, str]:
    """Return the type of each model's stand-in, if it has one."""
    models = zip(manifest.pins, manifest.config.get("models", ()), strict=False)
    return {name: model["stand_in"] for name, model in models if model.get("stand_in")}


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
        self._native = not manifest.engine.config.is_packaged
        self.stand_ins = stand_ins(manifest)
        self.models: dict[str, SizedModel] = {}

    @cached_property
    def machine(self) -> Machine:
        """Return this machine, with the rates of its GPUs if the table of devices knows them."""
        found = this_machine()
        with suppress(QuantmillError):
            known = hardware.table(self._manifest.devices)
            return with_rates(found, [hardware.find(name, known) for name in devices.visible_gpus()])
        return found

    @cached_property
    def _paces(self) -> dict[tuple[str, bool], float]:
        """Return how many times its estimate each step has taken in this project, with and without a GPU."""
        taken, estimated = defaultdict[tuple[str, bool], float](float), defaultdict[tuple[str, bool], float](float)
        for spec in self._manifest.jobs:
            if not (spec.kind.downloads or spec.kind.installs) and (timing := timings.load(spec.link)):
                taken[spec.step, timing.gpu] += timing.seconds
                estimated[spec.step, timing.gpu] += spec.kind.cost(
                    self.of(spec, timing.threads, gpu=timing.gpu)
                ).seconds
        return {key: (taken[key] + _TRUSTED_SECONDS) / (estimated[key] + _TRUSTED_SECONDS) for key in taken}

    def paced_cost(self, spec: Spec, cores: int, *, gpu: bool) -> Cost:
        """Return a job's cost here, with its time corrected by the jobs of its step that have run."""
        cost: Cost = spec.kind.cost(self.of(spec, cores, gpu=gpu))
        return cost._replace(seconds=cost.seconds * self._paces.get((spec.step, gpu), 1))

    def on(self, machine: Machine) -> "Workloads":
        """Return the same workloads for another machine."""
        moved = copy.copy(self)
        moved.machine = machine
        return moved

    def model(self, name: str) -> SizedModel:
        if name not in self.models:
            variants = [row.variant for row in self._manifest.rows if row.variant and row.model == name]
            downloads = {
                spec.key["variant"]: ModelPin.model_validate(spec.settings)
                for spec in self._manifest.jobs
                if spec.kind.downloads and spec.key["model"] == name and "variant" in spec.key
            }
            known = hardware.table(self._manifest.devices)
            pin, stand_in = self._manifest.pins[name], self.stand_ins.get(name)
            self.models[name] = SizedModel(pin, variants, self._sizer, downloads, known, stand_in)
        return self.models[name]

    def model_of(self, job: Link) -> SizedModel:
        """Return the model that a job works on, which may be pruned and padded."""
        whole, left = self.model(job.key["model"]), self._manifest.pruned_experts(job)
        return (whole.pruned(left.kept) if left else whole).padded(self._manifest.padded_widths(job))

    def file_bytes(self, file: Link) -> int:
        model, variant = self.model_of(file), self._variants.get(file.fingerprint)
        if file.key.get("variant", "").startswith(paths.STAND_IN_NAME):
            return model.recipe_bytes(self._specs[file.fingerprint].settings["type"])
        return method_of(variant).estimate_bytes(model, variant) if variant else model.reference_bytes

    def _shard_bytes(self, spec: Spec) -> int:
        """Return the disk that a release job takes for the shards of large GGUFs that it has not split yet."""
        publish = self._manifest.publish
        if spec.kind is not RELEASE or not publish or publish.upload:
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
        work.source_bytes = self._manifest.pins[spec.key["model"]].weight_bytes
        if spec.kind.downloads:
            work.file_bytes = _bytes_to_fetch(self.pin_of(spec))
        else:
            whole = self._wholes.get(spec.link.fingerprint, spec.link)
            work.file_bytes = self.file_bytes(spec.parents.get("file", whole))
            source = spec.parents.get("reference")
            if source and source.key.get("variant", "").startswith(paths.STAND_IN_NAME):
                work.file_bytes = self.file_bytes(source)
        sets = [self._specs[link.fingerprint] for role, link in spec.parents.items() if role.startswith("set_")]
        lengths, tokens = zip(*map(self._text_size, sets or [spec]), strict=True)
        work.length, work.tokens = max(lengths), sum(tokens)
        return work

    def _text_size(self, spec: Spec) -> tuple[int, int]:
        """Return the length of the windows and the tokens of the corpus that a job makes or reads, or zeros."""
        while "corpus" in spec.parents:  # A corpus with images has the size of the one that it is made from.
            spec = self._specs[spec.parents["corpus"].fingerprint]
        text = spec.settings
        if "length" not in text:
            return 0, 0
        tokens = Corpus.model_validate(text["corpus"]).expected_tokens(text["length"])
        if text.get("most_tokens") and "samples" not in text["corpus"]:
            tokens = min(tokens, text["most_tokens"])
        return text["length"], tokens

    def check_memory_limits(self) -> None:
        """Refuse a `max_memory` that a job which makes the variant cannot keep, and name the least that all can."""
        for row in self._manifest.rows:
            limit_bytes = row.variant.max_memory_bytes if row.variant else None
            if row.variant and limit_bytes and self.model(row.model).outline:
                specs = [self._specs[link.fingerprint] for link in self._manifest.bounded_jobs(row)]
                works = [replace(self.of(spec, 1, gpu=False), limit_bytes=limit_bytes) for spec in specs]
                least_bytes, step = max((w.spec.kind.cost(w).memory_bytes, w.spec.step) for w in works)
                if least_bytes > limit_bytes:
                    raise QuantmillError(
                        f"{row.variant.key}.max_memory: {row.name} of {row.model} needs at least "
                        f"{as_limit(least_bytes)} in its {step} job; allow that much, or remove the key"
                    )
