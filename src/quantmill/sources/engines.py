"""These jobs install or build llama.cpp."""

import sys

from quantmill.jobs.costs import Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.records.results import EngineInfo, EngineRequest, EngineResult
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.engine import Engine

_ENGINE_BYTES = 1_500_000_000
_BUILD_CORE_SECONDS = 1700
_CUDA_SLOWDOWN = 10  # CUDA's kernels are assumed to take this many times as long to compile as the rest.


def set_up(job: Job) -> EngineResult:
    """Install or build llama.cpp, and ask it what it offers."""
    request = provision.decide_cuda(EngineRequest.model_validate(job.spec.settings))
    engine = Engine(request, job.threads)
    if request.config.cuda and not engine.gpus:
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


def _build_cost(work: Workload) -> Cost:
    """Each core runs a compiler. CUDA's kernels are assumed to take ten times as long as the rest."""
    memory_bytes, slowdown = (3 * 10**9, 10) if work.gpu else (10**9, 1)
    return Cost(_ENGINE_BYTES, work.cores * memory_bytes, slowdown * _BUILD_CORE_SECONDS / work.cores)


ENGINE = JobKind("engine", ("build",), set_up, EngineResult, _set_up_cost, local=True, restorable=True, installs=True)
# On a cluster this builds llama.cpp for one kind of node. Where jobs run is no part of the plan, so neither is this.
BUILD = JobKind(
    "build",
    ("place",),
    lambda job: job.engine.info,
    EngineInfo,
    _build_cost,
    gpu=lambda spec: GpuUse.ONE if spec.settings["gpu"] else GpuUse.NONE,
)
REGISTERED = (ENGINE, BUILD)
