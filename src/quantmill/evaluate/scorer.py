"""This module compares a model with the reference at the scored positions of a corpus, one window at a time.

The reference's file holds one sketch for each scored position, in the order of the corpus.
"""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from quantmill.corpus.windows import Window, scored_mask
from quantmill.errors import QuantmillError
from quantmill.maths import divergence as maths
from quantmill.maths.tally import Scores, Tally
from quantmill.runtimes.runtime import PASS_TOKENS, Positions, Runtime

_SLICE_POSITIONS = 8  # The logits of this many positions stay in the CPU's cache.
_QUEUED_PER_LANE = 8  # With this many windows waiting, a long one in one lane does not leave the other idle.


class Passage(NamedTuple):
    """This is a window as it is scored."""

    tokens: Sequence[int]
    positions: Positions  # The logits after these tokens are scored.
    document: int
    first: int  # The corpus has this many scored positions before it.


# It gets the number of its first position in the corpus, and returns each one's KLD and whether its top token agrees.
Visitor = Callable[[int, maths.Distributions], tuple[Any, Any]]


def whole(texts: Iterable[Sequence[int]]) -> list[Window]:
    """Make each text a document that is scored at every position that has a next token."""
    return [
        Window(source=0, text="", tokens=list(tokens), document=number, scored=[(1, len(tokens))])
        for number, tokens in enumerate(texts)
    ]


def passages(windows: Iterable[Window]) -> Iterator[Passage]:
    first = 0
    for window in windows:
        positions = np.flatnonzero(scored_mask(window)) - 1
        if len(positions):
            yield Passage(window.tokens[: positions[-1] + 2], positions, window.document, first)
            first += len(positions)
    if not first:
        raise QuantmillError("the corpus has no token to score; give it more text, or set its `score` to `all`")


class Sketches:
    """These are the reference's distributions, as `score_reference` stored them."""

    def __init__(self, path: Path, vocab_size: int) -> None:
        self._path, self._dtype = path, maths.sketch_dtype(vocab_size)
        self.count, rest = divmod(path.stat().st_size, self._dtype.itemsize)
        self._require(not rest)

    def read(self, first: int, count: int) -> maths.Sketch:
        self._require(first + count <= self.count)
        return np.fromfile(self._path, self._dtype, count, offset=first * self._dtype.itemsize)

    def check_count(self, scored: int) -> None:
        self._require(scored == self.count)

    def _require(self, fits: bool) -> None:
        if not fits:
            raise QuantmillError(f"{self._path} does not fit this corpus and vocabulary; delete it and run again")


def score_reference(
    runtimes: Sequence[Runtime], windows: Iterable[Window], output: Path, threads: int, total: int | None = None
) -> dict[str, Any]:
    """Write the sketch of every scored position to `output`, and return the reference's own figures.

    `total` is the number of those positions, for the progress bar.
    """
    return _figures(_sketched(runtimes, windows, output, threads, total))


def score_together(
    runtime: Runtime, corpora: Sequence[Sequence[Window]], output: Path, threads: int
) -> list[dict[str, Any]]:
    """Do as `score_reference` does for several corpora, whose sketches follow one another in `output`."""
    counts = [sum(1 for _ in passages(windows)) for windows in corpora]
    scored = list(_sketched([runtime], itertools.chain(*corpora), output, threads, None))
    return [
        _figures(scored[end - count : end]) for count, end in zip(counts, itertools.accumulate(counts), strict=True)
    ]


def _sketched(
    runtimes: Sequence[Runtime], windows: Iterable[Window], output: Path, threads: int, total: int | None
) -> Iterator[tuple[Passage, Scores]]:
    with output.open("wb") as file:

        def visit(first: int, found: maths.Distributions) -> tuple[float, bool]:
            sketch = maths.sketch(found, _offsets(first, len(found.probs)))
            os.pwrite(file.fileno(), sketch.tobytes(), first * sketch.itemsize)
            return 0.0, True

        yield from _scan(runtimes, windows, visit, threads, total)


def _offsets(first: int, count: int) -> maths.Floats:
    """Return a uniform random number for each position, which does not depend on how the positions are batched."""
    return np.random.Generator(np.random.PCG64(0).advance(first)).random(count)


def score_variant(
    runtimes: Sequence[Runtime], windows: Iterable[Window], reference: Path, threads: int
) -> dict[str, Any]:
    return _figures(compare(runtimes, windows, reference, threads))


