"""The runtime seam: tokens in, logits out. Measurements and generation are written against this alone."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]  # [positions, vocabulary]


class Runtime(Protocol):
    vocab_size: int

    def logits(self, tokens: Sequence[int]) -> Iterator[Logits]:
        """The logits after each token of a fresh sequence, a bounded number of positions at a time."""

    def reset(self) -> None:
        """Forget every sequence."""

    def advance(self, tokens: Sequence[int]) -> Logits:
        """Append one token to each of several parallel sequences, and return one row for each."""
