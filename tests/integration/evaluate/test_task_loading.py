"""lm-eval builds tasks on the data that one job fetched, and is left as it was."""

import json
import shutil
import sys
from pathlib import Path

import datasets
import huggingface_hub.constants
import pytest

from quantmill.config import reading
from quantmill.config.accuracy import Task
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks import counting, data, index, loading, survey
from quantmill.plan import pinning
from quantmill.records.accuracy import TaskDataResult
from quantmill.resources.workloads import Workloads
from quantmill.workflow import lifecycle
from support import items, release

QUIZ = {"dataset_path": "json", "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "query"}
QUIZ |= {"doc_to_choice": "choices", "doc_to_target": "gold", "metric_list": [{"metric": "acc"}]}


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    """Read a test's own YAMLs without starting an interpreter, and undo the offline mode of `data.fetched`."""
    surveyed = index._surveyed

    def own(include):
        found = survey.survey(Path(include).absolute())
        return found["entries"], found["broken"]

    monkeypatch.setattr(index, "_surveyed", lambda include: own(include) if include else surveyed(None))
    for module in (datasets.config, huggingface_hub.constants):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", module.HF_HUB_OFFLINE)


def own_task(config, **keys):
    Path("own.yaml").write_text(config if isinstance(config, str) else json.dumps(config))
    return Task(name="own", include="own.yaml", **keys)


def fetch(task, commits=None):
    shutil.rmtree("fetched", ignore_errors=True)
    definition = index.define(task)
    return loading.load(task, definition, data.fetching(task, definition, commits or {}, Path("fetched")))


def offline(task):
    return loading.load(task, index.define(task), data.fetched(Path("fetched")))


def prompts(loaded):
    return {name: [request.args for request in loaded.requests(name)] for name in loaded.tasks}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("arc_esay", "did you mean arc_easy"),
        ("humaneval", "execute_code"),
        ({"name": "piqa", "data": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"name": "piqa", "data": {"tran": "broken.yaml"}}, 'no split "tran".*train'),
        ({"name": "mine", "include": "broken.yaml"}, "broken.yaml, line 1.*correct the YAML"),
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_task_definition_gives_the_same_prompts_however_it_is_saved(here, encoding):
    (here / "items.jsonl").write_text('{"question": "One?", "answer": "1"}\n')
    template = """dataset_path: json
dataset_kwargs: {data_files: {test: items.jsonl}}
test_split:\ttest
output_type: loglikelihood
description: Un café\xa0;\tou
doc_to_text: " un thé:\t{{question}}"
doc_to_target: !function helper.target
"""
    (here / "template").write_bytes(template.replace("\n", "\r\n").encode(encoding))
    (here / "helper.py").write_text("def target(item):\n    return item['answer']\n")
    task = own_task("task: own\ninclude: template\n")
    assert str(here / "helper.py") in index.define(task).all("code_files")
    assert prompts(fetch(task)) == {"own": [("Un café\xa0;\tou un thé:\tOne?", "1")]}


def test_a_group_s_own_members_and_a_task_s_own_loader_run_without_their_sources(here):
    items.write(here / "a.jsonl", items.choices(2))
    (here / "helper.py").write_text(
        "import datasets\ndef load(**_):\n    return datasets.load_dataset('json', data_files={'test': 'a.jsonl'})\n"
    )
    inline = json.dumps(QUIZ | {"task": "plain", "dataset_kwargs": {"data_files": {"test": "a.jsonl"}}})
    custom = json.dumps(QUIZ | {"task": "custom"})[:-1] + ", custom_dataset: !function helper.load }"
    task, load_dataset = (
        own_task(f"group: own\ntask: [{inline}, {{group: inner, task: [{custom}]}}]"),
        datasets.load_dataset,
    )
    before = prompts(fetch(task))
    (here / "a.jsonl").unlink()
    assert prompts(offline(task)) == before and datasets.load_dataset is load_dataset
    assert {name: len(found) for name, found in before.items()} == {"own::plain": 8, "own::inner::custom": 8}


def test_a_code_task_is_built_without_its_runner(here):
    items.write(here / "a.jsonl", [{"text": "Add.", "code": "", "test_list": ["assert 1"] * 3}])
    before = sys.modules.get("evaluate")
    ((prompt, _),) = prompts(fetch(Task(name="mbpp", data="a.jsonl")))["mbpp"]
    assert prompt.count("[BEGIN]") == 4 and sys.modules.get("evaluate") is before


def test_a_task_that_is_defined_with_no_examples_gets_none(here):
    items.write(here / "a.jsonl", items.choices(4))
    for own, expected in [({"num_fewshot": 0}, 0), ({"num_fewshot": 1}, 2), ({}, 2)]:
        loaded = fetch(own_task(QUIZ | {"task": "own"} | own, data="a.jsonl", num_fewshot=2))
        assert prompts(loaded)["own"][0][0].count("Question: ") == 1 + expected
        assert ("`num_fewshot` is ignored" in loaded.warnings[0]) == (expected == 0)


def test_each_split_takes_its_own_list_of_one_file(here):
    (here / "a.json").write_text(json.dumps({"train": items.choices(3, "Train: "), "test": items.choices(2, "Test: ")}))
    loaded = fetch(own_task(QUIZ | {"task": "own", "training_split": "train"}, data="a.json", num_fewshot=1))
    assert len(found := prompts(loaded)["own"]) == 8 and not loaded.warnings
    assert all(prompt.startswith("Train: ") and "Test: " in prompt for prompt, _ in found)


def test_a_csv_s_lists_and_numbers_are_choices_and_answers(here):
    task = own_task(QUIZ | {"task": "own", "doc_to_choice": "picks"}, data="a.csv")
    for picks, gold, expected in [("['a', 'b']", "1", 1), ("['1', '2']", "1", "1"), ("['a', 'b']", "b", "b")]:
        (here / "a.csv").write_text(f'query,picks,gold\nQ,"{picks}",{gold}\n')
        member = fetch(task).tasks["own"]
        assert member.doc_to_target(member.eval_docs[0]) == expected and len(member.eval_docs[0]["picks"]) == 2
    (here / "a.csv").write_text("query,picks,gold\nQ,\"['a', 'b']\",a\nQ,\"['a', 'b']\",B\n")
    with pytest.raises(QuantmillError, match="answer 'B' of item 2 of own is neither"):
        fetch(task)


def test_files_on_the_hub_are_read_at_the_locked_commit(here, monkeypatch):
    assert index.define(Task(name="arithmetic_2da")).hub_datasets == {"EleutherAI/arithmetic": "main"}
    named = {
        "test": "hf://datasets/me/quiz/a.jsonl",
        "train": ["https://huggingface.co/datasets/me/old/resolve/v1/b.jsonl"],
    }
    task = own_task(QUIZ | {"task": "own", "dataset_kwargs": {"data_files": named}})
    assert index.define(task).hub_datasets == {"me/old": "v1", "me/quiz": "main"}
    asked, found = [], datasets.DatasetDict(test=datasets.Dataset.from_list(items.choices(1)))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, data_files: asked.append(data_files) or found)
    fetch(task, {"me/quiz": "abc", "me/old": "def"})
    assert asked == [{"test": "hf://datasets/me/quiz@abc/a.jsonl", "train": ["hf://datasets/me/old@def/b.jsonl"]}]


