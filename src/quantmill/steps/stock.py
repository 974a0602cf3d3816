"""Quantize with llama-quantize. The file gets its name only after it has been read back."""

from quantmill.evaluate import verify
from quantmill.jobs.harness import Job, main
from quantmill.methods import stock
from quantmill.records.results import FileResult


def run(job: Job) -> FileResult:
    options, reference = dict(job.spec.settings), job.result("reference", FileResult)
    matrix = job.file("imatrix") if "imatrix" in job.spec.parents else None
    kind = options.pop("type")
    with job.output() as path:
        departures = stock.quantize(job.engine, job.file("reference"), reference, matrix, kind, path, **options)
        return departures.confirmed(verify.read_back(job.engine, path, kind))


if __name__ == "__main__":
    main(run)
