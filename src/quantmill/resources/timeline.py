"""A timeline places a plan's jobs on a machine that the user describes: what each holds where, and when all end."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from quantmill import text
from quantmill.config import hardware
from quantmill.errors import QuantmillError
from quantmill.fit import host
from quantmill.jobs.costs import Cost
from quantmill.jobs.job_kind import GpuUse
from quantmill.model import walkable
from quantmill.records.jobs import Manifest, Spec
from quantmill.resources.requests import CUDA_BYTES, Workstation
from quantmill.resources.workloads import Workloads, with_rates
from quantmill.system.machine import GPU_BUFFER_BYTES, Machine


class Outcome(IntEnum):
    """This says how a job runs, from the best to the worst."""

    FITS, SPILLS, ON_CPU, PAGES, TOO_LARGE = range(5)

    @property
    def words(self) -> str:
        return ("fits", "partly in RAM", "on the CPU, as a block is too large", "paged from disk", "too large")[self]


class Named(NamedTuple):
    """This is a machine that need not be the one at hand."""

    gpus: Sequence[hardware.Device]
    ram_gib: float

    def describe(self) -> str:
        return (f"{hardware.describe(self.gpus)} + " if self.gpus else "") + f"{self.ram_gib:g} GB of RAM"

    def machine(self) -> Machine:
        """Return the machine with each GPU taken for the weakest, because any job may get any of them."""
        ram_bytes, gpus = host.capacity_bytes(self.ram_gib), self.gpus
        other = next((gpu for gpu in gpus if gpu.backend != "CUDA"), None)
        if other:
            raise QuantmillError(
                f"--gpu: quantmill makes files on NVIDIA GPUs only, and {other.name} is none; give --ram alone"
            )
        least_bytes = min((gpu.capacity_bytes for gpu in gpus), default=0)
        return with_rates(Machine(ram_bytes, (least_bytes,) * len(gpus)), gpus)


class Placed(NamedTuple):
    spec: Spec
    cost: Cost  # Its memory is what the job cannot do without on the host.
    cores: int
    gpus: int
    gpu_bytes: int  # This is the sum over its GPUs.
    outcome: Outcome


def place(workloads: Workloads, spec: Spec, cores: int) -> Placed:
    """Give a job what a run on the workloads' machine would give it, and estimate it with that."""
    machine = workloads.machine
    request = Workstation(workloads, cores, len(machine.gpu_bytes), min(machine.gpu_bytes, default=0)).request(spec)
    gpus, outcome, gpu_bytes, mapped_bytes = int(request.resources["gpu"] or 0), Outcome.FITS, 0, 0
    work = workloads.on(machine._replace(gpu_bytes=machine.gpu_bytes[:gpus])).of(spec, request.threads, gpu=True)
    if spec.kind.gpu_use(spec) is GpuUse.WHOLE_MODEL:
        cost, wanted_bytes = spec.kind.cost(work), work.backend.gpu_bytes(work)
        held_bytes, mapped_bytes = int(min(wanted_bytes, work.machine.gpu_room_bytes)), work.backend.mapped_bytes(work)
        cost = cost._replace(memory_bytes=max(cost.memory_bytes - min(held_bytes, mapped_bytes), 0))
        gpu_bytes, mapped_bytes = held_bytes + gpus * GPU_BUFFER_BYTES, max(mapped_bytes - held_bytes, 0)
        if gpus and held_bytes < wanted_bytes:
            outcome = Outcome.SPILLS
    elif gpus:  # The job makes its batches fit the GPU. It is taken to need as much again on the host.
        cost = spec.kind.cost(work)
        gpu_bytes = cost.memory_bytes - cost.paged_bytes
        if gpu_bytes > work.room_bytes:
            cost, gpu_bytes, outcome = spec.kind.cost(workloads.of(spec, request.threads, gpu=False)), 0, Outcome.ON_CPU
    else:
        cost = spec.kind.cost(work)
    if gpus:
        cost = cost._replace(memory_bytes=cost.memory_bytes + CUDA_BYTES)
    if cost.memory_bytes > machine.ram_bytes:
        outcome = Outcome.PAGES if cost.memory_bytes - mapped_bytes <= machine.ram_bytes else Outcome.TOO_LARGE
    return Placed(spec, cost, request.threads, gpus, gpu_bytes, outcome)


def elapsed_seconds(manifest: Manifest, jobs: Sequence[Placed], machine: Machine, cores: int) -> float:
    """Estimate the time of the whole run. Jobs start in the plan's order, as soon as their parents and room allow."""
    shares = 64  # The host's memory is handed out in this many parts.
    free = [[0.0] * cores, [0.0] * len(machine.gpu_bytes), [0.0] * shares]  # Each unit is free from this time on.
    ends: dict[str, float] = {}
    for job in jobs:
        memory_shares = min(shares, math.ceil(shares * job.cost.memory_bytes / machine.ram_bytes))
        wanted = [cores if job.spec.kind.exclusive else job.cores, job.gpus, memory_shares]
        ready = [ends.get(parent.fingerprint, 0) for parent in manifest.parents_of(job.spec)]
        start = max([0, *ready, *(times[count - 1] for times, count in zip(free, wanted, strict=True) if count)])
        ends[job.spec.link.fingerprint] = end = start + job.cost.seconds
        for times, count in zip(free, wanted, strict=True):  # It takes the units that were freed last before its start.
            last = sum(time <= start for time in times)
            times[last - count : last] = [end] * count
            times.sort()
    return max(ends.values(), default=0)


def advice(manifest: Manifest, jobs: Sequence[Placed], machine: Machine) -> list[str]:
    """Say what to change for each model that has jobs which would crawl or fail."""
    fixes = {
        Outcome.ON_CPU: "a GPU with more memory would take them",
        Outcome.PAGES: "a machine with more memory would hold their files",
        Outcome.TOO_LARGE: "they need a machine with more RAM",
    }
    grouped: dict[tuple[str, Outcome], list[Placed]] = {}
    for job in (job for job in jobs if job.outcome in fixes):
        grouped.setdefault((job.spec.key.get("model", "the run"), job.outcome), []).append(job)
    lines = []
    for (model, outcome), own in grouped.items():
        steps = ", ".join(dict.fromkeys(job.spec.step for job in own))
        most = text.memory(max(job.cost.memory_bytes for job in own))
        others = _smaller_files(manifest, model) if outcome is Outcome.PAGES else ""
        lines.append(
            f"{model}: jobs of {steps} are {outcome.words}, with up to {most} of the usable "
            f"{text.memory(machine.ram_bytes)} of RAM; {fixes[outcome]}{others}"
        )
    return lines


def _smaller_files(manifest: Manifest, model: str) -> str:
    """Return the end of the advice for jobs that page. It names a `stand_in` only to a model that may have one."""
    pin, variants = manifest.pins[model], ". For those that read a variant, you can also choose a smaller one"
    try:
        walkable.check(pin, "so nothing smaller can take the place of its reference")
    except QuantmillError as refusal:
        return f"{variants}. The others have no such cure: {refusal}"
    if pin.is_gguf:
        return variants
    return f"{variants}, and for the others give the model a `stand_in` of a type that fits"
