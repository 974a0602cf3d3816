"""The runtime seam on libllama."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from quantmill.engine.core import BATCH_TOKENS, Engine, Offload
from quantmill.engine.library import Library, open_library
from quantmill.runtime import Logits

_CONTEXT_STEP = 256  # llama.cpp rounds each sequence's context to this


class LlamaRuntime:
    def __init__(self, library: Library, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._library = library
        self._position = 0

    def logits(self, tokens: Sequence[int]) -> Iterator[Logits]:
        self.reset()
        for start in range(0, len(tokens), BATCH_TOKENS):
            batch = tokens[start : start + BATCH_TOKENS]
            yield self._decode(batch, range(start, start + len(batch)), [0] * len(batch))

    def reset(self) -> None:
        self._library.call("reset")
        self._position = 0

    def advance(self, tokens: Sequence[int]) -> Logits:
        self._position += 1
        return self._decode(tokens, [self._position - 1] * len(tokens), range(len(tokens)))

    def tokenize(self, text: str, *, add_special: bool) -> list[int]:
        return list(self._library.call("tokenize", text, add_special))

    def end_tokens(self) -> set[int]:
        return set(self._library.call("ends_generation"))

    def _decode(self, tokens: Sequence[int], positions: Sequence[int], sequences: Sequence[int]) -> Logits:
        logits = np.empty((len(tokens), self.vocab_size), np.float32)
        self._library.call("decode", [*map(int, tokens)], [*positions], [*sequences], into=logits.data.cast("B"))
        return logits


@contextmanager
def open_runtime(
    engine: Engine, model: Path, *, length: int, sequences: int = 1, check: bool = False
) -> Iterator[LlamaRuntime]:
    """Load a GGUF for `sequences` of up to `length` tokens each.

    With `check`, every tensor is validated and the model runs on the CPU with an F32 cache and plain attention.
    Otherwise it runs as it does for users: with llama.cpp's defaults, and on the GPUs as far as it fits.
    """
    context = sequences * -(-length // _CONTEXT_STEP) * _CONTEXT_STEP
    offload = Offload(gpu_layers=0) if check else engine.offload(model, context, sequences)
    with open_library(engine.layout, engine.threads) as library:
        vocab_size = library.call("load", str(model), offload.gpu_layers, offload.split, offload.overrides, check)
        library.call("open_context", context, BATCH_TOKENS, sequences, engine.threads, check)
        yield LlamaRuntime(library, vocab_size)
