import json
from collections import Counter
from functools import partial

import pytest
import transformers

from quantmill.config.corpora import Corpus
from quantmill.corpus import build, chat_text, overlap, sampler
from quantmill.corpus.windows import Packer
from quantmill.errors import QuantmillError
from quantmill.model import tokenizer
from support import tiny

TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


@pytest.fixture(scope="module")
def with_bos(llama):
    return tokenizer.load(tiny.pinned(llama), "tiny")


@pytest.fixture(scope="module")
def without_bos(tmp_path_factory, bpe):
    return tokenizer.load(tiny.pinned(tiny.model(tmp_path_factory.mktemp("chat") / "m", bpe)), "tiny")


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def windows(here, encoder, *sources, shortage="error", **keys):
    corpus = Corpus.model_validate({"sources": list(sources), "samples": 8, "length": 64} | keys)
    sampler.save(sampler.draw(corpus, {}, {}), here / "documents.jsonl")
    documents = partial(sampler.load, here / "documents.jsonl")
    return build.Builder("c", corpus, corpus.length, documents, encoder, shortage).finish()


def test_a_mix_follows_its_weights_and_its_seed(here, with_bos):
    for name in "ab":
        (here / name).write_text(tiny.prose(name, 400))
    sources = {"path": "a", "weight": 3}, {"path": "b"}
    built, *_ = windows(here, with_bos, *sources)
    assert Counter(window.source for window in built) == {0: 6, 1: 2}
    assert {len(window.tokens) for window in built} == {64}
    assert all(window.text[:40] in (here / "ab"[window.source]).read_text() for window in built)
    assert windows(here, with_bos, *sources)[0] == built
    assert windows(here, with_bos, *sources, seed=1)[0] != built


def test_duplicates_and_row_order_change_nothing(here, with_bos):
    lines = tiny.prose(1, 200).splitlines()
    clean = jsonl(here / "clean.jsonl", lines)
    repeated = jsonl(here / "repeated.jsonl", lines[::-1] + [line.replace(" ", "  ") for line in lines])
    assert windows(here, with_bos, {"path": repeated}) == windows(here, with_bos, {"path": clean})


def test_too_little_text_states_what_is_needed_and_found(here, with_bos):
    source = {"path": jsonl(here / "same.jsonl", ["The same line."] * 5000)}
    found = len(with_bos.text("The same line.") + with_bos.text("\n\n"))
    with pytest.raises(QuantmillError, match=rf"corpora.c.sources\[0\].*need 504 tokens.* has {found},"):
        windows(here, with_bos, source)


def conversations(here, *extra):
    rows = [[{"role": "user", "content": line}, TURNS[1]] for line in tiny.prose(2, 60).splitlines()]
    return {"path": jsonl(here / "chat.jsonl", [{"messages": turns} for turns in [*rows, *extra]])}


def test_a_window_has_one_bos_when_template_and_tokenizer_both_add_it(here, with_bos):
    (here / "html.txt").write_text(tiny.prose(3, 100).replace(".", " <s>old</s>"))
    built, *_ = windows(here, with_bos, conversations(here), {"path": "html.txt"})
    assert all(window.tokens[0] == 1 and window.tokens.count(1) == 1 for window in built)
    assert built[0].text.startswith("[user] ") and "[assistant] Hi</s>" in built[0].text


def test_a_template_keeps_a_bos_that_it_uses_as_a_marker(here, without_bos):
    text = windows(here, without_bos, conversations(here))[0][0].text
    assert text.startswith("<|im_start|>system\nYou are") and "<|im_start|>user\n" in text


def test_conversations_that_the_template_rejects_are_reported(here, with_bos):
    rejected = [[{"role": "tool", "content": str(number)}] for number in range(60)]
    _, warnings, _ = windows(here, with_bos, conversations(here, *rejected))
    assert len(warnings) == 1 and "(no tools here)" in warnings[0]


def test_a_turn_that_the_template_would_drop_is_not_lost_unseen(bpe):
    picky = transformers.AutoTokenizer.from_pretrained(bpe)
    picky.chat_template = "{% for turn in messages if turn.role == 'user' %}{{ turn.content }}{% endfor %}"
    with pytest.raises(tokenizer.RejectedConversationError, match='drops turns of the role "customer"'):
        tokenizer.Tokenizer(picky).conversation([TURNS[0], {"role": "customer", "content": "Help"}])


def test_a_template_that_prints_the_date_gets_a_fixed_one(bpe):
    dated = transformers.AutoTokenizer.from_pretrained(bpe)
    dated.chat_template = "{{ 'Today is ' + strftime_now('%B %d, %Y') }}. {{ messages[0].content }}"
    encoder = tokenizer.Tokenizer(dated)
    assert encoder.decode(encoder.conversation([{"role": "user", "content": "Hi"}])) == "Today is January 01, 2026. Hi"


def test_a_dataset_slice_is_streamed(here):
    (here / "data").mkdir()
    jsonl(here / "data/train.jsonl", [{"id": number, "body": f"row {number}"} for number in range(50)])
    corpus = Corpus.model_validate({"sources": [{"dataset": "data", "split": "train[10:13]", "field": "body"}]})
    assert {document["text"] for _, document in sampler.draw(corpus, {}, {})} == {"row 10", "row 11", "row 12"}


