"""Quantize with llama-quantize. The file gets its name only after it has been read back."""

from quantmill.engine import tools
from quantmill.evaluate import verify
from quantmill.gguf_types import FLOAT_TYPES
from quantmill.records.results import FileResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> FileResult:
    kind = job.spec.settings["type"]
    matrix = job.file("imatrix") if "imatrix" in job.spec.parents else None
    again = not set(job.result("reference", FileResult).tensor_types.values()) <= set(FLOAT_TYPES)
    with job.output() as path:
        tools.quantize(
            job.engine,
            job.file("reference"),
            matrix,
            kind,
            path,
            again=again,
            grow=job.spec.settings.get("grow", False),
        )
        return verify.read_back(job.engine, path, kind)


if __name__ == "__main__":
    main(run)
