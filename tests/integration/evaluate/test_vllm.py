"""These tests measure safetensors variants in vLLM on a CPU. Without `--vllm DIR`, a stand-in takes its place."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from support import items, standin_hub, standin_vllm
from support.project import QuickProject, small_config
from support.publishing import TOKEN, reproduce

INT8 = {"method": "int8", "activations": True, "name": "int8"}
BLOCKS = {"method": "fp8", "granularity": "block", "name": "blocks"}
UNEVEN = {"method": "rtn", "keep": ["lm_head", "v_proj"], "name": "uneven"}
TASKS = [{"name": "arc_easy", "data": "choices.jsonl"}, {"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 6}]


@pytest.fixture(scope="module")
def hub():
    with standin_hub.serve() as served:
        served.writer = TOKEN
        yield served


@pytest.fixture(scope="module")
def made(tmp_path_factory, llama, vllm_path, hub):
    """Return a project whose reference is left unconverted, and which has been released."""
    top = tmp_path_factory.mktemp("served")
    hub.push("lab/tiny", {path.name: path.read_bytes() for path in llama.iterdir()})
    config = small_config(llama, [INT8, BLOCKS, UNEVEN], publish={"owner": "me"})
    config["models"] = [{"source": "lab/tiny", "reference": "transformers"}]
    config["evaluate"]["speed"] = {"prompt": 8, "generate": 3, "repetitions": 2}
    config["vllm"] = {"path": vllm_path, "logprobs": 900, "options": {"enforce-eager": True}}
    variables = {"HF_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "PASSIVE"}
    project = QuickProject(top / "my run", config, hub.environment(top) | variables)
    project.run()
    return project


@pytest.fixture
def single(tmp_path, llama):
    """Return a project that only loads one file, in a stand-in that the test may break."""
    config = small_config(
        llama, [INT8], divergence=False, vllm={"path": str(standin_vllm.environment(tmp_path / "env"))}
    )
    return QuickProject(tmp_path / "run", config)


def read(project, path):
    return (project.folder / "results" / path).read_text()


def test_each_row_says_what_was_really_run(made):
    checks = {name: row["vllm"] for name, row in made.rows.items()}
    statuses = {name: check["status"] for name, check in checks.items()}
    assert statuses == {"reference": "loaded", "int8": "loaded", "blocks": "selected", "uneven": "refused"}
    assert checks["int8"]["logit_error"] < 0.1 and checks["int8"]["engine"]["backend"] == "CPU"
    assert [bool(card["kernels"]) for card in checks["blocks"]["cards"].values()] == [True] * 3
    assert checks["blocks"]["divergence"] == {} and made.rows["blocks"]["divergence"]["text"]["kld"] > 0
    assert "qkv_proj" in checks["uneven"]["reason"] and made.rows["uneven"]["fit"] == []
    assert "blocks of tiny was not run in vLLM" in made.output and "kernel selection only" in made.output
    with (made.folder / "results/catalog/catalog.csv").open() as file:
        assert {row["name"]: row["vllm.status"] for row in csv.DictReader(file)} == statuses


def test_divergence_in_vllm_follows_the_exact_one_and_states_its_truncation(made):
    row, floor = made.rows["int8"], made.rows["reference"]["vllm"]["divergence"]["text"]["kld"]
    exact, found = row["divergence"]["text"], row["vllm"]["divergence"]["text"]
    # A random model is so unsure that the compared tokens hold a small share of its probability, and of the KLD.
    assert 0.5 < (found["kld"] - floor) / (found["covered"] * exact["kld"]) < 2
    assert found["perplexity"] == pytest.approx(exact["perplexity"], rel=0.01) and found["tokens"] == exact["tokens"]
    assert found["logprobs"] == 900 and 0 < found["covered"] < 1 and found["top1"] > 0.8
    assert "is a lower bound. vLLM reports its 900 likeliest tokens" in read(made, "catalog/README.md")


def test_serving_gives_the_row_its_speed_and_reaches_the_recommendation(made):
    row = made.rows["int8"]
    assert [run["concurrency"] for run in row["serving"]] == [1, 8, 32] and made.rows["blocks"]["speed"] == []
    for run in row["serving"]:
        assert 0 < run["first_token_seconds"] < run["latency_seconds"] <= run["slowest_seconds"]
        assert "enforce_eager=true" in run["note"]
    (alone,) = row["speed"]
    assert alone["engine"]["runtime"] == "vllm" and alone["decode_tps"] == row["serving"][0]["decode_tps"]
    (found,) = made.catalog["recommendations"]
    assert (found["variant"], found["vllm_status"], found["serving"]) == ("int8", "loaded", row["serving"])
    assert f"{row['serving'][2]['throughput_tps']:.1f} t/s for 32 requests at once" in read(made, "catalog/README.md")
    assert "Serving with vLLM" in read(made, "catalog/index.html")


def test_tasks_get_the_answers_in_vllm_that_they_get_in_transformers(made, tmp_path):
    project = made.copy(tmp_path / "run")
    project.config |= {"variants": [BLOCKS], "publish": None}
    project.config["evaluate"]["tasks"] = TASKS
    items.write(project.folder / "choices.jsonl", items.choices(3))
    items.write(project.folder / "sums.jsonl", items.sums(6))

    def answers():
        project.run()
        tasks = project.rows["reference"]["tasks"]
        scored, written = (json.loads((project.folder / task["items"]).read_text())["items"] for task in tasks.values())
        runtimes = [row["tasks"]["gsm8k"]["engine"]["runtime"] for row in project.rows.values()]
        return runtimes, [log_prob for item in scored for log_prob, _ in item["responses"]], written

    runtimes, log_probs, written = answers()
    assert runtimes == ["vllm", "transformers"] and "vLLM gave the answers of reference." in project.output
    project.config |= {"vllm": False, "variants": []}
    project.config["evaluate"]["speed"] = False
    runtimes, expected, expected_texts = answers()
    assert runtimes == ["transformers"] and log_probs == pytest.approx(expected, abs=0.15)
    # Random weights have near ties, which 16 bits may decide otherwise.
    assert sum(ours == theirs for ours, theirs in zip(written, expected_texts, strict=True)) >= 3


def test_an_unconverted_catalog_is_published_and_made_again(made, hub, vllm_path, tmp_path):
    made.command("quantmill", "publish", "--yes")
    cards = {
        name: ModelCard.load(made.folder / f"results/release/tiny-{name}/README.md").text
        for name in made.rows
        if name != "reference"
    }
    assert "It was loaded and run in vLLM" in cards["int8"] and "Serving with vLLM" in cards["int8"]
    assert "It has not been run in vLLM, but" in cards["blocks"] and "vllm serve" not in cards["uneven"]
    assert {"me/tiny-int8", "me/quantmill-catalog"} <= {repo for _, repo, _ in hub.history}
    for path in (made.folder / "results/release/quantmill-catalog").rglob("*.*"):
        assert vllm_path.encode() not in path.read_bytes(), path

    reproduce(tmp_path / "site", made.env, "me/quantmill-catalog", "--render")
    again = json.loads((tmp_path / "site/results/catalog/catalog.json").read_text())["variants"]
    assert [(row["vllm"], row["serving"]) for row in again] == [(r["vllm"], r["serving"]) for r in made.rows.values()]
    planned = reproduce(tmp_path / "whole", made.env, "me/quantmill-catalog", "--variant", "int8", "--dry-run")
    assert "vllm_divergence" in planned and Path(vllm_path).samefile(*(tmp_path / "whole/inputs").iterdir())


def test_a_failure_that_says_nothing_of_the_file_is_tried_again_and_any_other_is_recorded(single, tmp_path):
    def check(fault, *flags, status=0):
        (tmp_path / "env/fault").write_text(fault)
        single.run(*flags, status=status)
        return single.rows["int8"]

    row = check("memory", status=1)
    assert "vLLM lacks memory (OutOfMemoryError: CUDA out of memory)" in row["error"]
    assert row["vllm"]["status"] == "unchecked" and single.rows["reference"]["vllm"] is None
    assert "has kernels for it, but fails on this GPU" in check("gpu", status=1)["error"]
    row = check("crash")
    assert row["vllm"]["status"] == "selected" and "status 132" in row["vllm"]["reason"]
    assert "needs a GPU" in check("device", "--forcerun", "vllm_load")["vllm"]["reason"]
    row = check("weights", "--forcerun", "vllm_load")
    assert [flag["code"] for flag in row["flags"]] == ["no-vllm"] and "logits there differ" in row["vllm"]["reason"]

    (tmp_path / "env/fault").unlink()
    (tmp_path / "env/version").write_text("0.33.0")
    assert {job.partition("/")[0] for job in single.run()} == {"vllm", "vllm_load", "catalog"}
    assert single.rows["int8"]["vllm"]["status"] == "loaded"
    single.config["vllm"]["options"] = {"enforce_eagre": True}
    single.run(status=1)
    assert "did you mean enforce_eager?" in single.rows["int8"]["error"]
    shutil.rmtree(tmp_path / "env/bin")
    single.run(status=1)
    assert "vllm.path: " in single.output and "has no bin/python" in single.output
