"""These tests run a project with tasks, generated code, long contexts, the chat check and gates."""

import csv
import json
import pickle
import shutil
import sqlite3
from contextlib import closing

import pytest

from support import items, standin_hub, tiny
from support.project import BIN, QuickProject

OWN_TASK = """
task: mine
dataset_path: me/quiz
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory, llama, pytestconfig):
    folder = tmp_path_factory.mktemp("runs") / "task run"
    tasks = [
        {"name": "arc_easy", "data": "my items.jsonl", "limit": 40, "num_fewshot": 1},
        {"name": "humaneval", "limit": 2, "max_tokens": 8, "chat_template": True},
        {"name": "mine", "include": "mine.yaml"},
    ]
    long = {"length": 512, "samples": 2, "depths": [0.5], "cache_types": ["f16", "q4_0"]}
    config = {
        "models": [{"source": str(llama), "name": "tiny"}],
        "corpora": {"mine": {"sources": [{"builtin": "code"}], "samples": 4, "length": 64}},
        "calibration": "mine",
        "variants": [{"method": "stock", "type": "Q2_K"}],
        "evaluate": {"divergence": [], "speed": False, "tasks": tasks, "execute_code": True, "long_context": long},
        "engine": {"path": pytestconfig.getoption("engine")},
    }
    with standin_hub.serve() as hub:
        project = QuickProject(folder, config, hub.environment(folder.parent))
        items.write(folder / "my items.jsonl", items.choices(50))
        (folder / "mine.yaml").write_text(OWN_TASK)
        rows = "".join(json.dumps({"text": tiny.prose(seed, 2)}) + "\n" for seed in range(3))
        project.commit = hub.push("me/quiz", {"test.jsonl": rows.encode()})
        project.run("--until", "task_data")
    shutil.rmtree(folder.parent / "hf")  # from here on there is neither a Hub nor a cache of it
    project.run()
    return project


@pytest.fixture
def project(first, tmp_path):
    return first.copy(tmp_path / "next run")


def items_of(project, variant, task):
    return json.loads((project.folder / project.rows[variant]["tasks"][task]["items"]).read_text())["items"]


def test_scores_are_paired_with_the_references(first):
    reference, variant = (row["tasks"] for row in first.rows.values())
    assert [row["status"] for row in first.rows.values()] == ["ok", "ok"]
    theirs, ours = ([item["score"] for item in items_of(first, name, "arc_easy")] for name in first.rows)
    arc = variant["arc_easy"]
    assert (arc["metric"], arc["n"], arc["score"], arc["chance"]) == ("acc_norm", 40, sum(ours) / 40, 0.25)
    assert arc["difference"]["flipped"] == sum(a != b for a, b in zip(ours, theirs, strict=True)) / 40 > 0
    assert arc["difference"]["mean"] == pytest.approx(arc["score"] - reference["arc_easy"]["score"])
    assert arc["difference"]["verdict"] == "no measurable difference" and reference["arc_easy"]["difference"] is None
    assert arc["at_chance"] and arc["bos_added"] and arc["protocol"] == reference["arc_easy"]["protocol"]
    assert "other items of the scored file" in first.catalog["warnings"][0]

    own = variant["mine"]
    assert (own["metric"], own["higher_is_better"], own["difference"]) == ("word_perplexity", False, None)
    assert own["rank"] == 1 + (own["score"] > reference["mine"]["score"])
    assert json.loads((first.folder / "my config.lock.json").read_text())["datasets"] == {"me/quiz@main": first.commit}

    assert (variant["humaneval"]["metric"], variant["humaneval"]["score"]) == ("pass@1", 0)
    assert all(item["outcomes"][0].startswith("failed: ") for item in items_of(first, "Q2_K", "humaneval"))

    with (first.folder / "results/catalog/catalog.csv").open() as file:
        assert float(list(csv.DictReader(file))[1]["tasks.arc_easy.score"]) == arc["score"]
    for name in ("README.md", "index.html"):
        assert f"{arc['score']:.1%} ± " in (first.folder / "results/catalog" / name).read_text()


def test_a_quantized_cache_has_a_measured_cost(first):
    (exact, rough), (variant, _) = (row["long_context"] for row in first.rows.values())
    assert exact["kld"] < 1e-4 < rough["kld"] and exact["kld"] < variant["kld"]
    assert [(span["start"], span["end"]) for span in rough["positions"]] == [(0, 64), (64, 128), (128, 256), (256, 512)]
    assert rough["retrieval"] == [{"depth": 0.5, "score": 0, "n": 8}]


def test_a_model_that_never_stops_is_flagged_and_not_failed(first):
    row = first.rows["Q2_K"]
    assert [flag["code"] for flag in row["flags"] if flag["code"] != "chat-prompt"] == ["chance", "chat-stop"]
    assert len(row["chat"]["samples"]) == 3 and not all(sample["stopped"] for sample in row["chat"]["samples"])


def test_a_gate_rejects_without_measuring_again(project):
    project.config["evaluate"] |= {"divergence": ["mine"]}
    project.config["catalog"] = {"contexts": [512]}
    project.run()
    project.config["gates"] = {"max_kld": project.rows["Q2_K"]["divergence"]["mine"]["kld"] / 2}
    assert project.run() == {"catalog"}
    reference, variant = project.rows.values()
    assert (variant["status"], variant["rejected"], reference["rejected"]) == ("ok", True, False)
    assert "above gates.max_kld" in variant["flags"][-1]["message"]
    assert '"ranking":["reference"]' in (project.folder / "results/catalog/index.html").read_text()


def test_an_evaluation_resumes_from_the_items_that_it_has(project):
    """As a kill leaves it: no record, and some answers. One of those is changed, to show that it is not asked again."""
    before = items_of(project, "Q2_K", "arc_easy")
    (project.folder / "results/records/task/tiny/Q2_K/arc_easy.json").unlink()
    with closing(sqlite3.connect(next(project.folder.glob("results/models/tiny/answers/Q2_K/arc_easy.*")))) as store:
        store.execute("DELETE FROM unnamed WHERE rowid IN (SELECT rowid FROM unnamed LIMIT 100)")
        store.execute("UPDATE unnamed SET value = ?", [pickle.dumps((-0.5, False))])
        kept = store.execute("SELECT count(*) FROM unnamed").fetchone()[0]
        store.commit()
    assert project.run() == {"task/tiny/Q2_K/arc_easy", "catalog"}
    old, new = (
        [value for item in some for value, _ in item["responses"]]
        for some in (before, items_of(project, "Q2_K", "arc_easy"))
    )
    assert new.count(-0.5) == kept == 60
    assert all(now == -0.5 or now == pytest.approx(then, abs=0.3) for then, now in zip(old, new, strict=True))


def test_without_a_sandbox_no_code_runs_and_the_answers_stay(project, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    for program in ("bash", "which"):
        (tools / program).symlink_to(shutil.which(program))
    project.env = project.env | {"PATH": f"{tools}:{BIN}"}
    (project.folder / "results/records/execute/tiny/Q2_K/humaneval.json").unlink()
    assert project.run(status=1) == set()
    assert (
        "bubblewrap is not installed" in project.rows["Q2_K"]["error"] and "arc_easy" in project.rows["Q2_K"]["tasks"]
    )
    assert (project.folder / "results/models/tiny/code/Q2_K/humaneval.solutions.json").exists()
