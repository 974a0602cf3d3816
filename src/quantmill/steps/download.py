"""Fetch someone else's GGUF."""

from quantmill.jobs.harness import Job, main
from quantmill.model import folder
from quantmill.records.lock import ModelPin


def run(job: Job) -> ModelPin:
    pin = ModelPin.model_validate(job.spec.settings)
    folder.gguf_of(pin)
    return pin


if __name__ == "__main__":
    main(run)
