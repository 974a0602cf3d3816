"""Fold a method's scales into a model, prove that it computes the same, and convert it to an unquantized GGUF."""

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.jobs.harness import Job, main
from quantmill.jobs.running import source_tokenizer
from quantmill.methods import reference
from quantmill.records.results import FileResult
from quantmill.runtimes.llamacpp import converter

_LIMIT = 0.05  # the scaled weights are rounded to 16 bits again


def run(job: Job) -> FileResult:
    from quantmill.evaluate import parity  # torch reads its thread count, which `main` sets, on import
    from quantmill.methods.safetensors import source

    with source.builder(job) as builder, job.output() as path, files.scratch(job.spec.link.artifact) as scratch:
        built = builder.fold(folder := scratch / job.spec.key["model"])
        error = parity.typical(parity.logit_errors(builder.model.logits(builder.probe), built.logits))
        print(f"{built.folded} parameters were scaled, and the logits differ by {error:.2%}")
        if not (built.folded and error <= _LIMIT):
            raise QuantmillError("no scales can be folded into this model without changing it; use `tuned`")
        kind = converter.convert(job.engine, folder, path)
        with source_tokenizer(job) as tokenizer:
            reference.settle(job.engine, path, path, tokenizer)
        return verify.read_back(job.engine, path, kind)


if __name__ == "__main__":
    main(run)
