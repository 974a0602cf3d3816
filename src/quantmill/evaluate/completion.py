"""Answers to many prompts. Sequences are decoded together, and a finished one makes room for the next."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quantmill.evaluate.likelihood import checked, common_length
from quantmill.maths.sampling import Sampling
from quantmill.runtimes.runtime import CacheSize, Piece, Runtime

_MOST_TOKENS = 16384  # in the cache, unless one prompt needs more
_SEQUENCES = 32
_STEM = 0  # the sequence that holds what the present prompts share
_STEM_SLACK_TOKENS = 32


class Prompt(NamedTuple):
    tokens: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stops: Callable[[Sequence[int]], bool] | None = None  # given the answer so far


class Answer(NamedTuple):
    tokens: list[int]
    ended: bool  # by an end token, which is left out, or by `stops`


@dataclass
class _Writer:
    index: int
    stem: tuple[int, ...]
    reserved_tokens: int
    pending: Sequence[int]
    random: np.random.Generator
    written: list[int] = field(default_factory=list)


def cache_size_for(prompts: Sequence[Prompt], sequences: int | None = None) -> CacheSize:
    needs = sorted((len(prompt.tokens) + prompt.max_tokens for prompt in prompts), reverse=True)
    needs = needs[: sequences or _SEQUENCES]
    return CacheSize(max(needs[0], min(_MOST_TOKENS, sum(needs))), len(needs) + 1)


def complete(
    runtime: Runtime,
    prompts: Sequence[Prompt],
    room: CacheSize,
    end_tokens: Collection[int],
    on_step: Callable[[], object] = lambda: None,
) -> Iterator[tuple[int, Answer]]:
    """Each prompt's index and answer, as it is finished."""
    runtime.reset()
    waiting, writers = deque(_with_stems(prompts)), dict[int, _Writer]()
    held: tuple[int, ...] = ()
    while waiting or writers:
        while waiting and len(writers) < room.sequences - 1:
            index, stem = waiting[0]
            rest = prompts[index].tokens[len(stem) :]
            needed = len(rest) + prompts[index].max_tokens
            stems = {stem, *(writer.stem for writer in writers.values())}
            if (
                needed + sum(map(len, stems)) + sum(w.reserved_tokens for w in writers.values()) > room.tokens
                and writers
            ):
                break
            waiting.popleft()
            if stem is not held:
                runtime.drop(_STEM)
                list(runtime.feed([Piece(_STEM, held := stem, 0)]))
            sequence = next(free for free in itertools.count(_STEM + 1) if free not in writers)
            runtime.fork(_STEM, sequence)
            writers[sequence] = _Writer(index, stem, needed, rest, np.random.default_rng(index))

        on_step()
        active = sorted(writers)
        batches = list(runtime.feed([Piece(sequence, writers[sequence].pending, 1) for sequence in active]))
        for sequence, logits in zip(active, itertools.chain.from_iterable(batches), strict=True):
            writer = writers[sequence]
            prompt = prompts[writer.index]
            token = prompt.sampling.choose(checked(logits), (prompt.tokens, writer.written), writer.random)
            if not (ended := token in end_tokens):
                writer.written.append(token)
                writer.pending = [token]
                ended = bool(prompt.stops and prompt.stops(writer.written))
            if ended or len(writer.written) >= prompt.max_tokens:
                runtime.drop(sequence)
                del writers[sequence]
                yield writer.index, Answer(writer.written, ended)


def _with_stems(prompts: Sequence[Prompt]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The prompts in runs that share a prefix, such as the examples of one subject, each with that prefix."""
    inputs = [list(prompt.tokens[:-1]) for prompt in prompts]  # the last token is always fed, for its logits
    order = deque(sorted(range(len(prompts)), key=inputs.__getitem__))
    while order:
        run, lengths = [order.popleft()], list[int]()
        while order:
            length = common_length(inputs[run[0]], inputs[order[0]])
            following = common_length(inputs[order[0]], inputs[order[1]]) if len(order) > 1 else 0
            if max(following, *lengths[:1], 0) > 2 * length + _STEM_SLACK_TOKENS:
                break
            run.append(order.popleft())
            lengths.append(length)
        stem = tuple(inputs[run[0]][: min(lengths, default=0)])
        yield from ((index, stem) for index in run)
