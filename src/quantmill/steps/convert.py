"""Convert a model to a GGUF without loss. A source that is one already is linked."""

from quantmill import files
from quantmill.engine import converter
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.model import folder
from quantmill.records.results import FileResult, WeightsResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> FileResult:
    model = job.result("weights", WeightsResult)
    if model.pin.is_gguf:
        with job.output() as path:
            path.symlink_to(folder.gguf_of(model.pin))
            return verify.read_back(job.engine, path, None, recipe=False)
    with job.output() as path, folder.view(model, job.spec.key["model"], weights=True) as source:
        try:
            if model.pin.shape.quantization == "compressed-tensors":  # converters read only some of its forms
                from quantmill.model import shards

                with files.scratch(job.spec.link.artifact) as scratch:
                    shards.write_unpacked(source, scratch / source.name)
                    kind = converter.convert(job.engine, scratch / source.name, path)
            else:
                kind = converter.convert(job.engine, source, path)
        except converter.UnsupportedModelError:
            raise
        except QuantmillError as error:
            raise QuantmillError(f"{error}; {folder.remote_code_advice(model)}") from error
        return verify.read_back(job.engine, path, kind)


if __name__ == "__main__":
    main(run)
