"""Convert a model to a GGUF without loss. A source that is one already is linked, or joined from its shards."""

from pathlib import Path

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.jobs.harness import Job, main
from quantmill.jobs.running import source_tokenizer
from quantmill.methods import reference
from quantmill.model import folder
from quantmill.records.results import FileResult, WeightsResult
from quantmill.runtimes.llamacpp import converter


def run(job: Job) -> FileResult:
    model = job.result("weights", WeightsResult)
    with job.output() as path:
        if model.pin.is_gguf:
            source, kind = folder.gguf_of(model.pin), None
            reference.check_source(job.engine, source)
        else:
            source, kind = path, _convert(job, model, path)
        with source_tokenizer(job) as tokenizer:
            repairs = reference.settle(job.engine, source, path, tokenizer)
        return verify.read_back(job.engine, path, kind, recipe=bool(kind)).model_copy(update={"repairs": repairs})


def _convert(job: Job, model: WeightsResult, path: Path) -> str:
    with folder.view(model, job.spec.key["model"], weights=True) as source:
        try:
            if model.pin.shape.quantization != "compressed-tensors":  # converters read only some of its forms
                return converter.convert(job.engine, source, path)
            from quantmill.model import shards

            with files.scratch(job.spec.link.artifact) as scratch:
                shards.write_unpacked(source, scratch / source.name)
                return converter.convert(job.engine, scratch / source.name, path)
        except converter.UnsupportedModelError:
            raise
        except QuantmillError as error:
            raise QuantmillError(f"{error}; {folder.remote_code_advice(model)}") from error


if __name__ == "__main__":
    main(run)
