"""Prove the conversion against transformers."""

from quantmill.errors import QuantmillError
from quantmill.jobs.harness import Job, main
from quantmill.records.results import ParityResult, WeightsResult


def run(job: Job) -> ParityResult:
    from quantmill.evaluate import parity  # torch reads its thread count, which `main` sets, on import

    name = job.spec.key["model"]
    result = parity.check(job.engine, job.file("reference"), job.result("weights", WeightsResult), name)
    if result.mismatch and not job.spec.settings["allow_mismatch"]:
        raise QuantmillError(
            f"the GGUF is not the same model as {name}: {result.mismatch}. "
            "To measure it regardless, set `allow_mismatch: true` on the model"
        )
    return result


if __name__ == "__main__":
    main(run)
