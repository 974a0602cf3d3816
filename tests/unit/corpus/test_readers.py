"""Each file gives the documents that its author meant, or a message that names the cause."""

import bz2
import csv
import gzip
import json
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from quantmill.config.corpora import Corpus, CorpusSource
from quantmill.corpus import local, rows, sampler
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks import local as task_files
from quantmill.workflow import lifecycle

TEXTS = ['One, with a "quote"; and more.', "Two\nlines, naïve 日本語"]
WESTERN = ["The café’s naïve owner said “hello”.", "Prices – in €, of course; see the menu."]
TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
SHAREGPT = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
CHAT = ("Hello", "Hi")


def lines(*values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values)


def jsonl(path, values):
    path.write_text(lines(*values))


def cell(text):
    return '"' + text.replace('"', '""') + '"'


def read(path, **options):
    return list(local.read(CorpusSource(path=str(path), **options), 1000))


def contents(path, **options):
    """Return each document's text, or for a conversation the texts of its turns."""
    return [d.get("text") or tuple(turn["content"] for turn in d["messages"]) for d in read(path, **options)]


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
        ("a.txt", ("a\n" * 200_000 + "Příliš").encode("cp1250"), {}, "in line 200001; save it as UTF-8, or for a"),
        ("a.txt", "hello".encode("utf-32"), {}, "`encoding`"),
        ("a.json", '["a",\n"Příliš"]'.encode("cp1250"), {}, "not UTF-8 text in line 2"),
        ("a.json", b'[\n{"text": "a"},\n{"text": NaN}\n]', {}, "a.json, line 3: not valid JSON"),
        ("a.json", b'[\n"a",\n"b"\n', {}, "a.json, line 3: not valid JSON"),
        ("a.json", b'["\\ude00"]', {}, "a.json, line 1: not valid JSON"),
        ("a.json", b"[" * 1_000_000, {}, "nested too deeply"),
        ("a.jsonl", b"[" * 1_000_000, {}, "nested too deeply"),
        ("a.json", b'{"data": ["a"], "rows": ["b"]}', {}, "holds the lists data and rows"),
        ("a.csv", b"q,a\nWhat kind,text\nx,y\n", {}, "line 1 or 2 may be the header; name a column in `field`"),
        ("a.tsv", b"q\ta\nx\ty, text\nx\ty\n", {}, "line 1 or 2 may be the header"),
        ("a.csv", b"question,answer\nx,text\nx,y\n", {"field": "text"}, 'no field "text"'),
        ("a.csv", b"text,id,text\na,1,b\n", {}, 'line 1: two columns are named "text"'),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,b\n', {}, "line 3: a cell opens with a quote"),
        ("a.csv", b'messages\n"[{""role"": "\n', {}, 'line 2: the conversation in "messages" is not valid JSON'),
        ("a.tsv", b'id\ttext\n1\t"Hello," she said.\n', {}, "line 2: a cell opens with a quote"),
        ("a.tsv", b'id\ttext\n1\t"Open\n\n2\tshut"\n', {}, "line 2: a quoted cell holds lines that may be rows"),
        *(
            (name, b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 9\n", {}, "run `git lfs pull`")
            for name in ("a.txt", "a.csv", "a.parquet", "a.jsonl.gz")
        ),
        ("a.csv", b"Ships came\nNobody remembers\n", {}, "line 1: this may be the first row of a table without"),
        ("a.csv", b"apple\npear\n", {}, "without a header"),
        ("a.tsv", b"1\tShips\n2\tBoats\n", {}, "without a header"),
        ("a.csv", b"Where is the harbour?,North\nWhy?,Because\n", {}, "without a header"),
        ("a.parquet", b"PAR1", {}, "not a whole Parquet file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(here, name, content, options, message):
    (here / name).write_bytes(content)
    with pytest.raises(QuantmillError, match=re.escape(message)):
        read(name, **options)


def test_both_conversation_forms_read_alike(here):
    jsonl(here / "a.jsonl", [{"messages": TURNS}, {"conversations": SHAREGPT, "tools": "[]"}, TURNS])
    assert read(here / "a.jsonl") == [{"messages": TURNS, "tools": None}] * 3


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "question,answer\n2+2,4\nKind,text\n", {}, [("2+2", "4"), ("Kind", "text")]),
        ("a.csv", "question,answer\na,b\n   \nc,d\n", {}, [("a", "b"), ("c", "d")]),
        ("a.csv", "sentence\na; b\ntext\nc\nd\n", {"field": "sentence"}, ["a; b", "text", "c", "d"]),
        ("a.csv", "sentence\na; b\nc\nd\n", {}, ["a; b", "c", "d"]),
        ("a.csv", 'It opened in spring\nShips, too\n"A ""b"""\n', {}, ["It opened in spring", "Ships, too", 'A "b"']),
        ("a.csv", "港は春に開かれた。\n船が来た。\n", {}, ["港は春に開かれた。", "船が来た。"]),
        ("a.csv", "Review text\nShips came\n", {"field": "Review text"}, ["Ships came"]),
        ("a.csv", "sep=,\nsentence\nShips came\n", {}, ["Ships came"]),
        ("a.csv", "Exported,today\nid,text\n1,a\n", {"field": "text"}, ["a"]),
        ("a.csv", f"messages\n{cell(json.dumps(TURNS, indent=1))}\n[]\n", {}, [CHAT]),
        ("a.csv", f"messages,text\n{cell(repr(TURNS))},\n,a\n", {}, [CHAT, "a"]),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said.\n2\t"Open\n', {"quotes": False}, ['"Hi," she said.', '"Open']),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', {"quotes": True}, ["a\n2\tb"]),
        ("a.jsonl", lines({"messages": None, "text": "a"}, {"messages": TURNS, "text": None}), {}, ["a", CHAT]),
        ("a.jsonl", lines({"text": float("nan")}, {"text": "a", "score": float("nan")}), {}, ["a"]),
        ("a.jsonl", lines(*({"question": "q", "answer": n} for n in (6, 0, None))), {}, [("q", "6"), ("q", "0")]),
        ("a.jsonl", lines({"text": '[{"from": 1, "to": 2}]'}), {}, ['[{"from": 1, "to": 2}]']),
        ("a.jsonl", lines({"text": "a"}, {"text": "b"}, indent=2), {}, ["a", "b"]),
        ("a.jsonl", lines([{"text": "a"}, {"text": "b"}], indent=2), {}, ["a", "b"]),
        ("a.jsonl", lines("a") + "\ufeff" + lines("b"), {}, ["a", "b"]),
        ("a.json", lines({"items": [1], "text": "a"}, {"items": [2], "text": "b"}), {}, ["a", "b"]),
        ("a.json", lines({"items": [1], "text": "a"}, indent=2), {}, ["a"]),
        ("a.json", lines(TURNS, SHAREGPT), {}, [CHAT, CHAT]),
        ("a.json", lines(SHAREGPT, indent=2), {}, [CHAT]),
        ("a.json", lines([{"from": "ann", "body": "a"}, {"from": "bob", "body": "b"}]), {"field": "body"}, ["a", "b"]),
        ("a.json", lines(SHAREGPT), {"field": "value"}, [*CHAT]),
        ("a.json", lines({"version": 1, "data": ["a"]}), {}, ["a"]),
        ("a.json", lines({"test": ["a"], "train": ["b"]}), {}, ["b"]),
        ("a.json", lines({"data": ["a"] * 20_000, "rows": 20_000}), {}, ["a"] * 20_000),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_has_one_reading(here, name, content, options, expected):
    (here / name).write_text(content, "utf-8")
    assert contents(name, **options) == expected


