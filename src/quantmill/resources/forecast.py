"""This module estimates the disk, memory and time that a plan's jobs will take, before any of them runs."""

import os
import shutil
from collections.abc import Iterable, Sequence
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
from quantmill.resources.workloads import Workloads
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
    request, gpus = provision.decide_cuda(manifest.engine), devices.visible_gpus()
    found = Forecast(" + ".join([*([named.describe()] if named else gpus), f"{cores} cores"]))
    try:
        sizer = Sizer(request) if exact else None
    except disks.CacheError as error:
        sizer = None
        found.warnings.append(f"sizes are rough guesses, as quantmill {error}")
    workloads = Workloads(manifest, sizer)
    workloads = workloads.on(named.machine()) if named else workloads
    due = {spec.link.fingerprint for spec in jobs}
    for row in manifest.rows if exact else ():
        if row.file.fingerprint not in due and (made := row.file.find(FileResult)):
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

    impossible = {(file.model, file.name) for file in found.files if file.too_small}
    needs: dict[Path, int] = {}
    scratch_bytes = 0
    for spec in (spec for spec in jobs if (spec.key.get("model"), spec.key.get("variant")) not in impossible):
        place = Path(constants.HF_HUB_CACHE) if spec.kind.downloads else Path(paths.RESULTS)
        place = files.cache_dir() if spec.kind.installs else place
        if named:
            found.placed.append(timeline.place(workloads, spec, cores))
            taken = found.placed[-1].cost
        else:
            on_gpu = bool(gpus) and requests.uses_gpu(spec)
            taken = spec.kind.cost(workloads.of(spec, requests.useful_cores(spec, cores), gpu=on_gpu))
        found.steps.setdefault(spec.step, []).append(taken)
        if "model" in spec.key:
            found.models.setdefault(spec.key["model"], []).append(taken)
        added = over_old_files(taken, spec.link)
        needs[place] = needs.get(place, 0) + added.disk_bytes
        scratch_bytes = max(scratch_bytes, added.scratch_bytes)
    found.warnings += (
        f"{name}: sizes are rough guesses, as {own.problem}" for name, own in workloads.models.items() if own.problem
    )
    found.warnings += (
        f"{name}: planned from its config.json alone, so its tokenizer and weights are not checked"
        for name, pin in manifest.pins.items()
        if pin.provisional
    )
    found.warnings += cautions(manifest, jobs)
    found.steps = {step: found.steps[step] for step in job_kinds() if step in found.steps}
    taken_by_all = [taken for costs in found.steps.values() for taken in costs]
    found.disks = _disks(needs | {Path(paths.RESULTS): needs.get(Path(paths.RESULTS), 0) + scratch_bytes})
    if manifest.max_disk_bytes and exact:
        found.budget = budget = Budget(manifest, jobs, workloads)
        found.peak_disk_bytes, found.over_budget = budget.peak_bytes(), budget.shortage()
        growth_bytes = max(found.peak_disk_bytes - budget.used_bytes(), 0)
        found.disks = [disk._replace(needed_bytes=min(disk.needed_bytes, growth_bytes)) for disk in found.disks]
    if named:  # This machine's disk and memory say nothing of that one's.
        found.elapsed_seconds = timeline.elapsed_seconds(manifest, found.placed, workloads.machine, cores)
        found.warnings += timeline.advice(manifest, found.placed, workloads.machine)
        return found
    found.warnings += filter(None, map(_shortage, found.disks))
    peak_bytes = max((taken.memory_bytes for taken in taken_by_all), default=0)
    if peak_bytes > (ram_bytes := devices.ram_bytes()) and not gpus:
        found.warnings.append(
            f"this machine has {text.memory(ram_bytes)} of memory, so some jobs will be very slow or fail"
        )
    return found


def cautions(manifest: Manifest, jobs: Iterable[Spec]) -> list[str]:
    """Return what the methods warn of, for the variants that these jobs would make."""
    due = {spec.link.fingerprint for spec in jobs}
    return [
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
            known = found.get(number := there.stat().st_dev)
            name = f"{known.place} and {place}" if known else str(place)
            found[number] = Disk(
                name, needed_bytes + (known.needed_bytes if known else 0), shutil.disk_usage(there).free
            )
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
