"""Turn a GGUF source into a transformers folder, for the methods that walk a model's layers."""

import numpy as np

from quantmill.corpus import prompts
from quantmill.errors import QuantmillError
from quantmill.jobs.harness import Job, main
from quantmill.model import choosing
from quantmill.records.results import WeightsResult
from quantmill.runtimes.llamacpp.runtime import open_runtime

_LIMIT = 0.15  # llama.cpp multiplies quantized weights with 8-bit activations


def run(job: Job) -> WeightsResult:
    from quantmill.evaluate import parity  # torch reads its thread count, which `main` sets, on import
    from quantmill.model.streamed import StreamedModel
    from quantmill.runtimes.transformers import loading

    source = job.file("reference")
    with open_runtime(job.engine, source, length=parity.PROBE_TOKENS) as runtime:
        tokens = runtime.tokenize(prompts.probe_text(), add_special=True)[: parity.PROBE_TOKENS]
        expected = np.concatenate(list(runtime.logits(tokens)))
    with job.output() as path:
        loading.unpack_gguf(source, path)
        error = parity.typical(parity.logit_errors(expected, StreamedModel(path).logits(tokens)))
        if not error <= _LIMIT:
            raise QuantmillError(
                f"transformers reads the GGUF as another model (its logits differ by {error:.0%}); "
                "use `method: stock` for it, or name the model's safetensors release"
            )
    return WeightsResult(pin=choosing.pin_local(str(job.spec.link.artifact)), trust_remote_code=False)


if __name__ == "__main__":
    main(run)
