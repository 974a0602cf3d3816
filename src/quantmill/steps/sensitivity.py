"""Measure what each layer loses at each precision, for the adaptive variants."""

from pathlib import Path

from quantmill import files
from quantmill.jobs.harness import Job, main
from quantmill.records.checkpoints import SensitivityResult


def run(job: Job) -> SensitivityResult:
    from quantmill.methods.safetensors import (
        adaptive,  # torch reads its thread count, which `main` sets, on import
        source,
    )

    files.sweep(record := Path(job.spec.link.record))
    with source.builder(job) as given, files.scratch(record) as scratch:
        return adaptive.measure(given.model, given.scheme, given.windows, scratch, given.max_memory_bytes)


if __name__ == "__main__":
    main(run)
