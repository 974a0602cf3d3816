"""Convert a model to an unquantized GGUF."""

from quantmill.engine import converter
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.model import folder
from quantmill.records.results import FileResult, WeightsResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> FileResult:
    model = job.result("weights", WeightsResult)
    with job.output() as path, folder.view(model, job.spec.key["model"], weights=True) as source:
        try:
            kind = converter.convert(job.engine, source, path)
        except converter.UnsupportedModelError:
            raise
        except QuantmillError as error:
            raise QuantmillError(f"{error}; {folder.remote_code_advice(model)}") from error
        return verify.read_back(job.engine, path, kind)


if __name__ == "__main__":
    main(run)
