"""A forecast estimates the disk, memory and time that a plan's jobs will take, before any of them runs."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from quantmill import files, paths, text
from quantmill.errors import QuantmillError
from quantmill.jobs.costs import Cost
from quantmill.jobs.method import method_of
from quantmill.jobs.sizes import Sizer
from quantmill.records.headers import HeaderResult
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.results import FileResult
from quantmill.records.steps import job_kinds
from quantmill.resources import requests, timeline
from quantmill.resources.budget import Budget, over_old_files
from quantmill.resources.workloads import Workloads, stand_ins
from quantmill.runtimes.llamacpp import provision
from quantmill.system import devices, disks

_ROUGH_MARGIN = 2.0  # Nominal sizes leave out the types that recipes raise, and those that fall back.
_NO_CHECK_VARIABLE = "QUANTMILL_NO_DISK_CHECK"


class File(NamedTuple):
    model: str
    name: str
    size_bytes: int
    bpw: float
    made: bool
    smallest_bytes: int = 0

    @property
    def too_small(self) -> bool:
        return self.size_bytes < self.smallest_bytes


class Disk(NamedTuple):
    place: str
    needed_bytes: int
    free_bytes: int


@dataclass
class Forecast:
    machine: str
    files: list[File] = field(default_factory=list)
    steps: dict[str, list[Cost]] = field(default_factory=dict)
    models: dict[str, list[Cost]] = field(default_factory=dict)
    disks: list[Disk] = field(default_factory=list)
    budget: Budget | None = None
    peak_disk_bytes: int | None = None  # Only a run with a budget has this field and the next.
    over_budget: str | None = None
    warnings: list[str] = field(default_factory=list)
    placed: list[timeline.Placed] = field(default_factory=list)  # Only a plan for a named machine has these two.
    elapsed_seconds: float | None = None


def forecast(
    manifest: Manifest, jobs: Sequence[Spec], cores: int, *, exact: bool = True, named: timeline.Named | None = None
) -> Forecast:
    """Estimate what these jobs take here, or on the `named` machine. Only with `exact` does the engine size files."""
    gpus = devices.visible_gpus()
    parts = [named.describe()] if named else gpus
    found = Forecast(" + ".join([*parts, f"{cores} cores"]))
    try:
        sizer = Sizer(provision.decide_cuda(manifest.engine)) if exact else None
    except disks.CacheError as error:
        sizer = None
        found.warnings.append(f"sizes are rough guesses, as quantmill {error}")
    workloads = Workloads(manifest, sizer)
    if named:
        workloads = workloads.on(named.machine())
    if exact:
        _add_files(found, manifest, jobs, workloads)

    impossible = {(file.model, file.name) for file in found.files if file.too_small}
    possible = [spec for spec in jobs if (spec.key.get("model"), spec.key.get("variant")) not in impossible]
    if named:
        found.placed = [timeline.place(workloads, spec, cores) for spec in possible]
        costs = [placed.cost for placed in found.placed]
    else:
        costs = [_cost_here(workloads, spec, cores, has_gpu=bool(gpus)) for spec in possible]
    _add_costs(found, possible, costs)
    found.warnings += [*_doubts(manifest, workloads), *cautions(manifest, jobs)]
    if manifest.max_disk_bytes and exact:
        _add_budget(found, Budget(manifest, jobs, workloads))

    if named:  # This machine's disk and memory say nothing of that one's.
        found.elapsed_seconds = timeline.elapsed_seconds(manifest, found.placed, workloads.machine, cores)
        found.warnings += timeline.advice(manifest, found.placed, workloads.machine)
        return found
    found.warnings += filter(None, map(_shortage, found.disks))
    ram_bytes = devices.ram_bytes()
    if not gpus and any(cost.memory_bytes > ram_bytes for cost in costs):
        found.warnings.append(
            f"this machine has {text.memory(ram_bytes)} of memory, so some jobs will be very slow or fail"
        )
    return found


def _add_files(found: Forecast, manifest: Manifest, jobs: Sequence[Spec], workloads: Workloads) -> None:
    """List each row's file with its true size if it is made, and otherwise with an estimate."""
    due = {spec.link.fingerprint for spec in jobs}
    for row in manifest.rows:
        made = None if row.file.fingerprint in due else row.file.find(FileResult)
        if made:
            edited = row.header and row.header.find(HeaderResult)
            found.files.append(File(row.model, row.name, (edited or made).bytes, made.bpw, True))
            continue
        own, size_bytes = workloads.model_of(row.file), workloads.file_bytes(row.file)
        bpw = 8 * (size_bytes - own.header_bytes) / own.parameters
        smallest_bytes = method_of(row.variant).smallest_bytes(own, row.variant) if row.variant else 0
        found.files.append(File(row.model, row.name, size_bytes, bpw, False, smallest_bytes))
        if row.variant and found.files[-1].too_small:
            reasons = method_of(row.variant).why_not_smaller(own)
            found.warnings += (f"{row.name} of {row.model} is too small, as {reason}" for reason in reasons)


def _cost_here(workloads: Workloads, spec: Spec, cores: int, *, has_gpu: bool) -> Cost:
    return workloads.paced_cost(spec, requests.useful_cores(spec, cores), gpu=has_gpu and requests.uses_gpu(spec))


