"""Build llama.cpp for the node that this runs on."""

from quantmill.records.results import EngineInfo
from quantmill.steps.harness import Job, main


def run(job: Job) -> EngineInfo:
    return job.engine.info


if __name__ == "__main__":
    main(run)
