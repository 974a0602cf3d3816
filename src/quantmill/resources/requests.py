"""A request gives the cores, memory, time and GPUs that a job asks for, on a workstation or on a cluster."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.jobs.job_kind import GpuUse
from quantmill.records.jobs import Spec
from quantmill.resources.workloads import Workloads
from quantmill.system import devices, slurm
from quantmill.system.machine import USUAL_GPU_BYTES, Machine

_MEMORY_MARGIN = 1.3
_SNAKEMAKE_BYTES = 300_000_000  # The two processes that start a job on a node take this much.
CUDA_BYTES = 2 * 10**9  # CUDA is assumed to take this much of the host's memory.
_TIME_MARGIN, _SPARE_MINUTES = 3, 10
_USUAL_NODE_GPUS, _USUAL_NODE_MB = 8, 10**6
_MOST_CORES, _CORES_PER_GPU, _PARAMETERS_PER_CORE = 32, 8, 250_000_000
# In a profile, the second key of each pair takes the place of the first for the jobs that go to GPU nodes.
GPU_KEYS = {
    "slurm_partition": "gpu_partition",
    "slurm_account": "gpu_account",
    "qos": "gpu_qos",
    "constraint": "gpu_constraint",
    "max_minutes": "gpu_max_minutes",
}
SBATCH_KEYS = ("slurm_account", "qos", "constraint")


@dataclass(frozen=True)
class Request:
    threads: int
    resources: dict[str, int | str | None]
    most_minutes: int | None = None  # This is the time limit of its partition, or the profile's if that is lower.
    scratch_mb: int = 0  # It may take this much of a node's own disk.


def uses_gpu(spec: Spec) -> bool:
    return spec.kind.gpu_use(spec) is not GpuUse.NONE


def useful_cores(spec: Spec, cores: int) -> int:
    return cores if uses_gpu(spec) else min(cores, spec.kind.most_cores or cores)


def _gpu_count(workloads: Workloads, spec: Spec, growth: int = 1) -> int:
    """Return the number of the machine's GPUs that can hold what the job runs."""
    if spec.kind.gpu_use(spec) is not GpuUse.WHOLE_MODEL:
        return 1
    work = workloads.of(spec, 1, gpu=True)
    return work.backend.gpu_count(work, growth)


def memory_bytes(workloads: Workloads, spec: Spec, cores: int, *, gpu: bool) -> int:
    """Return the memory that a job asks for: its estimate, with a margin that stops at `max_memory`."""
    work = workloads.of(spec, cores, gpu=gpu)
    estimate = spec.kind.cost(work).memory_bytes
    with_margin = max(estimate, int(min(_MEMORY_MARGIN * estimate, work.limit_bytes or math.inf)))
    return with_margin + CUDA_BYTES if gpu else with_margin