def test_overlap_counts_shared_text_but_not_the_chat_template(here, without_bos):
    def share(evaluation, calibration):
        return overlap.shared_share(evaluation, calibration, without_bos.template_tokens())

    text = without_bos.text(tiny.prose(4, 100))
    assert share([text[:100], text[500:600]], [text[7:107], text[300:400]]) == pytest.approx(93 / 200)
    indent = text[:1] * 40
    assert share([text[:50] + indent], [indent + text[300:400]]) == 0
    chats = [window.tokens for window in windows(here, without_bos, conversations(here))[0]]
    assert share(chats[:4], chats[4:]) == 0


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("call.function.arguments | tojson", '{"part": 30}'),
        ("call.function.arguments.part", "30"),
        ("'' + call.function.arguments", '{"part":30}'),
    ],
)
def test_logged_tool_arguments_are_rendered_as_when_served(bpe, printed, expected):
    calling = transformers.AutoTokenizer.from_pretrained(bpe)
    calling.chat_template = "{% for call in messages[1].tool_calls %}<{{ " + printed + " }}>{% endfor %}"
    encoder, call = tokenizer.Tokenizer(calling), {"function": {"name": "stock", "arguments": '{"part":30}'}}
    document = {"messages": [TURNS[0], {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": None}
    ((window, _), *_) = Packer(encoder, 40).windows([document] * 40)
    assert encoder.decode(window).startswith(f"<{expected}>")


def test_a_dataset_script_is_named_as_the_cause(here):
    (here / "old").mkdir()
    (here / "old/old.py").write_text("")
    with pytest.raises(QuantmillError, match=r"made by a script.*`path`$"):
        list(sampler.draw(Corpus.model_validate({"sources": [{"dataset": "old"}]}), {}, {}))


def chats(here, count, lines, system=""):
    start = [{"role": "system", "content": system}] * bool(system)
    asked = [tiny.prose(100 + number, lines) for number in range(count)]
    rows = [[*start, {"role": "user", "content": text}, TURNS[1]] for text in asked]
    return {"path": jsonl(here / "chats.jsonl", rows)}, asked


@pytest.mark.parametrize("system_lines", [6, 20])
def test_windows_spread_over_conversations_that_share_a_long_system_prompt(here, with_bos, system_lines):
    source, asked = chats(here, 60, 60, system := tiny.prose(7, system_lines))
    assert len(with_bos.text(system)) > 64
    built, _, groups = windows(here, with_bos, source, length=128)
    starts = [{text for text in asked if text[:150] in window.text} for window in built[1:]]
    assert len(set.union(*starts)) == 7 and groups is None


def test_few_long_conversations_give_windows_in_turn_and_count_as_few(here, with_bos):
    source, asked = chats(here, 4, 100)
    built, _, groups = windows(here, with_bos, source, samples=12)
    assert sorted(Counter(groups).values()) == [3] * 4
    middles = [window.text[len(window.text) // 2 :][:30] for window in built]
    assert (
        len({(group, next(t for t in asked if middle in t)) for group, middle in zip(groups, middles, strict=True)})
        == 4
    )


def test_there_is_a_long_conversation_for_each_window(here, with_bos):
    assert windows(here, with_bos, chats(here, 30, 100)[0], samples=24, length=16).groups is None


def test_the_passages_of_one_row_are_one_document(here, with_bos):
    source = {"path": jsonl(here / "a.jsonl", [tiny.prose(seed, 100) for seed in (1, 2)])}
    assert set(windows(here, with_bos, source).groups) == {0, 1}


def test_conversations_that_differ_only_in_their_calls_are_no_duplicates(here):
    rows = [[TURNS[0], {"role": "assistant", "tool_calls": [{"name": name}]}] for name in "aab"]
    corpus = Corpus.model_validate({"sources": [{"path": jsonl(here / "a.jsonl", rows)}]})
    assert len(list(sampler.draw(corpus, {}, {}))) == 2


def test_what_the_template_passes_over_is_named(here, without_bos):
    reply = {"role": "assistant", "content": "", "reasoning": "Look it up", "tool_calls": [{"name": "w"}]}
    rows = [{"messages": [{"role": "user", "content": tiny.prose(seed, 9)}, reply]} for seed in range(8)]
    (warning,) = windows(here, without_bos, {"path": jsonl(here / "a.jsonl", rows)}).warnings
    assert warning.endswith("the chat template leaves out reasoning (8)")


def test_a_template_without_tools_gets_calls_and_results_as_text(with_bos):
    calling = {"role": "assistant", "content": "", "tool_calls": [{"name": "sky"}]}
    results = [{"role": "tool", "content": text} for text in ("rain", "hot")]
    tokens, dropped = chat_text.encode(
        with_bos, {"messages": [TURNS[0], calling, *results], "tools": [{"name": "sky"}]}
    )
    assert tokens == with_bos.conversation(
        [TURNS[0], {"role": "assistant", "content": '{"name": "sky"}'}, {"role": "user", "content": "rain\nhot"}]
    )
    assert dropped == {"the list of tools"}


@pytest.mark.parametrize(
    ("printed", "expected", "dropped"),
    [
        ("{{ turn.thinking }}{{ turn.content | tojson }}", '"Be brief""Hello"Hm"Hi"', set()),
        ("{{ turn.content if turn.role != 'system' }}", "Be brief\n\nHelloHi", {"reasoning"}),
        (
            "{{ raise_exception('no') if turn.role == 'system' else turn.content }}",
            "Be brief\n\nHelloHi",
            {"reasoning"},
        ),
        ("{{ turn.reasoning_content or turn.content }}", "Be briefHelloHm", {'text of the role "assistant"'}),
    ],
)
def test_a_template_gets_all_that_it_can_print(bpe, printed, expected, dropped):
    own = transformers.AutoTokenizer.from_pretrained(bpe)
    own.chat_template = "{% for turn in messages %}" + printed + "{% endfor %}"
    turns = [{"role": "system", "content": "Be brief"}, TURNS[0], TURNS[1] | {"reasoning_content": "Hm"}]
    tokens, found = chat_text.encode(encoder := tokenizer.Tokenizer(own), {"messages": turns, "tools": None})
    assert (encoder.decode(tokens), found) == (expected, dropped)
