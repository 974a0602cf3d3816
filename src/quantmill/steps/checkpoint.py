"""Quantize a model into a safetensors folder."""

from quantmill.jobs.harness import Job, main
from quantmill.records.checkpoints import SensitivityResult
from quantmill.records.results import FileResult


def run(job: Job) -> FileResult:
    from quantmill.evaluate import reloading  # torch reads its thread count, which `main` sets, on import
    from quantmill.methods.safetensors import adaptive, reporting, source

    with source.builder(job) as builder, job.output() as folder:
        widths, predicted = None, None
        if "sensitivity" in job.spec.parents:
            widths, predicted = adaptive.allocate(job.result("sensitivity", SensitivityResult), builder.scheme)
        built = builder.quantize(folder, widths)
        result = reporting.describe(builder, built, folder, predicted)
        return result.model_copy(update={"probe": reloading.probe(builder.probe, built.logits)})


if __name__ == "__main__":
    main(run)