@dataclass
class Workstation:
    """With several GPUs, a job takes those that it needs and their share of the cores. Otherwise it runs alone."""

    workloads: Workloads
    cores: int
    gpus: int
    gpu_bytes: int = field(default_factory=lambda: devices.gpu_bytes() or USUAL_GPU_BYTES)

    def __post_init__(self) -> None:
        self.workloads = self.workloads.on(self.workloads.machine._replace(gpu_bytes=(self.gpu_bytes,) * self.gpus))

    def request(self, spec: Spec, _attempt: int = 1) -> Request:
        threads, gpus = useful_cores(spec, self.cores), 0
        if self.gpus and uses_gpu(spec):
            gpus = self.gpus if spec.kind.exclusive else _gpu_count(self.workloads, spec)
            threads = max(self.cores * gpus // self.gpus, 1)
        needed_bytes = memory_bytes(self.workloads, spec, threads, gpu=bool(gpus))
        return Request(threads, {"mem_mb": math.ceil(needed_bytes / 1e6), "gpu": gpus})


@dataclass
class Cluster:
    workloads: Workloads
    profile: Mapping[str, Any]  # These are the profile's default resources.
    nodes: list[slurm.Node] | None

    def __post_init__(self) -> None:
        for key in ("max_minutes", "gpu_max_minutes", "gpu_memory_mb"):
            if not str(self.profile.get(key, 0)).isdecimal():
                raise QuantmillError(f'the profile has "{self.profile[key]}" for {key}; write a number without a unit')

    def place(self, spec: Spec) -> tuple[bool, str | None]:
        """Say whether the job is for a GPU node, and which type of GPU it needs."""
        kind = spec.key["variant"].partition("@")[2] if spec.kind.exclusive else spec.settings.get("gpu_type")
        return (True, kind or self._profile_gpu_type) if uses_gpu(spec) else (False, None)

    @property
    def _gpu_gres(self) -> re.Match[str] | None:
        """Match a profile that asks for GPUs with `gres`, as some clusters demand. The group is their type."""
        return re.fullmatch(r"gpu(?::(?!\d+$)([^:]+))?(?::\d+)?", self.profile.get("gres", ""))

    @property
    def _profile_gpu_type(self) -> str | None:
        return self.profile.get("gpu_model") or (self._gpu_gres and self._gpu_gres[1]) or None

    def _setting(self, key: str, gpu: bool) -> str | None:
        value = (gpu and self.profile.get(GPU_KEYS[key])) or self.profile.get(key)
        return str(value) if value else None

    def partition(self, gpu: bool) -> str | None:
        return self._setting("slurm_partition", gpu)

    def _most_minutes(self, gpu: bool, node: slurm.Node | None) -> int | None:
        """Return the longest that a job may run. `sinfo` does not show the limit of a QOS, so the profile gives it."""
        limits = [int(self._setting("max_minutes", gpu) or 0), node.minutes if node else None]
        return min(filter(None, limits), default=None)

    def most_gpus(self, kind: str | None = None) -> int:
        if self.nodes is None:
            return _USUAL_NODE_GPUS
        kind = kind or self._profile_gpu_type
        found = slurm.select(self.nodes, self.partition(True), kind)
        return max(node.gpus[kind] if kind else sum(node.gpus.values()) for node in found)

    def _largest_node(self, gpu: bool, kind: str | None) -> Machine:
        found = slurm.select(self.nodes, self.partition(gpu), kind) if self.nodes is not None else []
        memory_mb = max((node.memory_mb for node in found), default=_USUAL_NODE_MB)
        gpu_bytes = int(self.profile.get("gpu_memory_mb", 0)) * 10**6 or USUAL_GPU_BYTES
        return Machine(memory_mb * 2**20, (gpu_bytes,) * (self.most_gpus(kind) if gpu else 0))

    def request(self, spec: Spec, attempt: int = 1) -> Request:
        (wants_gpu, kind), growth = self.place(spec), 2 ** (attempt - 1)
        workloads = self.workloads.on(self._largest_node(wants_gpu, kind))
        gpus = _gpu_count(workloads, spec, growth) if workloads.machine.gpu_bytes else 0
        parameters = workloads.of(spec, 1, gpu=False).counts.parameters if "model" in spec.key else math.inf
        threads = int(min(max(parameters / _PARAMETERS_PER_CORE, 2), _CORES_PER_GPU * gpus or _MOST_CORES))
        threads = useful_cores(spec, threads)

        node = None
        if self.nodes is not None:
            found = slurm.select(self.nodes, self.partition(wants_gpu), kind)
            node = max((node for node in found if sum(node.gpus.values()) >= gpus), key=lambda node: node.memory_mb)
            threads = min(threads, _fair_cores(node, gpus))
        needed_bytes = memory_bytes(workloads, spec, threads, gpu=bool(gpus)) + _SNAKEMAKE_BYTES
        work = workloads.of(spec, threads, gpu=bool(gpus))
        cost = spec.kind.cost(work)
        scratch_bytes = cost.scratch_bytes + cost.disk_bytes
        if "model" in spec.key:  # Costs leave out the unpacked copy of a model that some jobs make.
            scratch_bytes = max(scratch_bytes, 2 * work.counts.parameters)
        memory_mb = growth * math.ceil(needed_bytes / 2**20)  # SLURM's megabytes
        minutes = growth * math.ceil(_SPARE_MINUTES + _TIME_MARGIN * cost.seconds / 60)
        is_alone = spec.kind.exclusive and str(self.profile.get("exclusive_timing")).lower() in ("true", "1")
        extra = ["--exclusive" if is_alone else None, self.profile.get("slurm_extra")]
        gres = None if self._gpu_gres else self.profile.get("gres")
        asked: dict[str, int | str | None] = {"gpu": gpus, "gpu_model": kind, "gres": gres}
        if gpus and kind and "-" in kind:  # The plugin refuses a hyphen in a type, so SLURM is asked directly.
            extra.append(f"--gres=gpu:{kind}:{gpus}" if self._gpu_gres else f"--gpus-per-node={kind}:{gpus}")
            asked, gpus = {"gpu": 0, "gres": gres}, 0
        elif gpus and self._gpu_gres:
            asked = {"gpu": 0, "gres": f"gpu:{kind}:{gpus}" if kind else f"gpu:{gpus}"}
        most_minutes = self._most_minutes(wants_gpu, node)
        return Request(
            threads,
            {
                "mem_mb": min(memory_mb, node.memory_mb) if node else memory_mb,
                "runtime": min(minutes, most_minutes or minutes),
                **asked,
                "slurm_partition": self.partition(wants_gpu),
                **{key: self._setting(key, wants_gpu) for key in SBATCH_KEYS},
                "slurm_extra": " ".join(filter(None, extra)) or None,
                "nodes": 1,
                "tasks": 0 if gpus else 1,  # the plugin would otherwise start the job once for each GPU
                "turn": 1,  # of which a node has one, so the jobs of a group run one after another
            },
            most_minutes,
            math.ceil(scratch_bytes / 2**20),
        )


def _fair_cores(node: slurm.Node, gpus: int) -> int:
    """Return the cores that leave a node of use to others: half at most, and no more than go with the job's GPUs."""
    with_gpus = node.cores * gpus // sum(node.gpus.values()) if gpus else node.cores
    return max(min(node.cores // 2, with_gpus), 1)


def total_minutes(group: Sequence[Request]) -> int:
    """Return the time that SLURM is asked for when these jobs are submitted as one."""
    return sum(int(request.resources["runtime"] or 0) for request in group)


def within_group(request: Request, group: Sequence[Request]) -> Request:
    """Cut a job's time by the share by which its whole group would pass the partition's limit."""
    if not request.most_minutes or total_minutes(group) <= request.most_minutes:
        return request
    minutes = total_minutes([request]) * request.most_minutes // total_minutes(group)
    return replace(request, resources=request.resources | {"runtime": max(minutes, 1)})
