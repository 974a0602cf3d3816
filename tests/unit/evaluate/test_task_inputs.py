"""A task's YAML and its local items are read as their author meant, or refused."""

import csv
import json

import pytest

from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks import local, survey
from support import items

ITEM = {"query": "Baking: A man stirs. he", "choices": ["pours it.", "flies."], "gold": 1}


def adapted(path, dataset):
    return local.adapt(local.read(str(path)), dataset, None, several=False)


def test_plain_choices_take_the_columns_of_their_dataset(tmp_path):
    path = items.write(tmp_path / "a.jsonl", [ITEM | {"gold": 1.0}])
    assert adapted(path, "Rowan/hellaswag") == [
        {"activity_label": "Baking", "ctx_a": "A man stirs.", "ctx_b": "he", "endings": ITEM["choices"], "label": "1"}
    ]
    (arc,) = adapted(items.write(tmp_path / "b.jsonl", [ITEM | {"query": "Question: Why?"}]), "allenai/ai2_arc")
    assert arc == {"question": "Why?", "choices": {"text": ITEM["choices"], "label": ["A", "B"]}, "answerKey": "B"}
    assert adapted(items.write(tmp_path / "c.jsonl", [arc]), "allenai/ai2_arc") == [arc]


def test_plain_choices_may_come_from_a_spreadsheet(tmp_path):
    (tmp_path / "a.csv").write_text('Query,CHOICES,Gold\nWhy?,"[""a"", ""b""]",1E+00\n')
    (arc,) = adapted(tmp_path / "a.csv", "allenai/ai2_arc")
    assert arc == {"question": "Why?", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"}


def test_a_spreadsheet_gives_the_same_items(tmp_path):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], [" "], *(row.values() for row in items.sums(3))])
    assert adapted(tmp_path / "a.csv", "openai/gsm8k") == items.sums(3)


@pytest.mark.parametrize(
    ("last", "message"),
    [(ITEM | {"gold": 2}, "from 0 to 1, and is 2"), ({"query": "a", "gold": 0}, 'lacks "choices"'), ([], "columns")],
)
def test_a_bad_item_is_named(tmp_path, last, message):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [ITEM, ITEM, last])))
    with pytest.raises(QuantmillError, match=f"a.jsonl.*3.*{message}"):
        adapted(tmp_path / "a.jsonl", "allenai/ai2_arc")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", '{"train": [{"q": "tr"}], "test": [{"q": "te"}]}', [{"q": "te"}]),
        ("a.json", '{"examples": [{"q": "ex"}],\n"test": [{"q": "te"}]}', [{"q": "te"}]),
        ("a.json", '[{"role": "cook", "content": "a"}]', [{"role": "cook", "content": "a"}]),
        ("a.csv", 'choices,answer\n"[""a"",""b""]","[1]"\n', [{"choices": ["a", "b"], "answer": "[1]"}]),
        (
            "a.csv",
            ",choices,n\n0,\"['a', 'b']\",1\n1,['c' 'd'],2\n",
            [{"choices": ["a", "b"], "n": "1"}, {"choices": "['c' 'd']", "n": "2"}],
        ),
        (
            "a.csv",
            "answer,note\na,\ntext,x\nc,y\n",
            [{"answer": a, "note": n} for a, n in [("a", ""), ("text", "x"), ("c", "y")]],
        ),
    ],
)
def test_a_file_of_items_has_one_reading(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert adapted(tmp_path / name, "mine") == expected


def test_a_row_of_totals_is_no_item(here):
    (here / "a.csv").write_text("question,answer,points\nOne?,1,2\nTwo?,2,3\nTotal,,5\n")
    with pytest.raises(QuantmillError, match='line 4: "answer" is empty'):
        local.read("a.csv")
    (here / "a.csv").write_text("question,answer\nOne?,1\nTwo?,2\nTotal,3\n")
    with pytest.raises(QuantmillError, match="line 4: this looks like the table's foot"):
        local.read("a.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"task: a\ntask: b\n", 'line 2: the key "task" is repeated'),
        (b"task: a\nb:\n\tc: 1\n", "line 3: a tab"),
        (b"task: a\nb: |\n\tc\n\t\td", "line 3: a tab"),
        (b"task: a\ninclude: t.yaml", "includes itself"),
        (b"task: a\nb: caf\xe9\n", "not UTF-8 text in line 2"),
        ("task: a".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_task_definition_in_doubt_is_refused(here, content, message):
    (here / "t.yaml").write_bytes(content)
    found = survey.survey(here / "t.yaml")
    assert not found["entries"] and message in found["broken"][0]
