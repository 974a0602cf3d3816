"""Quantize with llama-quantize. The file gets its name only after it has been read back."""

from quantmill.engine import tools
from quantmill.evaluate import verify
from quantmill.records.results import FileResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> FileResult:
    kind = job.spec.settings["type"]
    with job.output() as path:
        tools.quantize(job.engine, job.file("reference"), job.file("imatrix"), kind, path)
        return verify.read_back(job.engine, path, kind)


if __name__ == "__main__":
    main(run)
