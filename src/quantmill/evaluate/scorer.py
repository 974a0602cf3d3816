"""This module compares a model with the reference at every position of a text that has a next token."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from quantmill.errors import QuantmillError
from quantmill.maths import divergence as maths
from quantmill.records.accuracy import Span
from quantmill.runtimes.runtime import PASS_TOKENS, Runtime

Windows = Sequence[Sequence[int]]

_SLICE_POSITIONS = 8  # The logits of this many positions stay in the CPU's cache.


def score_reference(runtimes: Sequence[Runtime], windows: Windows, output: Path, threads: int) -> dict[str, Any]:
    """Write the sketch of every position to `output`, and return the reference's own figures."""
    shape = (len(windows), len(windows[0]) - 1)
    dtype = maths.sketch_dtype(runtimes[0].vocab_size)
    offsets = np.random.default_rng(0).random(shape)
    with output.open("wb") as file:

        def visit(window: int, positions: slice, found: maths.Distributions) -> None:
            sketch = maths.sketch(found, offsets[window, positions])
            os.pwrite(file.fileno(), sketch.tobytes(), (window * shape[1] + positions.start) * dtype.itemsize)

        nll = _scan(runtimes, windows, visit, threads)
    return summary(np.zeros(shape), np.ones(shape), nll)


def score_variant(
    runtimes: Sequence[Runtime], windows: Windows, reference: Path, threads: int, groups: maths.Groups = None
) -> dict[str, Any]:
    return summary(*compare(runtimes, windows, reference, threads), groups)


def compare(
    runtimes: Sequence[Runtime], windows: Windows, reference: Path, threads: int
) -> tuple[maths.Floats, maths.Floats, maths.Floats]:
    """Return each position's KLD, whether its top token is the reference's, and its negative log-likelihood."""
    shape = (len(windows), len(windows[0]) - 1)
    dtype = stored_dtype(reference, shape, runtimes[0].vocab_size)
    klds, agreed = np.zeros(shape), np.zeros(shape)

    def visit(window: int, positions: slice, found: maths.Distributions) -> None:
        offset = (window * shape[1] + positions.start) * dtype.itemsize
        sketch = np.fromfile(reference, dtype, len(found.probs), offset=offset)
        klds[window, positions] = maths.kld(sketch, found)
        agreed[window, positions] = maths.same_top(sketch, found.log_probs)

    nll = _scan(runtimes, windows, visit, threads)
    return klds, agreed, nll


def stored_dtype(reference: Path, shape: tuple[int, int], vocab_size: int) -> np.dtype[np.void]:
    """Return the layout of the sketches in a file, once it is seen to hold one for each window and position."""
    dtype = maths.sketch_dtype(vocab_size)
    if reference.stat().st_size != shape[0] * shape[1] * dtype.itemsize:
        raise QuantmillError(f"{reference} does not fit this corpus and vocabulary; delete it and run again")
    return dtype


def by_position(klds: maths.Floats, agreed: maths.Floats, groups: maths.Groups = None) -> list[Span]:
    """Summarize the divergence over spans of positions that double in length."""
    length, spans = klds.shape[1] + 1, []
    for start, end in itertools.pairwise([0, length // 8, length // 4, length // 2, length]):
        kld, stderr = maths.mean_and_stderr(klds[:, start:end], groups)
        spans.append(Span(start=start, end=end, kld=kld, kld_stderr=stderr, top1=float(agreed[:, start:end].mean())))
    return spans


def _scan(
    runtimes: Sequence[Runtime],
    windows: Windows,
    visit: Callable[[int, slice, maths.Distributions], None],
    threads: int,
) -> maths.Floats:
    """Call `visit` with the distribution at every position, and return each next token's negative log-likelihood."""
    nll, idle = np.zeros((len(windows), len(windows[0]) - 1)), list(runtimes)

    def work(window: int, start: int, logits: maths.Floats) -> None:
        if not (np.isfinite(logits.min()) and np.isfinite(logits.max())):
            raise QuantmillError(f"the output is not finite in window {window}; this file is unusable, so drop it")
        found, positions = maths.distributions(logits), slice(start, start + len(logits))
        nll[window, positions] = -found.log_probs[np.arange(len(logits)), windows[window][1:][positions]]
        visit(window, positions, found)

    def score(chosen: range) -> int:
        runtime, done = idle.pop(), 0
        try:
            for logits in runtime.logits_of([windows[window][:-1] for window in chosen]):
                index, first = divmod(done, nll.shape[1])
                starts = range(0, len(logits), _SLICE_POSITIONS)
                list(spread(partial(work, chosen[index]), [first + at for at in starts], np.split(logits, starts[1:])))
                done += len(logits)
        finally:
            idle.append(runtime)
        return len(chosen)

    pool, lanes = ThreadPoolExecutor(threads), ThreadPoolExecutor(len(runtimes))
    spread: Any = pool.map if threads > len(runtimes) else map
    together, every = max(1, runtimes[0].walks * PASS_TOKENS // len(windows[0])), range(len(windows))
    try:
        with tqdm(desc="Scoring", total=len(windows), unit="window") as progress:
            groups = [every[first : first + together] for first in every[::together]]
            for count in (lanes.map if len(runtimes) > 1 else map)(score, groups):
                progress.update(count)
    finally:  # After an interruption, a scoring thread ends when its runtime is closed.
        lanes.shutdown(wait=False, cancel_futures=True)
        pool.shutdown()
    return nll


def summary(klds: maths.Floats, agreed: maths.Floats, nll: maths.Floats, groups: maths.Groups = None) -> dict[str, Any]:
    kld, stderr = maths.mean_and_stderr(klds, groups)
    return {
        "kld": kld,
        "kld_stderr": stderr,
        "kld_p99": float(np.quantile(klds, 0.99)),
        "top1": float(agreed.mean()),
        "perplexity": float(np.exp(min(nll.mean(), 700))),  # A larger exponent would overflow.
        "tokens": klds.size,
    }
