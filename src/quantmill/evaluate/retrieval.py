"""This module measures retrieval: facts are hidden at depths of a long text, and the model must repeat each exactly."""

from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from quantmill.errors import QuantmillError
from quantmill.evaluate import likelihood
from quantmill.evaluate.likelihood import LikelihoodRequest
from quantmill.records.accuracy import Retrieval
from quantmill.runtimes.runtime import CacheSize, Runtime

Encoder = Callable[[str], list[int]]

_FACTS_PER_DEPTH = 4
_SPREAD = 0.02  # The facts of one depth lie within this share of the text.
_KINDS = ("red", "blue", "green", "black", "white", "old", "new", "small", "large", "north", "south", "upper")
_PLACES = ("gate", "tower", "cellar", "bridge", "garden", "office", "harbour", "library", "garage", "kitchen")


def questions(
    text: Sequence[int], depths: Sequence[float], encode: Encoder, seed: int
) -> list[tuple[float, LikelihoodRequest]]:
    """Hide facts in a text, and return a question for each.

    The text is cut so that no request is longer than it was.
    """
    random, wanted = np.random.default_rng(seed), [depth for depth in depths for _ in range(_FACTS_PER_DEPTH)]
    names = random.permutation([f"{kind} {place}" for kind in _KINDS for place in _PLACES])
    if len(wanted) > len(names):
        raise QuantmillError(f"evaluate.long_context.depths: give at most {len(names) // _FACTS_PER_DEPTH}")
    facts, endings = [], []
    for name in names[: len(wanted)]:
        lead, code = f"\nThe access code of the {name} is", f" {random.integers(10**5, 10**6)}"
        asked = f"\n\nWhat is the access code of the {name}? As said above:{lead}"
        whole = encode(asked + code)
        facts.append(encode(f"{lead}{code}.\n"))
        endings.append(LikelihoodRequest(whole, len(whole) - likelihood.common_length(whole, encode(asked))))
    kept = len(text) - sum(map(len, facts)) - max((len(ending.tokens) for ending in endings), default=0)
    if kept < len(text) // 4:
        raise QuantmillError(
            f"evaluate.long_context: {len(text)} tokens are too few to hide facts at {len(depths)} depths; "
            "raise `length`, or give fewer `depths`"
        )
    shares = np.array(wanted) * (1 - _SPREAD) + _SPREAD * random.random(len(wanted))
    haystack = list(text[:kept])
    for index in np.argsort(-shares):
        at = 1 + int(shares[index] * (kept - 1))  # A BOS token stays first.
        haystack[at:at] = facts[index]
    return [
        (depth, LikelihoodRequest([*haystack, *end.tokens], end.scored))
        for depth, end in zip(wanted, endings, strict=True)
    ]


def measure(
    runtime: Runtime, texts: Sequence[Sequence[int]], depths: Sequence[float], encode: Encoder, size: CacheSize
) -> list[Retrieval]:
    """Return the share of facts at each depth that greedy decoding would repeat. Each text is evaluated only once."""
    found: dict[float, list[bool]] = {depth: [] for depth in sorted(depths)}
    for seed, text in enumerate(texts):
        asked = questions(text, list(found), encode, seed)
        for index, result in likelihood.score(runtime, [request for _, request in asked], size):
            found[asked[index][0]].append(result.greedy)
    return [Retrieval(depth=depth, score=fmean(hits), n=len(hits)) for depth, hits in found.items()]
