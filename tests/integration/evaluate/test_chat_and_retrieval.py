import numpy as np
import pytest
from transformers import AutoTokenizer

from quantmill.evaluate import chat, retrieval
from quantmill.model.tokenizer import Tokenizer
from quantmill.records.accuracy import Sample
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary
from quantmill.runtimes.runtime import CacheSize, Runtime
from support import tiny


@pytest.fixture(scope="module")
def source(bpe):
    return Tokenizer(AutoTokenizer.from_pretrained(bpe))


def test_a_file_must_be_prompted_as_its_source_is(engine, bpe, source, tmp_path):
    with open_vocabulary(engine, tiny.convert(engine, tiny.model(tmp_path / "chat", bpe))) as vocabulary:
        assert chat.prompt_problem(source, Tokenizer(vocabulary)) is None
        vocabulary.chat_template = vocabulary.chat_template.replace("helpful", "useful")
        assert "writes 'useful" in chat.prompt_problem(source, Tokenizer(vocabulary))
        vocabulary.chat_template = None
        assert "no chat template" in chat.prompt_problem(source, Tokenizer(vocabulary))


def test_the_engine_must_stop_where_a_turn_ends(source):
    ended = [Sample(prompt="a", answer="b", stopped=True)]
    assert chat.stop_problem(source, {source.eos}, ended) is None
    assert "does not stop at <|im_end|>" in chat.stop_problem(source, {0}, ended)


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