def test_a_task_s_own_loader_does_not_read_past_the_lock(here, monkeypatch):
    monkeypatch.setattr(data.hub, "dataset_commit", lambda *_: "new")
    task = own_task("{task: own, dataset_path: me/quiz, test_split: test, custom_dataset: !function builtins.dict }")
    with pytest.raises(QuantmillError, match="the lock file has an older commit"):
        fetch(task, {"me/quiz": "old"})


def test_a_dataset_script_is_named_as_the_cause(here):
    (here / "old").mkdir()
    (here / "old/old.py").write_text("")
    with pytest.raises(QuantmillError, match=r"made by a script.*`data`$"):
        fetch(own_task(QUIZ | {"task": "own", "dataset_path": "old"}))


def test_local_items_are_counted_for_the_plan(here, llama):
    paths = {"test": items.write(here / "a.jsonl", items.choices(8)), "train": items.write(here / "b.jsonl", [{}] * 50)}
    own = own_task(QUIZ | {"task": "own", "dataset_kwargs": {"data_files": paths}})
    tasks = [own, Task(name="arc_easy", data=paths), Task(name="arc_easy", data=paths, limit=5), Task(name="arc_easy")]
    assert [counting.local_items(task) for task in [*tasks, Task(name="humaneval")]] == [8, 8, 5, None, 164]

    def seconds(**keys):
        evaluate = {"tasks": [{"name": "arc_easy", "data": "a.jsonl", **keys}]}
        manifest = lifecycle.make_plan([], {"models": [str(llama)], "evaluate": evaluate}, planning=True)
        spec = next(spec for spec in manifest.jobs if spec.step == "task")
        return spec.kind.cost(Workloads(manifest).of(spec, 1, gpu=False)).seconds

    (here / "config").mkdir()
    assert seconds(limit=4) < seconds(limit=8) == seconds() == seconds(limit=1000)


def test_the_first_release_s_fetched_data_gives_the_prompts_that_it_gave(here):
    release.unpack(here)
    jobs = [spec for spec in lifecycle.make_plan([Path("config.yaml")]).jobs if spec.step == "task_data"]
    assert len(jobs) == 2
    for spec in jobs:
        task = Task.model_validate(spec.settings["task"])
        loaded = loading.load(task, index.define(task), data.fetched(spec.link.artifact))
        assert loaded.digest() == spec.link.load(TaskDataResult).sha256
