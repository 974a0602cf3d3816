"""Task names, task YAMLs and local data."""

import csv
import json
from pathlib import Path

import pytest

from quantmill.config import reading
from quantmill.config.accuracy import Task
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks import index, local
from quantmill.plan import pinning
from support import items

ITEM = {"query": "Baking: A man stirs. he", "choices": ["pours it.", "flies."], "gold": 1}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("arc_esay", "did you mean arc_easy"),
        ("humaneval", "execute_code"),
        ({"name": "piqa", "data": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"name": "piqa", "data": {"tran": "broken.yaml"}}, 'no split "tran".*train'),
        ({"name": "mine", "include": "broken.yaml"}, "broken.yaml.*correct the file"),
    ],
)
def test_a_bad_task_is_refused_before_any_job(llama, here, task, message):
    (here / "broken.yaml").write_text("task: [mine")
    config = reading.parse({"models": [str(llama)], "evaluate": {"tasks": [task]}})
    with pytest.raises(QuantmillError, match=rf"evaluate.tasks\[0\].*{message}"):
        pinning.resolve(config, Path("a.lock.json"))


def test_a_group_knows_its_members_datasets():
    found = index.define(Task(name="mmlu_pro"))
    assert found.hub_datasets == {"TIGER-Lab/MMLU-Pro": "main"} and found.generates and not found.executes
    assert index.define(Task(name="humaneval")).hub_datasets == {}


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
