"""A runtime turns tokens into logits. Measurements and generation use only this interface, whatever the backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]  # The shape is [positions, vocabulary].
Positions = NDArray[np.intp]  # These are rising indices into a text's tokens.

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
    joins_pieces = False  # One call may give it several pieces of a sequence, which cost no more than a single one.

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

    def logits_at(self, texts: Sequence[tuple[Sequence[int], Positions]]) -> Iterator[Logits]:
        """Yield the logits after the tokens at these positions of each text, in order. Each text starts afresh.

        A runtime that cannot skip the positions between two wanted ones computes them, and they are dropped here.
        """
        for together in [texts] if self.walks else ([text] for text in texts):
            pieces, kept = [], []
            for sequence, (tokens, positions) in enumerate(together):
                gaps = np.flatnonzero(np.diff(positions) > 1) + 1
                start = 0
                for run in np.split(positions, gaps if self.joins_pieces else []):
                    first, stop = int(run[0]), int(run[-1]) + 1
                    pieces.append(TokenRun(sequence, tokens[start:stop], stop - first))
                    kept.append(np.isin(np.arange(first, stop), run))
                    start = stop
            self.reset()
            yield from _rows(self.feed(pieces), np.concatenate(kept))


def _rows(batches: Iterator[Logits], kept: NDArray[np.bool_]) -> Iterator[Logits]:
    for logits in batches:
        own, kept = kept[: len(logits)], kept[len(logits) :]
        if own.any():
            yield logits if own.all() else logits[own]


Opener = Callable[[CacheSize], AbstractContextManager[Runtime]]