def test_a_parquet_row_without_messages_gives_its_text(here):
    table = pyarrow.Table.from_pylist([{"messages": None, "text": "a"}, {"messages": TURNS, "text": None}])
    pyarrow.parquet.write_table(table, here / "a.parquet")
    assert contents("a.parquet") == ["a", CHAT]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Příliš žluťoučký kůň", "cp1250"), ("Iğdır'da şişe", "windows-1254"), ("日本語", "shift_jis"), ("é", "utf-32")],
)
def test_another_encoding_is_read_only_when_it_is_named(here, text, encoding):
    for name, content in [("a.txt", text), ("a.csv", f"text\n{text}"), ("a.json", f'["{text}"]')]:
        (here / name).write_bytes(content.encode(encoding))
        assert contents(name, encoding=encoding) == [text]
        with pytest.raises(QuantmillError, match="`encoding`"):
            read(name)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '"a"\n"%s"\n'), ("a.json", '["a",\n"%s"]'), ("a.csv", "text\n%s\n"), ("a.csv", 'text\n"%.900s\n%s"')],
)
def test_a_row_past_the_limit_is_refused_before_it_is_held(here, monkeypatch, name, form):
    monkeypatch.setattr(rows, "MOST_ROW_CHARS", 100_000)
    (here / name).write_text(form % (("x" * 90_000,) * form.count("%")))
    assert read(name)
    (here / name).write_text(form % (("x" * 5_000_000,) * form.count("%")))
    tracemalloc.start()
    with pytest.raises(QuantmillError, match=r"line [23]: a row has more than the limit"):
        read(name)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2_000_000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_and_tables_mean_the_same_however_they_are_saved(here, encoding):
    items = [{"id": str(number), "text": text} for number, text in enumerate(WESTERN)]
    saved = {
        "a.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in items),
        "b.json": json.dumps({"data": items, "version": 1}, ensure_ascii=False, indent="\t"),
        "c.csv": "Export of 2026;\n;\nid;text\n" + "".join(f'{row["id"]};"{row["text"]}"\n;\n' for row in items),
        "d.tsv": "id\ttext\n" + "".join(f"{row['id']}\t{row['text']}\n\n" for row in items),
    }
    for name, text in saved.items():
        (here / name).write_bytes(data := text.replace("\n", "\r\n").encode(encoding))
        (here / f"{name}.bz2").write_bytes(bz2.compress(data))
        assert [found["text"] for found in local.read(CorpusSource(path=f"{name}.bz2"), 1000)] == WESTERN
        assert [{key: row[key] for key in items[0]} for row in task_files.read(name)] == items


