import numpy as np
import pytest

from quantmill.evaluate import retrieval
from quantmill.runtimes.runtime import CacheSize, Runtime
from support import tiny


class Copier(Runtime):
    """It finishes a sentence as the text did before, if that is within its reach."""

    vocab_size = 256

    def __init__(self, reach):
        self.reach, self.held = reach, {}

    def feed(self, pieces):
        for sequence, tokens, outputs in pieces:
            text = self.held[sequence] = self.held.get(sequence, b"") + bytes(tokens)
            for end in range(len(text) - outputs + 1, len(text) + 1):
                start = text.rfind(b"The access", 0, end)
                found = text.rfind(text[start:end], max(0, end - self.reach), start)
                yield np.eye(256, dtype=np.float32)[[text[found + end - start] if found >= 0 else 0]]

    def fork(self, source, target):
        self.held[target] = self.held[source]

    def drop(self, sequence):
        del self.held[sequence]

    def reset(self):
        self.held = {}

    def end_tokens(self):
        return set()


@pytest.mark.parametrize(("reach", "scores"), [(4000, [1, 1, 1]), (3000, [0, 1, 1]), (1000, [0, 0, 1])])
def test_retrieval_fails_at_the_depths_that_a_model_cannot_reach(reach, scores):
    texts = [list(tiny.prose(seed, 200).encode()[:4000]) for seed in range(2)]
    found = retrieval.measure(Copier(reach), texts, [0, 0.5, 1], lambda text: list(text.encode()), CacheSize(6000, 64))
    assert [(one.score, one.n) for one in found] == [(score, 8) for score in scores]
