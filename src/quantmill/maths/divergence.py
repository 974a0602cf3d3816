"""This module computes KL divergence from a compact sketch of the reference distribution.

A sketch keeps the likeliest tokens of a position exactly, the total probability of the rest (the tail), and a sample
of the tail drawn in proportion to probability. The divergence splits exactly into three terms,

    KL = sum over the head of p log(p/q)  +  P log(P/Q)  +  P * KL(p within the tail, q within the tail)

with P and Q the two tail masses. Only the last is estimated, from the sample. Dropping it, as plain top-k does,
understates the divergence, and by most where the reference is least sure.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Sketch = NDArray[np.void]

_MOST_ENTRIES = 256
_TINY = 1e-30
_ROUNDING = 1e-6  # A sum of float32 probabilities is off by up to this much.


def sketch_dtype(vocab_size: int) -> np.dtype[np.void]:
    """Return the layout of one position's sketch, which takes at most a tenth of a 16-bit table of the vocabulary."""
    entries = min(_MOST_ENTRIES, max(1, (vocab_size // 5 - 4) // 16))  # The head and the sample each have this many.
    return np.dtype([("ids", "<u4", (2, entries)), ("log_probs", "<f4", (2, entries)), ("tail_mass", "<f4")])


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


class Distributions(NamedTuple):
    """Both arrays are [positions, vocabulary]. `sketch` and `kld` overwrite parts of `probs`."""

    log_probs: Floats
    probs: Floats


def distributions(logits: Floats) -> Distributions:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    probs = np.exp(shifted)
    total = probs.sum(axis=-1, keepdims=True)
    shifted -= np.log(total)
    probs /= total
    return Distributions(shifted, probs)


def draw(weights: Floats, quantiles: Floats) -> NDArray[np.intp]:
    """Return the indices at the given quantiles of each row's distribution."""
    totals = np.cumsum(weights, axis=-1, dtype=np.float64)
    picks = [row.searchsorted(at * row[-1], side="right") for row, at in zip(totals, quantiles, strict=True)]
    return np.minimum(picks, weights.shape[-1] - 1)  # type: ignore[no-any-return]


def sketch(found: Distributions, offsets: Floats) -> Sketch:
    """Sketch each position's distribution. `offsets`, uniform in [0, 1), shift its evenly spaced sample of the tail."""
    log_probs = found.log_probs
    result = np.zeros(len(log_probs), sketch_dtype(log_probs.shape[-1]))
    entries = result["ids"].shape[-1]
    head = np.argpartition(log_probs, -entries, axis=-1)[:, -entries:]
    # The likeliest token comes first, and a tie goes to the lowest id, as in argmax.
    head = np.take_along_axis(head, np.lexsort((head, -np.take_along_axis(log_probs, head, -1))), -1)
    tail = _tail(found.probs, head)
    sample = draw(tail, (np.arange(entries) + offsets[:, None]) / entries)
    for part, ids in enumerate((head, sample)):
        result["ids"][:, part] = ids
        result["log_probs"][:, part] = np.take_along_axis(log_probs, ids, -1)
    result["tail_mass"] = tail.sum(axis=-1)
    return result


def kld(reference: Sketch, other: Distributions) -> Floats:
    """Return KL(reference, other) at each position, in nats."""
    ids, log_p = reference["ids"].astype(np.intp), reference["log_probs"].astype(np.float64)
    head_ratio, sample_ratio = (
        np.take_along_axis(other.log_probs, ids[:, part], -1) - log_p[:, part] for part in (0, 1)
    )
    mass_p = reference["tail_mass"].astype(np.float64) + _TINY
    mass_q = _tail(other.probs, ids[:, 0]).sum(axis=-1).astype(np.float64) + _TINY

    head = -(np.exp(log_p[:, 0]) * head_ratio).sum(axis=-1)
    within_tail = -log_softmax(sample_ratio).mean(axis=-1) - np.log(sample_ratio.shape[-1])
    total: Floats = head + mass_p * (np.log(mass_p / mass_q) + within_tail)
    return np.maximum(total, 0)


def truncated_kld(reference: Sketch, ids: NDArray[np.int32], log_probs: Floats) -> tuple[Floats, Floats]:
    """Return a lower bound of KL(reference, other) where only the other's likeliest tokens are known.

    The tokens that the sketch and the list share are compared one by one, and all others as one token. Merging tokens
    can only lower a divergence. The second array is the reference's probability of the shared tokens.
    """
    ours = reference["ids"].reshape(len(ids), -1).astype(np.intp)
    log_p = reference["log_probs"].reshape(ours.shape).astype(np.float64)
    log_q = np.full(ours.shape, np.nan)
    for position, (own, listed) in enumerate(zip(ours, ids, strict=True)):
        _, here, there = np.intersect1d(own, listed, return_indices=True)  # A token that was drawn twice counts once.
        log_q[position, here] = np.maximum(log_probs[position, there], np.log(_TINY))
    p = np.where(np.isnan(log_q), 0, np.exp(log_p))
    rest_p, rest_q = (np.maximum(1 - shared, _ROUNDING) for shared in (p.sum(-1), np.nansum(np.exp(log_q), -1)))
    total = np.nansum(p * (log_p - log_q), -1) + rest_p * np.log(rest_p / rest_q)
    return np.maximum(total, 0), 1 - rest_p


def same_listed_top(reference: Sketch, ids: NDArray[np.int32], log_probs: Floats) -> NDArray[np.bool_]:
    """Say whether a list's likeliest token is the reference's. A tie goes to the lowest id, as in argmax."""
    tied = np.where(log_probs == log_probs.max(-1, keepdims=True), ids, np.iinfo(ids.dtype).max)
    return np.asarray(tied.min(-1) == reference["ids"][:, 0, 0])


def same_top(reference: Sketch, log_probs: Floats) -> NDArray[np.bool_]:
    return np.asarray(log_probs.argmax(axis=-1) == reference["ids"][:, 0, 0])


def _tail(probs: Floats, head: NDArray[np.intp]) -> Floats:
    np.put_along_axis(probs, head, 0, -1)
    return probs
