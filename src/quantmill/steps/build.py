"""Build llama.cpp for the node that this runs on."""

from quantmill.jobs.harness import Job, main
from quantmill.records.results import EngineInfo


def run(job: Job) -> EngineInfo:
    return job.engine.info


if __name__ == "__main__":
    main(run)
