"""Install or build llama.cpp, and ask it what it offers."""

import sys

from quantmill.jobs.harness import Job, main
from quantmill.records.results import EngineRequest, EngineResult
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.core import Engine


def run(job: Job) -> EngineResult:
    request = provision.decide_cuda(EngineRequest.model_validate(job.spec.settings))
    engine = Engine(request, job.threads)
    if request.config.cuda and not engine.gpus:
        print("warning: llama.cpp was set up for CUDA but sees no GPU here, so it uses the CPU", file=sys.stderr)
    print(f"Using llama.cpp {engine.info.version} on {', '.join(engine.gpus) or 'the CPU'}", file=sys.stderr)
    return EngineResult(request=request, info=engine.info, types=engine.types())


if __name__ == "__main__":
    main(run)
