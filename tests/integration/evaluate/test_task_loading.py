"""lm-eval builds tasks on the data that one job fetched, and is left as it was."""

import ast
import csv
import json
import shutil
import sys
from pathlib import Path

import datasets
import huggingface_hub.constants
import pytest

from quantmill.config import config_file
from quantmill.config.accuracy import Task
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks import data, index, local, survey, task_loader
from quantmill.plan import resolver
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
    return task_loader.load(task, definition, data.fetching(task, definition, commits or {}, Path("fetched")))


def offline(task):
    return task_loader.load(task, index.define(task), data.fetched(Path("fetched")))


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
    config = config_file.parse({"models": [str(llama)], "evaluate": {"tasks": [task]}})
    with pytest.raises(QuantmillError, match=rf"evaluate.tasks\[0\].*{message}"):
        resolver.resolve(config, Path("a.lock.json"))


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


def test_a_csv_s_answer_is_a_choice_or_counts_them(here):
    task = own_task(QUIZ | {"task": "own", "doc_to_choice": "picks"}, data="a.csv")
    cases = [("['a', 'b']", "1", 1), ("['a', 'b']", "1.0", 1), ("['1', '2']", "2", "2"), ("['a', 'b']", "b", "b")]
    for picks, gold, expected in [*cases, ("['True', 'False']", "True", "True")]:
        (here / "a.csv").write_text(f'Query,picks,gold\nQ,"{picks}",{gold}\n')
        member = fetch(task).tasks["own"]
        assert member.eval_docs[0] == {"query": "Q", "picks": ast.literal_eval(picks), "gold": expected}


@pytest.mark.parametrize(
    ("choices", "golds", "message"),
    [
        ("['a', 'b']", "aB", "answer 'B' of item 2 of own is neither"),
        ("['a', 'b']", "12", "answer 2 of item 2 of own is neither"),
        ("['a', 'b']", "01O", "line 4: \"gold\" is 'O'"),
        ("['1', '0']", "10", '"gold" may hold the right choice itself, or count'),
    ],
)
def test_a_csv_s_answer_in_doubt_is_refused(here, choices, golds, message):
    (here / "a.csv").write_text("query,choices,gold\n" + "".join(f'Q,"{choices}",{gold}\n' for gold in golds))
    with pytest.raises(QuantmillError, match=message):
        fetch(own_task(QUIZ | {"task": "own"}, data="a.csv"))


YES_NO = {"doc_to_choice": ["no", "yes"]}
WRITTEN = {"output_type": "generate_until", "doc_to_choice": None, "metric_list": [{"metric": "exact_match"}]}


@pytest.mark.parametrize(
    ("keys", "values"),
    [
        (YES_NO | {"doc_to_target": "{{1 if x else 0}}"}, [True, False]),
        (YES_NO | {"doc_to_target": "x"}, [True, False]),
        (YES_NO | {"doc_to_target": "{{0 if x == 0 else 1}}"}, [0, 1, 2]),
        (YES_NO | {"doc_to_target": "{{0 if x == '0' else 1}}"}, ["0", "1", "2"]),
        (YES_NO | {"doc_to_target": "{{0 if x == 'true' else 1}}"}, ["true", "false"]),
        (YES_NO | {"doc_to_target": "{{1 if x > 0.5 else 0}}"}, [0.25, 1.0, -3e-05]),
        (YES_NO | {"doc_to_target": "{{1 if x is none else 0}}"}, [3, None, 0]),
        ({"doc_to_text": "{{query}}{% if x is not none %} Hint: {{x}}{% endif %}"}, ["a", None]),
        ({"doc_to_text": "{{query}} {{x}}"}, ["a", "", "NA"]),
        ({"doc_to_text": "{{query}} {{x}}"}, ["007", "1.10", "1e5", "+4"]),
        ({"doc_to_text": "{{query}} {{x * 2}}"}, [3, 4]),
        ({"doc_to_text": "{{x | join(' and ')}}"}, [["a", "b"], []]),
        ({"doc_to_choice": "{{x.text}}"}, [{"text": ["a", "b"]}, {"text": ["c", "d"]}]),
        ({"doc_to_choice": "{{[x, 'none']}}"}, ["12", "3.5"]),
        ({"doc_to_text": "x"}, ["12", "13"]),
        (WRITTEN | {"doc_to_target": "x"}, ["042", "7"]),
        (WRITTEN | {"doc_to_target": "x"}, ["[1, 2]", "[3]"]),
        (WRITTEN | {"doc_to_target": "x"}, [["Oslo", "Christiania"], ["Rome"]]),
    ],
)
def test_a_table_gives_the_prompts_and_answers_of_the_same_items_in_jsonl(here, keys, values):
    rows = [{"query": f"Q{at}", "choices": ["a", "b"], "gold": at % 2, "x": value} for at, value in enumerate(values)]
    items.write(here / "a.jsonl", rows)
    with (here / "a.csv").open("w", newline="") as file:
        cells = ([json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])
    config = QUIZ | {"task": "own"} | keys
    expected = fetch(own_task(config, data="a.jsonl")).digest()
    assert fetch(own_task(config, data="a.csv")).digest() == expected
    named = {"dataset_path": "csv", "dataset_kwargs": {"data_files": {"test": "a.csv"}}}
    assert fetch(own_task(config | named)).digest() == expected


