"""This module generates answers with continuous batching: a finished sequence makes room for the next prompt."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quantmill.errors import QuantmillError
from quantmill.evaluate.likelihood import checked, common_length
from quantmill.maths.next_token import Sampling
from quantmill.runtimes.runtime import CacheSize, Runtime, TokenRun

_MOST_TOKENS = 16384  # The KV cache holds this many tokens, unless one prompt needs more.
_SEQUENCES = 32
_PREFIX = 0  # This sequence holds the prefix that the present prompts share.
_PREFIX_SLACK_TOKENS = 32


class Prompt(NamedTuple):
    tokens: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stops: Callable[[Sequence[int]], bool] | None = None  # It is called with the answer so far.


class Completion(NamedTuple):
    tokens: list[int]
    ended: bool  # It was ended by `stops`, or by an end token, which is left out.


@dataclass
class _Generation:
    index: int
    prefix: tuple[int, ...]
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
    size: CacheSize,
    end_tokens: Collection[int],
    on_step: Callable[[], object] = lambda: None,
) -> Iterator[tuple[int, Completion]]:
    """Yield each prompt's index and answer as soon as that answer is finished."""
    if runtime.walks:
        raise QuantmillError(
            "the unpacked model does not fit in this job's GPUs and memory together, so it cannot generate; give the "
            "job more of either, or choose tasks that score choices, such as arc_easy"
        )
    runtime.reset()
    waiting, running = deque(_with_prefixes(prompts)), dict[int, _Generation]()
    held: tuple[int, ...] = ()
    while waiting or running:
        while waiting and len(running) < size.sequences - 1:
            index, prefix = waiting[0]
            rest = prompts[index].tokens[len(prefix) :]
            needed = len(rest) + prompts[index].max_tokens
            prefixes = {prefix, *(generation.prefix for generation in running.values())}
            used = sum(map(len, prefixes)) + sum(generation.reserved_tokens for generation in running.values())
            if running and needed + used > size.tokens:
                break
            waiting.popleft()
            if prefix is not held:
                runtime.drop(_PREFIX)
                list(runtime.feed([TokenRun(_PREFIX, held := prefix, 0)]))
            sequence = next(free for free in itertools.count(_PREFIX + 1) if free not in running)
            runtime.fork(_PREFIX, sequence)
            running[sequence] = _Generation(index, prefix, needed, rest, np.random.default_rng(index))

        on_step()
        active = sorted(running)
        batches = list(runtime.feed([TokenRun(sequence, running[sequence].pending, 1) for sequence in active]))
        for sequence, logits in zip(active, itertools.chain.from_iterable(batches), strict=True):
            generation = running[sequence]
            prompt = prompts[generation.index]
            token = prompt.sampling.choose(checked(logits), (prompt.tokens, generation.written), generation.random)
            if not (ended := token in end_tokens):
                generation.written.append(token)
                generation.pending = [token]
                ended = bool(prompt.stops and prompt.stops(generation.written))
            if ended or len(generation.written) >= prompt.max_tokens:
                runtime.drop(sequence)
                del running[sequence]
                yield generation.index, Completion(generation.written, ended)


def _with_prefixes(prompts: Sequence[Prompt]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield each prompt's index and prefix, in runs that share a prefix, such as one subject's few-shot examples."""
    inputs = [list(prompt.tokens[:-1]) for prompt in prompts]  # The last token is always fed, for its logits.
    order = deque(sorted(range(len(prompts)), key=inputs.__getitem__))
    while order:
        run, lengths = [order.popleft()], list[int]()
        while order:
            length = common_length(inputs[run[0]], inputs[order[0]])
            following = common_length(inputs[order[0]], inputs[order[1]]) if len(order) > 1 else 0
            if max(following, *lengths[:1], 0) > 2 * length + _PREFIX_SLACK_TOKENS:
                break
            run.append(order.popleft())
            lengths.append(length)
        prefix = tuple(inputs[run[0]][: min(lengths, default=0)])
        yield from ((index, prefix) for index in run)
