"""This module finds the log-likelihood of many continuations, in batches whose shared prefixes are evaluated once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantmill.errors import QuantmillError
from quantmill.runtimes.runtime import PASS_TOKENS, CacheSize, Logits, Runtime, TokenRun

_USUAL_TOKENS = 2048  # A batch has this many. Attention passes over all of them, so more is slower.
_SEQUENCES = 64


class LikelihoodRequest(NamedTuple):
    tokens: Sequence[int]
    scored: int  # This many of the last tokens are scored.


class Likelihood(NamedTuple):
    log_prob: float
    greedy: bool


class _Branch(NamedTuple):
    sequence: int
    start: int
    members: list[int]


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def checked(logits: Logits) -> Logits:
    if not np.isfinite(logits).all():
        raise QuantmillError("the output is not finite; this file is unusable, so drop it")
    return logits


def cache_size_for(requests: Sequence[LikelihoodRequest], sequences: int | None = None) -> CacheSize:
    return CacheSize(_USUAL_TOKENS + max(len(request.tokens) for request in requests), sequences or _SEQUENCES)


def score(runtime: Runtime, requests: Sequence[LikelihoodRequest], room: CacheSize) -> Iterator[tuple[int, Likelihood]]:
    """Yield each request's index and result, a batch at a time."""
    inputs = [list(request.tokens[:-1]) for request in requests]
    for batch in _batches(inputs, CacheSize(PASS_TOKENS, PASS_TOKENS) if runtime.walks else room):
        totals, greedy = dict.fromkeys(batch, 0.0), dict.fromkeys(batch, True)
        for members, position, logits in _walk(runtime, batch, inputs, requests):
            best = int(checked(logits).argmax())
            normalizer = float(logits[best]) + float(np.log(np.exp(logits - logits[best]).sum()))
            for member in members:
                if position >= len(inputs[member]) - requests[member].scored:
                    target = requests[member].tokens[position + 1]
                    totals[member] += float(logits[target]) - normalizer
                    greedy[member] &= target == best
        yield from ((index, Likelihood(totals[index], greedy[index])) for index in batch)


def _batches(inputs: Sequence[list[int]], room: CacheSize) -> Iterator[list[int]]:
    """Sort the inputs so that those with one prefix are together, and cut them into batches where they share little."""
    order = sorted(range(len(inputs)), key=inputs.__getitem__)
    shared = [0, *(common_length(inputs[a], inputs[b]) for a, b in itertools.pairwise(order))]
    start = 0
    while start < len(order):
        end, tokens, sequences = start + 1, len(inputs[order[start]]), 1
        while end < len(order):
            tokens += len(inputs[order[end]]) - shared[end]
            sequences += shared[end] < len(inputs[order[end - 1]])
            if tokens > room.tokens or sequences > room.sequences:
                end = min(range(end, (start + end) // 2, -1), key=shared.__getitem__)
                break
            end += 1
        yield order[start:end]
        start = end


def _walk(
    runtime: Runtime, batch: list[int], inputs: Sequence[list[int]], requests: Sequence[LikelihoodRequest]
) -> Iterator[tuple[list[int], int, Logits]]:
    """Evaluate the batch's prefix tree a level at a time, and yield the requests that pass each scored position."""
    runtime.reset()
    level, unused = [_Branch(0, 0, batch)], itertools.count(1)
    if runtime.walks:  # Each level would take a pass through the model, so only equal inputs share their work.
        alike = (list(members) for _, members in itertools.groupby(batch, inputs.__getitem__))
        level = [_Branch(sequence, 0, members) for sequence, members in enumerate(alike)]
    while level:
        ends = [common_length(inputs[members[0]], inputs[members[-1]]) for _, _, members in level]
        pieces, wanted = [], []
        for (sequence, start, members), end in zip(level, ends, strict=True):
            positions = range(max(start, min(len(inputs[member]) - requests[member].scored for member in members)), end)
            pieces.append(TokenRun(sequence, inputs[members[0]][start:end], len(positions)))
            wanted += [(members, position) for position in positions]
        rows = itertools.chain.from_iterable(runtime.feed(pieces))
        yield from ((*place, row) for row, place in zip(rows, wanted, strict=True))

        parents, level = level, []
        for parent, end in zip(parents, ends, strict=True):
            children: dict[int, list[int]] = {}
            for member in parent.members:
                if len(inputs[member]) > end:
                    children.setdefault(inputs[member][end], []).append(member)
            for index, members in enumerate(children.values()):
                level.append(_Branch(next(unused) if index else parent.sequence, end, members))
                if index:
                    runtime.fork(parent.sequence, level[-1].sequence)
        level.sort()
