"""The runtime seam: tokens in, logits out. Measurements and generation are written against this alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]  # [positions, vocabulary]


class Piece(NamedTuple):
    """Tokens to append to a sequence."""

    sequence: int
    tokens: Sequence[int]
    outputs: int  # how many of them, from the end, need their logits


class CacheSize(NamedTuple):
    """What a runtime holds at once. Tokens that sequences share count once."""

    tokens: int
    sequences: int


class Runtime(ABC):
    vocab_size: int

    @abstractmethod
    def feed(self, pieces: Sequence[Piece]) -> Iterator[Logits]:
        """The logits that the pieces ask for, in their order, a bounded number at a time. Read them all."""

    @abstractmethod
    def fork(self, source: int, target: int) -> None:
        """Let an empty sequence start with all that another holds."""

    @abstractmethod
    def drop(self, sequence: int) -> None:
        """Empty one sequence."""

    @abstractmethod
    def reset(self) -> None:
        """Empty every sequence."""

    @abstractmethod
    def end_tokens(self) -> set[int]:
        """Those at which this runtime stops generating."""

    def logits(self, tokens: Sequence[int]) -> Iterator[Logits]:
        """The logits after each token of a fresh sequence."""
        self.reset()
        return self.feed([Piece(0, tokens, len(tokens))])

    def advance(self, tokens: Sequence[int]) -> Logits:
        """Append one token to each of the first sequences, and return one row for each."""
        return np.concatenate(list(self.feed([Piece(index, [token], 1) for index, token in enumerate(tokens)])))


Opener = Callable[[CacheSize], AbstractContextManager[Runtime]]
