import csv
import gzip
import json
import re
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers

from quantmill.config.models import Corpus, Source
from quantmill.corpus import build, builtin, generate, local, overlap, prompts, sampling
from quantmill.errors import QuantmillError
from quantmill.model import tokenizer
from quantmill.runtimes.llamacpp.runtime import open_runtime
from support import tiny

TEXTS = ['One, with a "quote"; and more.', "Two\nlines, naïve 日本語"]
TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
SHAREGPT = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]


@pytest.fixture(scope="module")
def with_bos(llama):
    return tokenizer.load(tiny.pinned(llama), "tiny")


@pytest.fixture(scope="module")
def without_bos(tmp_path_factory, bpe):
    return tokenizer.load(tiny.pinned(tiny.model(tmp_path_factory.mktemp("chat") / "m", bpe)), "tiny")


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read(path, **options):
    return list(local.read(Source(path=str(path), **options), 1000))


def windows(here, encoder, *sources, samples=8, length=64, seed=0):
    corpus = Corpus.model_validate({"sources": list(sources), "samples": samples, "length": length, "seed": seed})
    sampling.save(sampling.draw(corpus, {}), here / "documents.jsonl")
    return build.build("c", corpus, length, here / "documents.jsonl", encoder, None)


def test_every_file_format_gives_the_same_documents(here):
    rows = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
    jsonl(here / "a.jsonl", rows)
    (here / "a.json").write_text(json.dumps(rows, indent=1), encoding="utf-16")
    (here / "a.jsonl.gz").write_bytes(gzip.compress((here / "a.jsonl").read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), here / "a.parquet")
    for name, delimiter, title in [("a.csv", ",", ""), ("b.csv", ";", "\ufeffExport\r\n\r\n"), ("a.tsv", "\t", "")]:
        with (here / name).open("w", newline="", encoding="utf-8") as file:
            file.write(title)
            csv.writer(file, delimiter=delimiter).writerows([["id", "Text"], *enumerate(TEXTS), []])
    (here / "c.csv").write_text('id, text\n0, "One, with a ""quote""; and more."\n1, "' + TEXTS[1] + '"', "utf-8")
    for path in here.iterdir():
        assert read(path) == [{"text": text} for text in TEXTS], path
    assert len(read(here)) == 8 * len(TEXTS)
    assert read(here / "a.csv", min_chars=25) == [{"text": TEXTS[0]}]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", b"caf\xc3\xa9 caf\xe9", {}, "a.txt is not UTF-8"),
        ("a.txt", b"ab\0cd", {}, "a.txt is binary"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', {}, "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", b'{"body": "a", "id": 1}', {}, "set `field` to one of body, id"),
        ("a.jsonl", b'{"body": "a"}', {"field": "bdy"}, 'no field "bdy"; did you mean body?'),
        ("a.jsonl", b'{"text": 3}', {}, "line 1: found int"),
        ("a.jsonl", b'{"messages": [{"text": "a"}]}', {}, 'a turn needs "role"'),
        ("a.csv", b"id,text\n1,a,b\n", {}, "a.csv, line 2: more cells"),
        ("a.parquet", b"PAR1", {}, "not a whole Parquet file"),
    ],
)
def test_a_bad_file_is_explained(here, name, content, options, message):
    (here / name).write_bytes(content)
    with pytest.raises(QuantmillError, match=re.escape(message)):
        read(name, **options)


def test_both_conversation_forms_read_alike(here):
    jsonl(here / "a.jsonl", [{"messages": TURNS}, {"conversations": SHAREGPT, "tools": "[]"}, TURNS])
    assert read(here / "a.jsonl") == [{"messages": TURNS, "tools": None}] * 3


