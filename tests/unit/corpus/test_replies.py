"""With `score: replies`, exactly what the assistant wrote is scored, whatever the chat template does."""

import pytest
import transformers

from quantmill.config.corpora import Corpus
from quantmill.corpus import build, overlap, windows
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import Tokenizer
from support import tiny

END = "<|im_end|>"
OPEN = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
CALLS = "{% for call in turn.tool_calls %}<call>{{ call.function.name }}</call>{% endfor %}"
CLOSE = CALLS + END + "\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
THINKING = "<think>{{ turn.reasoning_content }}</think>"
PLAIN = OPEN + "{{ turn.content }}" + CLOSE + PROMPT
TEMPLATES = {
    "keeps reasoning": OPEN + "{% if turn.reasoning_content %}" + THINKING + "{% endif %}{{ turn.content }}" + CLOSE,
    "keeps the last reasoning": (
        OPEN + "{% if loop.last and turn.reasoning_content %}" + THINKING + "{% endif %}{{ turn.content }}" + CLOSE
    ),
    "keeps no reasoning": OPEN + "{{ turn.content.split('</think>')[-1] }}" + CLOSE,
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


CALL = {"type": "function", "function": {"name": "map", "arguments": {}}}
AGENT = [
    user("Where?"),
    assistant("", reasoning_content="Look", tool_calls=[CALL]),
    {"role": "tool", "content": "North"},
    assistant("North", reasoning_content="Found"),
    user("Sure"),
    assistant("Sure"),
]


@pytest.fixture(scope="module")
def loaded(bpe):
    return transformers.AutoTokenizer.from_pretrained(bpe)


def built(loaded, template, *conversations, shortage="shrink", most_tokens=None, **keys):
    encoder = Tokenizer(loaded).with_template(template)
    corpus = Corpus.model_validate({"sources": [{"path": "log"}], "score": "replies", "length": 256} | keys)
    documents = [{"text": own} if isinstance(own, str) else {"messages": own, "tools": None} for own in conversations]
    return build.Builder("c", corpus, corpus.length, lambda _: documents, encoder, shortage, most_tokens).finish()


def scored(loaded, corpus):
    return [[loaded.decode(window.tokens[a:b]) for a, b in window.scored] for window in corpus.windows]


@pytest.mark.parametrize("prompt", [PROMPT, ""], ids=["with a generation prompt", "without one"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_reasoning_calls_and_the_end_of_each_turn_are_scored_once(loaded, name, prompt):
    corpus = built(loaded, TEMPLATES[name] + prompt, AGENT)
    found = ["".join(text.split()) for window in scored(loaded, corpus) for text in window]
    assert found == [f"<think>Look</think><call>map</call>{END}", f"<think>Found</think>North{END}", f"Sure{END}"]
    assert len(corpus.windows) == (1 if name == "keeps reasoning" else 3)
    assert {window.document for window in corpus.windows} == {0}


def test_a_template_that_moves_the_system_prompt_gives_one_window(loaded):
    moving = (
        "{% for turn in messages[1:] %}{% if turn.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.revindex < 3 }} {{ turn.content }}[/INST]\n"
        "{% else %}{{ turn.content }}" + END + "{% endif %}{% endfor %}"
    )
    turns = [{"role": "system", "content": "Be brief"}, user("One?"), assistant("Yes"), user("Two?"), assistant("No")]
    assert scored(loaded, built(loaded, moving, turns)) == [[f"Yes{END}", f"No{END}"]]


def test_a_turn_that_only_the_next_one_ends_is_scored_with_that_marker(loaded):
    opening = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}{% endfor %}" + PROMPT
    turns = [user("One?"), assistant("Yes"), user("Two?"), assistant("No")]
    assert scored(loaded, built(loaded, opening, turns)) == [["Yes<|im_start|>", "No<|im_start|>"]]


def test_what_cannot_be_scored_is_named(loaded):
    long = [user("One?"), assistant("Yes"), user(tiny.prose(1, 50)), assistant("No")]
    corpus = built(loaded, PLAIN, long, [user("Anyone?")], [user("Why?"), assistant("So", reasoning_content="Hm")])
    assert scored(loaded, corpus) == [[f"Yes{END}"], [f"So{END}"]]
    told = " ".join(corpus.warnings)
    for part in ("1 of its conversations are longer", "1 of its conversations have no reply", "reasoning (1)"):
        assert part in told
    assert "fills 2 of its 128 windows" in told
    with pytest.raises(QuantmillError, match="3 documents are needed, but 1 have anything to score"):
        built(loaded, PLAIN, long, samples=3, shortage="error")


def test_a_large_log_is_sampled_within_a_budget_of_tokens(loaded):
    log = [[user(tiny.prose(seed, 2)), assistant("Yes")] for seed in range(40)]
    corpus = built(loaded, PLAIN, *log, most_tokens=500)
    lengths = [len(window.tokens) for window in corpus.windows]
    assert sum(lengths[:-1]) < 500 <= sum(lengths) and not corpus.warnings


def test_spans_survive_a_file_and_plain_text_skips_its_start(loaded, tmp_path):
    corpus = built(loaded, TEMPLATES["keeps the last reasoning"] + PROMPT, AGENT, tiny.prose(1, 8))
    windows.save(corpus.windows, tmp_path / "c.jsonl")
    first, *_, plain = read = windows.load(tmp_path / "c.jsonl")
    assert [window.model_dump() for window in read] == [window.model_dump() for window in corpus.windows]
    assert windows.scored_mask(first).nonzero()[0].tolist() == list(range(*first.scored[0]))
    assert windows.scored_mask(plain).tolist() == [False] * 16 + [True] * (len(plain.tokens) - 16)


def test_only_shared_replies_count_as_overlap(loaded):
    prompt, reply = tiny.prose(1, 5), tiny.prose(2, 5)
    runs = overlap.scored_runs(built(loaded, PLAIN, [user(prompt), assistant(reply)]).windows)
    assert overlap.shared_share(runs, [loaded.encode(prompt)], []) == 0
    assert overlap.shared_share(runs, [loaded.encode(reply)], []) > 0.9