def _add_costs(found: Forecast, jobs: Sequence[Spec], costs: Sequence[Cost]) -> None:
    """Group the jobs' costs by step and by model, and add up what they write to each disk."""
    needs, additions = Counter[Path](), []
    for spec, cost in zip(jobs, costs, strict=True):
        found.steps.setdefault(spec.step, []).append(cost)
        if "model" in spec.key:
            found.models.setdefault(spec.key["model"], []).append(cost)
        added = over_old_files(cost, spec.link)
        needs[_written_to(spec)] += added.disk_bytes
        additions.append(added)
    needs[Path(paths.RESULTS)] += _peak_scratch_bytes(jobs, additions)
    found.steps = {step: found.steps[step] for step in job_kinds() if step in found.steps}
    found.disks = _disks(needs)


def _peak_scratch_bytes(jobs: Sequence[Spec], costs: Sequence[Cost]) -> int:
    """Return the most that scratch files add to the final disk. They are gone before a job's children write theirs."""
    later = Counter[str]()
    for spec, cost in zip(jobs, costs, strict=True):
        if _written_to(spec) == Path(paths.RESULTS):
            later.update({parent.fingerprint: max(cost.disk_bytes, 0) for parent in spec.parents.values()})
    pairs = zip(jobs, costs, strict=True)
    return max([0, *(cost.scratch_bytes - later[spec.link.fingerprint] for spec, cost in pairs)])


def _written_to(spec: Spec) -> Path:
    if spec.kind.installs:
        return files.cache_dir()
    return Path(constants.HF_HUB_CACHE if spec.kind.downloads else paths.RESULTS)


def _add_budget(found: Forecast, budget: Budget) -> None:
    found.budget, found.peak_disk_bytes, found.over_budget = budget, budget.peak_bytes(), budget.shortage()
    growth_bytes = max(found.peak_disk_bytes - budget.used_bytes(), 0)
    found.disks = [disk._replace(needed_bytes=min(disk.needed_bytes, growth_bytes)) for disk in found.disks]


def _doubts(manifest: Manifest, workloads: Workloads) -> Iterator[str]:
    """Name the models whose figures rest on less than usual."""
    for name, model in workloads.models.items():
        if model.problem:
            yield f"{name}: sizes are rough guesses, as {model.problem}"
    for name, pin in manifest.pins.items():
        if pin.provisional:
            yield f"{name}: planned from its config.json alone, so its tokenizer and weights are not checked"


def cautions(manifest: Manifest, jobs: Iterable[Spec]) -> list[str]:
    """Return what to know before these jobs run: which models have a stand-in, and what the methods warn of."""
    due = {spec.link.fingerprint for spec in jobs}
    converted = {row.model for row in manifest.rows if not row.variant and row.file.fingerprint in due}
    return [
        f"{name}: its reference is taken to be too large to run, so it is only scored, one block at a time, and a "
        f"{kind} file writes its text; the model's `stand_in` changes that"
        for name, kind in stand_ins(manifest).items()
        if name in converted
    ] + [
        f"{row.variant.key}: {row.name} of {row.model}: {caution}"
        for row in manifest.rows
        if row.variant and row.file.fingerprint in due
        if (caution := method_of(row.variant).caution(row.variant, manifest.pins[row.model]))
    ]


def _disks(needs: dict[Path, int]) -> list[Disk]:
    """Add up the needs of the folders that share a file system."""
    found: dict[int, Disk] = {}
    for place, needed_bytes in needs.items():
        if needed_bytes > 0:
            there = next(path for path in (place.absolute(), *place.absolute().parents) if path.exists())
            device = there.stat().st_dev
            if device in found:
                known = found[device]
                found[device] = Disk(f"{known.place} and {place}", known.needed_bytes + needed_bytes, known.free_bytes)
            else:
                found[device] = Disk(str(place), needed_bytes, shutil.disk_usage(there).free)
    return list(found.values())


def _shortage(disk: Disk) -> str | None:
    if disk.needed_bytes <= disk.free_bytes:
        return None
    return (
        f"this run needs about {text.size(disk.needed_bytes)} in {disk.place}, and only {text.size(disk.free_bytes)} "
        "is free; free some space, use another disk, set `max_disk`, or ask for fewer variants "
        "(`quantmill plan` has their sizes)"
    )


def check_disk(manifest: Manifest, jobs: Sequence[Spec]) -> Budget | None:
    """Refuse a run that cannot fit on the disk, and return its budget if it has one.

    Without a budget, the engine is asked for true sizes only if nominal ones come close.
    """
    is_checked = not os.environ.get(_NO_CHECK_VARIABLE)
    if not manifest.max_disk_bytes:
        rough = forecast(manifest, jobs, 1, exact=False).disks if is_checked else []
        if all(disk.needed_bytes * _ROUGH_MARGIN <= disk.free_bytes for disk in rough):
            return None
    found = forecast(manifest, jobs, 1)
    if found.over_budget:
        raise QuantmillError(found.over_budget)
    for shortage in filter(None, map(_shortage, found.disks if is_checked else ())):
        raise QuantmillError(f"{shortage}; if that is wrong, set {_NO_CHECK_VARIABLE}=1")
    return found.budget