def test_a_number_is_read_as_a_spreadsheet_writes_it_or_its_cell_is_named(here):
    task = own_task(QUIZ | YES_NO | {"task": "own", "doc_to_target": "{{1 if x > 1 else 0}}"}, data="a.csv")
    (here / "a.csv").write_text("query;x\nA;0,250\nB;1,5\nC;2E+01\n")
    assert list(fetch(task).tasks["own"].eval_docs["x"]) == [0.25, 1.5, 20]
    for cell in ("1,200", "", "#DIV/0!"):
        (here / "a.csv").write_text(f"query;x\nA;0,5\nB;{cell}\nC;2\n")
        with pytest.raises(QuantmillError, match=f"line 3: \"x\" is '{cell}'"):
            fetch(task)


def test_the_name_of_a_missing_column_is_not_taken_for_the_prompt(here):
    files = {"data_files": {"test": items.write(here / "a.jsonl", items.choices(2))}}
    with pytest.raises(QuantmillError, match='no column "querry"; did you mean query'):
        fetch(own_task(QUIZ | {"task": "own", "doc_to_text": "querry", "dataset_kwargs": files}))


def test_a_column_that_only_the_task_s_python_compares_gets_its_type(here):
    (here / "helper.py").write_text(
        "def score(doc, results):\n    return {'acc': float(int(results[0]) == doc['x'])}\n"
    )
    config = json.dumps(QUIZ | WRITTEN | {"task": "own", "doc_to_target": "{{x}}"})
    (here / "a.csv").write_text("query,x\nA,1\nB,2\n")
    loaded = fetch(own_task(config[:-1] + ", process_results: !function helper.score }", data="a.csv"))
    assert list(loaded.tasks["own"].eval_docs["x"]) == [1, 2]


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("Details,,Values\nquery,choices,gold\n", "line 2: .* a header of two rows"),
        ("", 'needs the column "answerKey".*add a header'),
        ("ask,choices,answerKey\n", 'needs the column "question", and a.csv has answerKey, ask, choices'),
    ],
)
def test_a_table_without_the_task_s_columns_is_refused_by_the_plan(here, head, message):
    (here / "a.csv").write_text(head + 'Why?,"[""a"", ""b""]",1\n' * 2 + 'How?,"[""a"", ""b""]",0\n')
    task = Task(name="arc_easy", data="a.csv")
    with pytest.raises(QuantmillError, match=message):
        local.check_items(task, index.define(task))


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
    assert [local.count_items(task) for task in [*tasks, Task(name="humaneval")]] == [8, 8, 5, None, 164]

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
        loaded = task_loader.load(task, index.define(task), data.fetched(spec.link.artifact))
        assert loaded.digest() == spec.link.load(TaskDataResult).sha256
