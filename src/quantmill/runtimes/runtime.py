"""A runtime turns tokens into logits. Measurements and generation use only this interface, whatever the backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]  # The shape is [positions, vocabulary].

PASS_TOKENS = 32768  # A runtime that walks takes this many tokens through the model at once.
BATCH_TOKENS = 2048  # It takes this many through one block at once.


class TokenRun(NamedTuple):
    """A piece is a run of tokens to append to one sequence."""

    sequence: int
    tokens: Sequence[int]
    outputs: int  # Logits are wanted for this many tokens at its end.


class CacheSize(NamedTuple):
    """This is the size of a runtime's KV cache. Tokens that sequences share count once."""

    tokens: int
    sequences: int


class Runtime(ABC):
    vocab_size: int
    walks = False  # It reads the weights from disk for each call, so it wants much in one, and cannot generate.

    @abstractmethod
    def feed(self, pieces: Sequence[TokenRun]) -> Iterator[Logits]:
        """Yield the logits that the pieces ask for, in order and in bounded batches. The caller must read them all."""

    @abstractmethod
    def fork(self, source: int, target: int) -> None:
        """Make an empty sequence share the cached tokens of another."""

    @abstractmethod
    def drop(self, sequence: int) -> None:
        """Remove one sequence from the KV cache."""

    @abstractmethod
    def reset(self) -> None:
        """Remove every sequence from the KV cache."""

    @abstractmethod
    def end_tokens(self) -> set[int]:
        """Return the tokens at which this runtime stops generating."""

    def logits(self, tokens: Sequence[int]) -> Iterator[Logits]:
        """Empty the KV cache, and yield the logits after each of these tokens."""
        self.reset()
        return self.feed([TokenRun(0, tokens, len(tokens))])

    def logits_of(self, windows: Sequence[Sequence[int]]) -> Iterator[Logits]:
        """Yield the logits after every token of these windows, in order. None of the arrays spans two windows."""
        for window in windows:
            yield from self.logits(window)

    def advance(self, tokens: Sequence[int]) -> Logits:
        """Append token i to sequence i, and return one row of logits for each sequence."""
        return np.concatenate(list(self.feed([TokenRun(index, [token], 1) for index, token in enumerate(tokens)])))


Opener = Callable[[CacheSize], AbstractContextManager[Runtime]]
