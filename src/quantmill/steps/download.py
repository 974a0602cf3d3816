"""Fetch someone else's GGUF."""

from quantmill.lock import ModelPin
from quantmill.model import folder
from quantmill.steps.harness import Job, main


def run(job: Job) -> ModelPin:
    pin = ModelPin.model_validate(job.spec.settings)
    folder.gguf_of(pin)
    return pin


if __name__ == "__main__":
    main(run)