def test_a_mix_follows_its_weights_and_its_seed(here, with_bos):
    for name in "ab":
        (here / name).write_text(tiny.prose(name, 400))
    sources = {"path": "a", "weight": 3}, {"path": "b"}
    built, _ = windows(here, with_bos, *sources)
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
    built, _ = windows(here, with_bos, conversations(here), {"path": "html.txt"})
    assert all(window.tokens[0] == 1 and window.tokens.count(1) == 1 for window in built)
    assert built[0].text.startswith("[user] ") and "[assistant] Hi</s>" in built[0].text


def test_a_template_keeps_a_bos_that_it_uses_as_a_marker(here, without_bos):
    text = windows(here, without_bos, conversations(here))[0][0].text
    assert text.startswith("<|im_start|>system\nYou are") and "<|im_start|>user\n" in text


def test_conversations_that_the_template_rejects_are_reported(here, with_bos):
    rejected = [[{"role": "tool", "content": str(number)}] for number in range(60)]
    _, warnings = windows(here, with_bos, conversations(here, *rejected))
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


def test_a_larger_corpus_costs_no_more_memory(here):
    def peak(sentences):
        (here / "big.txt").write_text(tiny.prose(0, sentences))
        corpus = Corpus.model_validate({"sources": [{"path": "big.txt"}], "samples": 8, "length": 128})
        tracemalloc.start()
        assert list(sampling.draw(corpus, {}))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(50_000) < 1.2 * peak(5_000)


def test_a_dataset_slice_is_streamed(here):
    (here / "data").mkdir()
    jsonl(here / "data/train.jsonl", [{"id": number, "body": f"row {number}"} for number in range(50)])
    corpus = Corpus.model_validate({"sources": [{"dataset": "data", "split": "train[10:13]", "field": "body"}]})
    assert {document["text"] for _, document in sampling.draw(corpus, {})} == {"row 10", "row 11", "row 12"}


def test_the_builtin_splits_share_no_text():
    def long_lines(split):
        texts = [document["text"] for kind in ("code", "docs") for document in builtin.read(kind, split, 4000)]
        return {line.strip() for text in texts for line in text.splitlines() if len(line.strip()) > 60}

    train, test = long_lines("train"), long_lines("test")
    assert len(test) > 2000 and len(train & test) < 0.02 * len(test)
    random = np.random.default_rng(0)
    assert not set(prompts.ordered("train", random)) & set(prompts.ordered("test", random))


def test_overlap_counts_shared_text_but_not_the_chat_template(here, without_bos):
    def share(evaluation, calibration):
        return overlap.shared_share(evaluation, calibration, without_bos.template_tokens())

    text = without_bos.text(tiny.prose(4, 100))
    assert share([text[:100], text[500:600]], [text[7:107], text[300:400]]) == pytest.approx(93 / 200)
    indent = text[:1] * 40
    assert share([text[:50] + indent], [indent + text[300:400]]) == 0
    chats = [window.tokens for window in windows(here, without_bos, conversations(here))[0]]
    assert share(chats[:4], chats[4:]) == 0


def test_generated_windows_are_seeded_and_follow_the_model(engine, llama_gguf, with_bos):
    with open_runtime(engine, llama_gguf, length=96, sequences=4) as runtime:

        def generated(seed, ends=()):
            random = np.random.default_rng(seed)
            return list(generate.windows(runtime, with_bos, ends, split="train", count=4, length=96, random=random))

        first = generated(0)
        assert first == generated(0) != generated(1)
        for window in first:
            assert len(window) == 96 and window[0] == 1 and window.count(1) == 1
        # Decoded alone, a sequence gives the logits that it had in the batch.
        runtime.reset()
        together = [runtime.advance(tokens) for tokens in zip(*first, strict=True)][-1]
        assert np.allclose(together[2], next(runtime.logits(first[2]))[-1], atol=0.1)
        # If every token ends the turn, a window is nothing but prompts.
        texts = [with_bos.decode(window) for window in generated(0, ends=range(1024))]
        starts = [prompt.text[:12] for prompt in prompts.ordered("train", np.random.default_rng(0))]
        assert sum(start in text for start in starts for text in texts) > 4
