"""Time a file with llama-bench."""

from quantmill.config.models import Speed
from quantmill.evaluate import speed
from quantmill.records.results import SpeedResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> SpeedResult:
    return speed.measure(job.engine, job.file("file"), Speed.model_validate(job.spec.settings))


if __name__ == "__main__":
    main(run)
