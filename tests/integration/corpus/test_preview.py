"""`quantmill plan` shows how each source is read."""

import json

import pytest

from quantmill.cli import commands
from quantmill.corpus import preview
from quantmill.errors import QuantmillError
from quantmill.records.jobs import Spec


def described(*sources, commits=None):
    settings = {"corpus": {"sources": list(sources)}, "commits": commits or {}}
    return preview.describe([Spec(step="documents", version=1, key={"corpus": "c"}, settings=settings, parents={})])


def test_the_field_the_counts_and_the_first_document_are_shown(here):
    (here / "a.csv").write_text("id,question,answer\n1,Hi,\n2,Why?,Because.\n3,How?,Like this.\n")
    (here / "b.txt").write_text("x" * 100)
    sources = {"path": "a.csv", "min_chars": 5}, {"path": "b.txt"}, {"dataset": "a/b"}, {"builtin": "code"}
    assert described(*sources, commits={"2": "abc"}).strip().splitlines() == [
        "Sources:",
        "- c: a.csv",
        "    Field: question + answer",
        "    Taken: 2 rows, with 1 left out as empty or shorter than min_chars.",
        "    First: [user] Why? [assistant] Because.",
        "- c: b.txt",
        "    Field: none, as it is plain text",
        "    Taken: 1 passage, with 0 left out as empty or shorter than min_chars.",
        f"    First: {'x' * 80}...",
        "- c: a/b",
        "    It is on the Hub, and is not read before the run.",
    ]
    assert described({"builtin": "code"}) == ""


def test_control_characters_are_spelt_out(here):
    (here / "a.jsonl").write_text(json.dumps({"\x1b[2J": "é\x1b]0;x\x07\x9b\u202e\nb"}))
    shown = described({"path": "a.jsonl"})
    assert r"Field: \x1b[2j" in shown and r"First: é\x1b]0;x\x07\x9b\u202e\nb" in shown


def test_only_the_start_of_a_long_file_is_read(here, monkeypatch):
    (here / "a.jsonl").write_text('"a"\n' * 10 + "broken")
    with pytest.raises(QuantmillError, match="line 11"):
        described({"path": "a.jsonl"})
    monkeypatch.setattr(preview, "_MOST_ROWS", 5)
    assert "5 rows, with 0 left out as empty or shorter than min_chars. Only the start" in described(
        {"path": "a.jsonl"}
    )


def test_the_plan_starts_with_its_sources(here, llama, capsys):
    (here / "a.jsonl").write_text('{"text": "Hello"}')
    config = {"models": [str(llama)], "corpora": {"c": {"sources": [{"path": "a.jsonl"}]}}, "calibration": "c"}
    (here / "c.yaml").write_text(json.dumps(config))
    commands.plan(["c.yaml"], 2)
    assert capsys.readouterr().out.startswith("Sources:\n- c: a.jsonl\n    Field: text\n")
