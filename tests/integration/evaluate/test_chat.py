import pytest
from transformers import AutoTokenizer

from quantmill.evaluate import chat
from quantmill.model.tokenizer import Tokenizer
from quantmill.records.accuracy import Sample
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary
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
