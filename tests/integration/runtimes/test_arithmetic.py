"""A file is scored with the arithmetic that it generates with, whatever the size of the batch."""

import numpy as np
import pytest

from quantmill.runtimes.llamacpp import tools
from quantmill.runtimes.llamacpp.runtime import open_runtime
from quantmill.runtimes.runtime import TokenRun

# Attention is summed in another order in a large batch, so each token is a sequence of its own.
PIECES = [TokenRun(sequence, [100 + sequence], 1) for sequence in range(48)]


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "IQ4_NL", "IQ4_XS"])
def test_a_large_batch_has_its_activations_rounded_as_a_small_one_has(engine, llama_gguf, tmp_path, kind):
    tools.quantize(engine, llama_gguf, None, kind, path := tmp_path / "m.gguf")
    with open_runtime(engine, path, length=len(PIECES), sequences=len(PIECES), shared=True) as runtime:
        by_kernels = np.concatenate([logits for piece in PIECES for logits in runtime.feed([piece])])
        runtime.reset()
        together = np.concatenate(list(runtime.feed(PIECES)))
    errors = np.linalg.norm(together - by_kernels, axis=1) / np.linalg.norm(by_kernels, axis=1)
    assert np.median(errors) < 1e-4  # Activations that are not rounded give more than 1e-2.
