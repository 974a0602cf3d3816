"""This runtime evaluates a GGUF on libllama."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from quantmill.config.gguf_types import CACHE_BITS
from quantmill.records.results import Settings
from quantmill.runtimes.llamacpp.engine import BATCH_TOKENS, Engine, Offload
from quantmill.runtimes.llamacpp.library import Library, open_lanes, open_library
from quantmill.runtimes.runtime import Logits, Runtime, TokenRun

_CONTEXT_STEP = 256  # llama.cpp rounds each sequence's context up to a multiple of this.
_LONGEST_IN_LANES = 2048
_THREAD_LOGITS = 2**20  # Each thread fetches this many logits at a time, so they stay in the CPU's cache.


class LlamaRuntime(Runtime):
    joins_pieces = True

    def __init__(self, library: Library, vocab_size: int, threads: int) -> None:
        self.vocab_size = vocab_size
        self.library = library
        self._rows = max(1, threads * _THREAD_LOGITS // vocab_size)
        self._lengths: Counter[int] = Counter()

    def feed(self, pieces: Sequence[TokenRun]) -> Iterator[Logits]:
        entries = []
        for sequence, tokens, outputs in pieces:
            start, first_output = self._lengths[sequence], len(tokens) - outputs
            entries += [(int(token), start + at, sequence, at >= first_output) for at, token in enumerate(tokens)]
            self._lengths[sequence] += len(tokens)
        for start in range(0, len(entries), BATCH_TOKENS):
            batch = entries[start : start + BATCH_TOKENS]
            self.library.call("decode", *zip(*batch, strict=True))
            wanted = [index for index, (*_, output) in enumerate(batch) if output]
            for indices in (wanted[at : at + self._rows] for at in range(0, len(wanted), self._rows)):
                logits = np.empty((len(indices), self.vocab_size), np.float32)
                self.library.call("logits", indices, into=logits.data.cast("B"))
                yield logits

    def skip_to(self, position: int) -> None:
        """Go on with sequence 0 from this position, up to which the library was given it in another way."""
        self._lengths[0] = position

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
    context = (1 if shared else sequences) * _rounded(length)
    attention = "DISABLED" if check else "ENABLED" if CACHE_BITS[cache_type] < 16 else "AUTO"
    settings = Settings(batch=BATCH_TOKENS, micro_batch=BATCH_TOKENS, cache_type=cache_type)
    offload = Offload(gpu_layers=0) if check else engine.offload(model, context, sequences, settings, shared=shared)
    with open_library(engine.layout, engine.threads) as library:
        vocab_size = library.call("load", str(model), offload.gpu_layers, offload.split, offload.overrides, check)
        cache = "F32" if check else cache_type.upper()
        library.call("open_context", context, BATCH_TOKENS, sequences, shared, engine.threads, cache, attention)
        yield LlamaRuntime(library, vocab_size, engine.threads)


@contextmanager
def open_scorers(engine: Engine, model: Path, length: int) -> Iterator[list[LlamaRuntime]]:
    """Open one or two runtimes that share the weights and divide the threads between them.

    Threads that share a batch wait for each other at every operation, so on a CPU two batches side by side get more
    done. Each needs a cache of its own, which rules that out for long windows.
    """
    count = 2 if engine.threads % 2 == 0 and length <= _LONGEST_IN_LANES and not engine.gpus else 1
    threads, context = engine.threads // count, _rounded(length)
    offload = engine.offload(model, context)
    with open_lanes(engine.layout, threads, count) as lanes:
        vocab_size = lanes[0].call("load", str(model), offload.gpu_layers, offload.split, offload.overrides, False)
        for lane in lanes:
            lane.call("open_context", context, BATCH_TOKENS, 1, False, threads, "F16", "AUTO")
        yield [LlamaRuntime(lane, vocab_size, threads) for lane in lanes]


def _rounded(length: int) -> int:
    return length + -length % _CONTEXT_STEP