def test_instructions_are_conversations_and_a_folder_s_pictures_are_left_out(here):
    (here / "a.jsonl").write_text(json.dumps({"instruction": "Add.", "input": "1, 2", "output": "3"}))
    (here / "logo.png").write_bytes(b"\x89PNG\0\0")
    (found,) = local.read(CorpusSource(path="."), 1000)
    assert [turn["content"] for turn in found["messages"]] == ["Add.\n\n1, 2", "3"]
    assert [found.left_out for found in local.scan(CorpusSource(path="."), 1000)] == [set(), ["binary .png files"]]


@pytest.mark.parametrize("suffix", ["json", "csv", "txt"])
def test_a_corpus_five_times_larger_takes_no_more_memory(here, suffix):
    peaks = []
    for count in (300, 1500):
        texts = [f"{number} {'word' * 250}" for number in range(count)]
        forms = {"json": json.dumps(texts), "csv": "\n".join(["text", *texts]), "txt": " ".join(texts)}
        (here / f"a.{suffix}").write_text(forms[suffix])
        corpus = Corpus.model_validate({"sources": [{"path": f"a.{suffix}"}], "samples": 8, "length": 64})
        tracemalloc.start()
        assert list(sampler.draw(corpus, {}, {}))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(("content", "cause"), [(b"", "holds no text"), (b"\x7fELF\0\0", "is binary")])
def test_a_file_without_text_is_refused_with_what_is_needed(here, llama, content, cause):
    (here / "t.txt").write_bytes(content)
    corpora = {"c": {"sources": [{"path": "t.txt"}], "samples": 4, "length": 100}}
    with pytest.raises(QuantmillError, match=f"{cause}.*400 tokens, and it has 0"):
        lifecycle.make_plan([], {"models": [str(llama)], "corpora": corpora, "calibration": "c"})
