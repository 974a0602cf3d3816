"""Time a file with llama-bench."""

from quantmill.config.models import Speed
from quantmill.evaluate import speed
from quantmill.jobs.harness import Job, main
from quantmill.records.results import SpeedResult


def run(job: Job) -> SpeedResult:
    return speed.measure(job.engine, job.file("file"), Speed.model_validate(job.spec.settings))


if __name__ == "__main__":
    main(run)
