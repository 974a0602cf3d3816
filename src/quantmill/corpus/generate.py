"""This module has the model write windows of text itself, many at a time."""

import itertools
import math
from collections import deque
from collections.abc import Collection, Iterator

import numpy as np
from tqdm import tqdm

from quantmill.corpus import prompts
from quantmill.errors import QuantmillError
from quantmill.maths.divergence import draw
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer
from quantmill.runtimes.runtime import Runtime

_MOST_SEQUENCES = 64
_MOST_CACHED_TOKENS = 32768
_BLAS_SEQUENCES = 32
_MIN_P = 0.02  # A token below this share of the likeliest one's probability would derail a text.


def batch_size(count: int, length: int) -> int:
    """Return the number of sequences to decode together, so that all rounds are of equal size."""
    most = max(1, min(_MOST_SEQUENCES, _MOST_CACHED_TOKENS // length))
    return math.ceil(count / math.ceil(count / most))


def padded_size(size: int, length: int) -> int:
    """Return the batch to decode on a build whose only fast products are those of BLAS, which takes no small batch."""
    return _BLAS_SEQUENCES if 4 <= size < _BLAS_SEQUENCES <= _MOST_CACHED_TOKENS // length else size


def windows(
    runtime: Runtime,
    tokenizer: Tokenizer,
    end_tokens: Collection[int],
    *,
    split: str,
    count: int,
    length: int,
    random: np.random.Generator,
    sequences: int = 0,
) -> Iterator[list[int]]:
    """Each window starts with a seed prompt. When the model ends its answer early, the next prompt follows.

    Each batch is filled up to `sequences` with idle ones.
    """
    seeds = itertools.cycle([_encode(tokenizer, prompt) for prompt in prompts.ordered(split, random)])
    start = [] if tokenizer.bos is None else [tokenizer.bos]
    size = batch_size(count, length)
    with tqdm(total=count * length, desc="Generating", unit="token") as progress:
        for first in range(0, count, size):
            pending = [deque(start + next(seeds)) for _ in range(min(size, count - first))]
            batch = [[queue.popleft()] for queue in pending]
            runtime.reset()
            for _ in range(length - 1):
                last = [window[-1] for window in batch] + [0] * (sequences - len(batch))
                logits = runtime.advance(last)[: len(batch), : tokenizer.size]
                if not np.isfinite(logits).all():
                    raise QuantmillError("the model's output is not finite; check its weights")
                logits[:, [token for token in start if token not in end_tokens]] = -np.inf
                weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
                weights[weights < _MIN_P] = 0
                sampled = draw(weights, random.random((len(batch), 1)))[:, 0].tolist()
                for window, queue, token in zip(batch, pending, sampled, strict=True):
                    if not queue and token in end_tokens:
                        queue.extend([token, *next(seeds)])
                    window.append(queue.popleft() if queue else token)
                progress.update(len(batch))
            yield from batch


def _encode(tokenizer: Tokenizer, prompt: prompts.SeedPrompt) -> list[int]:
    if not prompt.is_request:
        return tokenizer.text(prompt.text)
    if not tokenizer.has_template:
        return tokenizer.text(f"{prompt.text}\n\n")
    try:
        return tokenizer.conversation([{"role": "user", "content": prompt.text}], prompt=True)
    except RejectedConversationError as error:
        raise QuantmillError(f"the model's chat template rejects a plain question ({error}); correct it") from error