def _figures(scored: Iterable[tuple[Passage, Scores]]) -> dict[str, Any]:
    tally = Tally()
    for passage, scores in scored:
        tally.add(passage.document, scores)
    return tally.figures()


def compare(
    runtimes: Sequence[Runtime], windows: Iterable[Window], reference: Path, threads: int
) -> Iterator[tuple[Passage, Scores]]:
    """Yield each window with its scores against the reference."""
    sketches, count = Sketches(reference, runtimes[0].vocab_size), 0

    def visit(first: int, found: maths.Distributions) -> tuple[Any, Any]:
        sketch = sketches.read(first, len(found.probs))
        return maths.kld(sketch, found), maths.same_top(sketch, found.log_probs)

    for passage, scores in _scan(runtimes, windows, visit, threads, sketches.count):
        count += len(passage.positions)
        yield passage, scores
    sketches.check_count(count)


def _scan(
    runtimes: Sequence[Runtime], windows: Iterable[Window], visit: Visitor, threads: int, total: int | None
) -> Iterator[tuple[Passage, Scores]]:
    """Call `visit` with the distribution at every scored position, and yield the windows' scores in their order."""
    idle = list(runtimes)
    pool, lanes = ThreadPoolExecutor(threads), ThreadPoolExecutor(len(runtimes))
    spread: Any = pool.map if threads > len(runtimes) else map

    def score(group: Sequence[Passage]) -> list[tuple[Passage, Scores]]:
        runtime = idle.pop()
        try:
            return _score_group(runtime, group, visit, spread)
        finally:
            idle.append(runtime)

    def in_lanes(groups: Iterable[list[Passage]]) -> Iterator[list[tuple[Passage, Scores]]]:
        queued = deque[Future[list[tuple[Passage, Scores]]]]()
        for group in groups:
            queued.append(lanes.submit(score, group))
            if len(queued) >= _QUEUED_PER_LANE * len(runtimes):
                yield queued.popleft().result()
        yield from (future.result() for future in queued)

    groups = _grouped(passages(windows), PASS_TOKENS if runtimes[0].walks else 0)
    try:
        with tqdm(desc="Scoring", total=total, unit="token") as progress:
            for scored in in_lanes(groups) if len(runtimes) > 1 else map(score, groups):
                progress.update(sum(len(passage.positions) for passage, _ in scored))
                yield from scored
    finally:  # After an interruption, a scoring thread ends when its runtime is closed.
        lanes.shutdown(wait=False, cancel_futures=True)
        pool.shutdown()


def _grouped(every: Iterable[Passage], most_tokens: int) -> Iterator[list[Passage]]:
    """Gather the windows that go through the model together. A group has at least one."""
    group: list[Passage] = []
    tokens = 0
    for passage in every:
        if group and tokens + len(passage.tokens) > most_tokens:
            yield group
            group, tokens = [], 0
        group.append(passage)
        tokens += len(passage.tokens)
    yield group


def _score_group(
    runtime: Runtime, group: Sequence[Passage], visit: Visitor, spread: Any
) -> list[tuple[Passage, Scores]]:
    following = np.concatenate([np.take(passage.tokens, passage.positions + 1) for passage in group])
    klds, agreed, nll = np.zeros(len(following)), np.zeros(len(following), np.bool_), np.zeros(len(following))

    def work(start: int, logits: maths.Floats) -> None:
        if not (np.isfinite(logits.min()) and np.isfinite(logits.max())):
            where = f"near scored token {group[0].first + start}"
            raise QuantmillError(f"the output is not finite {where}; this file is unusable, so drop it")
        found, span = maths.distributions(logits), slice(start, start + len(logits))
        nll[span] = -found.log_probs[np.arange(len(logits)), following[span]]
        klds[span], agreed[span] = visit(group[0].first + start, found)

    done = 0
    for logits in runtime.logits_at([(passage.tokens, passage.positions) for passage in group]):
        starts = range(0, len(logits), _SLICE_POSITIONS)
        list(spread(work, [done + at for at in starts], np.split(logits, starts[1:])))
        done += len(logits)
    ends = [passage.first - group[0].first for passage in group[1:]]
    parts = zip(group, *(np.split(values, ends) for values in (klds, agreed, nll)), strict=True)
    return [(passage, Scores(*own)) for passage, *own in parts]
