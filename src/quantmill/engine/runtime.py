"""The runtime seam on libllama."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from quantmill.engine.core import BATCH_TOKENS, Engine, Offload
from quantmill.engine.library import Library, open_library
from quantmill.gguf_types import CACHE_BITS
from quantmill.records.results import Settings
from quantmill.runtime import Logits, Piece, Runtime

_CONTEXT_STEP = 256  # llama.cpp rounds each sequence's context to this


class LlamaRuntime(Runtime):
    def __init__(self, library: Library, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.library = library
        self._lengths: Counter[int] = Counter()

    def feed(self, pieces: Sequence[Piece]) -> Iterator[Logits]:
        entries = []
        for sequence, tokens, outputs in pieces:
            start, first_output = self._lengths[sequence], len(tokens) - outputs
            entries += [(int(token), start + at, sequence, at >= first_output) for at, token in enumerate(tokens)]
            self._lengths[sequence] += len(tokens)
        for start in range(0, len(entries), BATCH_TOKENS):
            batch = entries[start : start + BATCH_TOKENS]
            logits = np.empty((sum(wanted for *_, wanted in batch), self.vocab_size), np.float32)
            self.library.call("decode", *zip(*batch, strict=True), into=logits.data.cast("B") if len(logits) else None)
            if len(logits):
                yield logits

    def fork(self, source: int, target: int) -> None:
        if self._lengths[source]:
            self.library.call("fork", source, target)
            self._lengths[target] = self._lengths[source]

    def drop(self, sequence: int) -> None:
        if self._lengths.pop(sequence, 0):
            self.library.call("drop", sequence)

    def reset(self) -> None:
        self.library.call("reset")
        self._lengths.clear()

    def tokenize(self, text: str, *, add_special: bool) -> list[int]:
        return list(self.library.call("tokenize", text, add_special))

    def end_tokens(self) -> set[int]:
        return set(self.library.call("ends_generation"))


@contextmanager
def open_runtime(
    engine: Engine,
    model: Path,
    *,
    length: int,
    sequences: int = 1,
    shared: bool = False,
    cache_type: str = "f16",
    check: bool = False,
) -> Iterator[LlamaRuntime]:
    """Load a GGUF for `sequences` of up to `length` tokens each or, if they are `shared` and so can fork, in all.

    With `check`, every tensor is validated and the model runs on the CPU with an F32 cache and plain attention.
    Otherwise it runs as it does for users: with llama.cpp's defaults, and on the GPUs as far as it fits.
    """
    context = (1 if shared else sequences) * -(-length // _CONTEXT_STEP) * _CONTEXT_STEP
    attention = "DISABLED" if check else "ENABLED" if CACHE_BITS[cache_type] < 16 else "AUTO"
    settings = Settings(batch=BATCH_TOKENS, micro_batch=BATCH_TOKENS, cache_type=cache_type)
    offload = Offload(gpu_layers=0) if check else engine.offload(model, context, sequences, settings)
    with open_library(engine.layout, engine.threads) as library:
        vocab_size = library.call("load", str(model), offload.gpu_layers, offload.split, offload.overrides, check)
        cache = "F32" if check else cache_type.upper()
        library.call("open_context", context, BATCH_TOKENS, sequences, shared, engine.threads, cache, attention)
        yield LlamaRuntime(library, vocab_size)
