"""This module chooses the next token from a model's logits."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from quantmill.maths.divergence import Floats, draw


class Sampling(NamedTuple):
    """These sampling settings act as in transformers, and in its order. The default is greedy decoding."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def choose(self, logits: Floats, history: Iterable[Iterable[int]], random: np.random.Generator) -> int:
        if self.repetition_penalty != 1:
            logits, seen = logits.copy(), list(set(itertools.chain.from_iterable(history)))
            logits[seen] *= np.where(logits[seen] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        if not self.temperature:
            return int(logits.argmax())
        order = np.argsort(-logits)[: self.top_k if self.top_k > 0 else None]
        weights = np.exp((logits[order] - logits[order[0]]) / self.temperature, dtype=np.float64)
        weights[(np.cumsum(weights) - weights >= self.top_p * weights.sum()) | (weights < self.min_p)] = 0
        return int(order[draw(weights[None], random.random((1, 1)))[0, 0]])
