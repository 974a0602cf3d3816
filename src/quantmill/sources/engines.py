"""These jobs install or build llama.cpp, and check a cluster's GPUs."""

import sys

from quantmill.jobs import gpu_check
from quantmill.jobs.costs import Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineInfo, EngineRequest, EngineResult
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.schema import Strict
from quantmill.system import devices

_ENGINE_BYTES = 1_500_000_000
_BUILD_CORE_SECONDS = 1700
_CHECK_COST = Cost(0, 2 * 10**9, 30)
_CUDA_SLOWDOWN = 10  # CUDA's kernels are assumed to take this many times as long to compile as the rest.


def set_up(job: Job) -> EngineResult:
    """Install or build llama.cpp, and ask it what it offers."""
    request = provision.decide_cuda(EngineRequest.model_validate(job.spec.settings))
    engine = Engine(request, job.threads)
    if request.config.backend or (request.config.cuda and devices.gpu_ids()):
        gpu_check.check_engine(engine)
    elif request.config.cuda:
        print("warning: llama.cpp was set up for CUDA but sees no GPU here, so it uses the CPU", file=sys.stderr)
    print(f"Using llama.cpp {engine.info.version} on {', '.join(engine.gpus) or 'the CPU'}", file=sys.stderr)
    return EngineResult(request=request, info=engine.info, types=engine.types())


def _set_up_cost(work: Workload) -> Cost:
    request = provision.decide_cuda(EngineRequest.model_validate(work.spec.settings))
    if provision.is_ready(request):
        return trivial(work)
    slowdown = _CUDA_SLOWDOWN if request.config.cuda else 1
    return Cost(
        _ENGINE_BYTES, 10**9, slowdown * _BUILD_CORE_SECONDS / work.cores if provision.compiles(request) else 20
    )


def _build(job: Job) -> EngineInfo:
    info = job.engine.info
    if job.engine.request.config.cuda:
        gpu_check.check_engine(job.engine)
    return info


class NodeGpus(Strict):
    gpus: list[str]
    warnings: list[str] = []


def _check_gpus(_job: Job) -> NodeGpus:
    gpus = gpu_check.check_node(Manifest.load())
    return NodeGpus(gpus=gpus, warnings=[] if gpus else ["the GPU node has no nvidia-smi, so its GPUs are not checked"])


def _build_cost(work: Workload) -> Cost:
    """Each core runs a compiler."""
    memory_bytes, slowdown = (3 * 10**9, _CUDA_SLOWDOWN) if work.gpu else (10**9, 1)
    return Cost(_ENGINE_BYTES, work.cores * memory_bytes, slowdown * _BUILD_CORE_SECONDS / work.cores)


ENGINE = JobKind("engine", ("build",), set_up, EngineResult, _set_up_cost, local=True, restorable=True, installs=True)
# On a cluster this builds llama.cpp for the CPU nodes or the GPU nodes. Where jobs run is no part of the plan,
# so neither is this, nor the check that the GPU nodes can compute.
BUILD = JobKind(
    "build",
    ("place",),
    _build,
    EngineInfo,
    _build_cost,
    gpu=lambda spec: GpuUse.ONE if spec.settings["gpu"] else GpuUse.NONE,
)
GPU_CHECK = JobKind("gpu_check", ("place",), _check_gpus, NodeGpus, lambda _: _CHECK_COST, gpu=GpuUse.ONE)
REGISTERED = (ENGINE, BUILD, GPU_CHECK)
