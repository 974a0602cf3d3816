"""These tests run Snakemake and an interpreter for each job. One run is made once, and each test goes on from a copy.

A test that needs neither belongs in tests/integration, with a QuickProject.
"""

import csv
import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from quantmill import files
from quantmill.plan import staleness
from quantmill.workflow import lifecycle
from support import adapters, items, standin_vllm, tiny
from support.project import BIN, ROOT, Project, QuickProject, mirror_engine, replace, stock_project

STOCK = "results/models/tiny/stock/tiny-Q8_0.gguf"


@pytest.fixture(scope="module")
def first(tmp_path_factory, engine, llama):
    folder = tmp_path_factory.mktemp("runs") / "first run"
    own = mirror_engine(engine, folder.parent / "my engine")
    # While the file `sabotage` exists, Q5_0 comes out cut short, with exit status 0.
    replace(
        own / "bin/llama-quantize",
        f"""#!/bin/sh
        "{engine.layout.tools}/llama-quantize" "$@" || exit
        if [ "$5" = Q5_0 ] && [ -e "{folder.parent}/sabotage" ]; then truncate -s -5000 "$4"; fi
        """,
    )
    project = stock_project(Project, folder, llama, str(own))
    project.run("--verbose")
    return project


@pytest.fixture
def project(first, tmp_path):
    return first.copy(tmp_path / "next run")


def test_the_catalog_describes_the_files(first, engine):
    rows, used = first.rows, engine.info.model_dump() | {"origin": "", "version": ""}
    assert first.catalog["schema_version"] == 1 and first.catalog["warnings"] == []
    assert first.catalog["recommendations"][0]["variant"] == "Q8_0" and rows["Q8_0"]["fit"][0]["verdict"] == "headroom"
    assert rows["Q8_0"]["sha256"] in (first.folder / "results/catalog/index.html").read_text()
    assert [(row["name"], row["method"], row["status"]) for row in rows.values()] == [
        ("reference", "reference", "ok"),
        ("Q8_0", "stock", "ok"),
        ("Q4_K_M", "stock", "ok"),
    ]
    for row in rows.values():
        data = (first.folder / row["path"]).read_bytes()
        assert (row["bytes"], row["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())
        assert (row["model"], row["format"], row["tasks"], row["flags"]) == ("tiny", "gguf", {}, [])
        assert row["divergence"]["heldout"]["tokens"] == 4 * 48
        assert [speed["depth"] for speed in row["speed"]] == [0, 32]
        for result in (row, row["divergence"]["heldout"], *row["speed"]):
            assert result["engine"] | {"origin": "", "version": ""} == used
        assert all(speed["decode_tps"] > 0 and speed["hardware"]["threads"] == 2 for speed in row["speed"])
    reference, fine, coarse = (row["divergence"]["heldout"] for row in rows.values())
    assert 0 == reference["kld"] < fine["kld"] < coarse["kld"] < coarse["kld_p99"]
    assert 0 < coarse["kld_stderr"] < coarse["kld"] and 0.5 < coarse["top1"] < reference["top1"] == 1
    assert 8.5 < rows["Q8_0"]["bpw"] < 8.6

    corpus = first.catalog["models"][0]["corpora"]["mine"]
    assert corpus["sha256"] == hashlib.sha256((first.folder / corpus["path"]).read_bytes()).hexdigest()


def test_the_tables_agree_and_mark_a_slow_build(first):
    with (first.folder / "results/catalog/catalog.csv").open() as file:
        lines = list(csv.DictReader(file))
    table = (first.folder / "results/catalog/README.md").read_text()
    assert table in first.output and str(first.folder / "results/catalog") in first.output
    for line, row in zip(lines, first.rows.values(), strict=True):
        kld, missing = row["divergence"]["heldout"]["kld"], row["speed"][0]["engine"]["missing_cpu_features"]
        assert float(line["heldout.kld"]) == kld and line["speed_missing_cpu_features"].split() == missing
        shown = next(text for text in table.splitlines() if text.startswith(f"| {row['name']} "))
        assert f"{kld:.3g}" in shown and shown.count("†") == 4 * bool(missing)


def test_a_benchmark_runs_alone(first):
    running = set()
    for line in first.output.splitlines():
        if line.startswith(("rule ", "localrule ")):
            rule = line.split()[1].rstrip(":")
        elif line.strip().startswith("jobid:"):
            running.add((line.split()[1], rule))
            assert len(running) == 1 or "speed" not in dict(running).values()
        elif line.startswith("Finished jobid:"):
            running.remove((line.split()[2], line.split()[4].rstrip(")")))
    assert first.output.count("(Rule: speed)") == 3


def plan_of(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    Path("my config.yaml").write_text(json.dumps(project.config))
    return lifecycle.make_plan([Path("my config.yaml")])


@pytest.mark.slow
def test_every_rule_runs(first, project, llama, llama_gguf, spm, tmp_path, monkeypatch):
    """Snakemake is asked for one job of each kind that the first run lacks.

    Only a cluster has `build` jobs, and test_variant_upload.py has Snakemake publish to a stand-in Hub.
    """
    theirs = shutil.copy(project.folder / STOCK, project.folder / "theirs.gguf")
    project.config["models"].append({"source": str(llama_gguf), "name": "packed", "scatter": 2})
    project.config["variants"] += [
        {"method": "tuned", "match": "Q4_K_M", "effort": ["normal", "high"]},
        {"method": "stock", "type": "Q5_0", "imatrix": "shared"},
        {"method": "adaptive", "bpw": 14},
        {"method": "awq", "format": "gguf", "bits": 8},
        {"method": "existing", "source": str(theirs), "model": "tiny"},
    ]
    project.config["evaluate"] |= {
        "tasks": [
            {"name": "arc_easy", "data": items.write(project.folder / "items.jsonl", items.choices(4))},
            {"name": "humaneval", "limit": 1, "max_tokens": 4},
        ],
        "execute_code": True,
        "long_context": {"length": 512, "samples": 1, "depths": [0.5], "cache_types": ["q8_0"]},
        "chat": True,
    }
    ran = {path.stem for path in (first.folder / "results/records").iterdir()}

    def run_the_rest():
        targets = {spec.step: spec.link.record for spec in reversed(plan_of(project, monkeypatch).jobs)}
        ran.update(job.split("/")[0] for job in project.run(*(targets[kind] for kind in targets.keys() - ran)))

    run_the_rest()
    with tiny.edited_weights(writer := shutil.copytree(llama, tmp_path / "writer")) as tensors:
        tensors["lm_head.weight"][: 3 + 256] = 0  # The server withholds an answer whose single bytes are not UTF-8.
    adapters.train(llama, tmp_path / "lora")
    models = [{"source": str(writer), "variants": []}]
    models.append({"source": str(tiny.vision_model(tmp_path / "seeing")), "variants": [], "projectors": "F16"})
    models.append({"source": str(tmp_path / "lora"), "reference": "transformers", "variants": [{"method": "int8"}]})
    models[-1]["variants"].append({"method": "tuned", "format": "mlx", "bpw": 6})
    experts = tiny.model(tmp_path / "experts", spm, "mixtral", num_hidden_layers=1, num_local_experts=4)
    models.append({"source": str(experts), "variants": [{"method": "stock", "type": "Q8_0", "prune_experts": 0.25}]})
    narrow = tiny.model(tmp_path / "narrow", spm, num_hidden_layers=1, intermediate_size=224)
    models.append({"source": str(narrow), "variants": [{"method": "tuned", "bpw": 5, "pad": True}]})
    drafts = [{"draft": "writer", "models": "writer", "generate": 8, "tokens": 2}]
    measured = first.config["evaluate"] | {"assistant": {"max_tokens": 32}, "images": 2, "speculative": drafts}
    project.config = first.config | {"models": first.config["models"] + models, "evaluate": measured}
    project.config["vllm"] = {"path": str(standin_vllm.environment(tmp_path / "vllm")), "concurrency": [2]}
    run_the_rest()
    (for_macs,) = project.folder.glob("results/models/lora/mlx/*")
    for name, source in {"whole": llama, "mac": shutil.copytree(for_macs, tmp_path / "mac")}.items():
        models[2]["variants"].append({"method": "existing", "source": str(source), "name": name})
    run_the_rest()
    project.config = first.config | {"publish": {"owner": "me"}}
    ran |= project.run()
    rules = "".join(path.read_text() for path in (ROOT / "workflow/rules").glob("*.smk"))
    assert set(re.findall(r'plan.job\("(\w+)"\)', rules)) - ran == {"build", "gpu_check", "publish"}


def test_a_second_run_does_nothing(project):
    (project.folder / "test.txt").touch()
    project.config["variants"] = [{"type": ["Q8_0", "q4_k_m"], "method": ["stock"]}]
    assert project.run() == set()
    # Plain Snakemake agrees, also without its own notes, and the demo config does not leak into the one it is given.
    shutil.rmtree(project.folder / ".snakemake")
    shutil.copytree(ROOT / "config", project.folder / "config")
    assert "Nothing to be done" in project.command("snakemake", "--cores", "1", "--snakefile", ROOT / "Snakefile")


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files.walk(folder)}


@pytest.mark.slow
def test_an_edited_corpus_is_acted_on_only_by_a_real_run_and_also_in_a_restored_backup(project):
    results = project.folder / "results"
    backup, before = shutil.copytree(results, project.folder / "backup"), contents(results)
    shutil.copy(project.folder / "my notes.txt", project.folder / "test.txt")
    assert "digraph" in project.command("quantmill", "run", "--dag")
    assert "reference_scores" in project.command("quantmill", "run", "--dry-run")
    assert contents(results) == before

    assert project.run() == {
        "documents/heldout",
        *(f"{step}/tiny/heldout" for step in ("corpus", "overlap", "reference_scores")),
        *(f"divergence/tiny/{variant}/heldout" for variant in ("Q8_0", "Q4_K_M")),
        "catalog",
    }
    assert "evaluation set heldout overlaps calibration set mine" in project.catalog["warnings"][0]
    assert "warning: tiny: evaluation set heldout overlaps" in project.output

    shutil.rmtree(results)
    shutil.copytree(backup, results, copy_function=shutil.copyfile)
    assert project.run("--until", "documents") == {"documents/heldout"}


@pytest.mark.slow
def test_damaged_results_are_named_and_made_again(first, project, monkeypatch):
    manifest = plan_of(project, monkeypatch)
    assert staleness.assess(manifest).due == []  # This hashes the copied files.
    os.truncate(STOCK, 5000)
    assert project.run("--until", "stock") == {"stock/tiny/Q8_0"}
    assert f"{STOCK} has changed since its job ran, so the job `stock tiny Q8_0` runs again" in project.output
    assert (project.folder / STOCK).read_bytes() == (first.folder / STOCK).read_bytes()

    # No job has read the new file. If Snakemake had touched it, the hash that its job noted would not be trusted.
    hashed, sha256 = [], files.sha256
    monkeypatch.setattr(files, "sha256", lambda path: hashed.append(path.stat().st_size) or sha256(path))
    staleness.assess(manifest)
    assert max(hashed) < 2**20 < Path(STOCK).stat().st_size

    os.truncate(record := "results/records/divergence/tiny/Q4_K_M/heldout.json", 100)
    assert project.run() == {"divergence/tiny/Q4_K_M/heldout", "catalog"}
    assert f"{record} is damaged, so the job `divergence tiny Q4_K_M heldout` runs again" in project.output

    os.truncate("results/catalog/catalog.json", 0)
    assert project.run() == {"catalog"} and project.rows == first.rows
    assert "catalog.json has changed since its job ran, so the job `catalog` runs again" in project.output


def test_verify_finds_a_change_that_left_the_size_and_the_times_alone(project):
    """A disk can make such a change and a program cannot, so the file's old hash is noted under its new times."""
    data = bytearray((path := project.folder / STOCK).read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    files.remember(path, project.rows["Q8_0"]["sha256"])
    assert QuickProject(project.folder, project.config).run() == set()
    assert project.run("--verify", "--until", "stock") == {"stock/tiny/Q8_0"}
    assert f"{STOCK} has changed" in project.output and files.sha256(path) == project.rows["Q8_0"]["sha256"]


def test_a_plan_whose_reader_has_left_ends_quietly(project):
    """This is `quantmill plan | head -1`, with a reader that is certain to be gone before the plan is printed."""
    reader, writer = os.pipe()
    os.close(reader)
    command = [BIN / "quantmill", "plan", "--configfile", "my config.yaml"]
    with os.fdopen(writer) as pipe:
        done = subprocess.run(command, cwd=project.folder, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_run_too_large_for_the_disk_says_so_at_the_start(project, llama):
    huge = shutil.copytree(llama, project.folder / "huge")
    tiny.edit_json(huge / "config.json", hidden_size=16384, intermediate_size=65536, num_hidden_layers=500)
    copies = shutil.disk_usage(project.folder).free // (3 * 10**12) + 1
    project.config["models"] += [{"source": str(huge), "name": f"huge{index}"} for index in range(copies)]
    assert project.run(status=1) == set() and "error: this run needs about" in project.output
    del project.config["models"][1:]
    assert project.run() == set()


@pytest.mark.slow
def test_a_failed_variant_costs_only_its_row_and_is_retried(first, project):
    sabotage = first.folder.parent / "sabotage"
    sabotage.touch()
    project.config["variants"].append({"method": "stock", "type": ["Q5_0", "Q4_0"]})
    project.run(status=1)
    rows = project.rows
    failed = rows.pop("Q5_0")
    assert {row["status"] for row in rows.values()} == {"ok"} and len(rows) == 4
    assert failed["status"] == "failed" and "cannot load the file" in failed["error"] and failed["path"] is None
    assert "Q5_0: failed in stock" in project.output and not list(project.folder.rglob("*Q5_0.gguf"))

    # Back at the config of the last good run, the catalog must not keep the failed row.
    added = project.config["variants"].pop()
    assert project.run() == {"catalog"} and project.rows == first.rows

    sabotage.unlink()
    project.config["variants"].append(added)
    assert project.run() == {"stock/tiny/Q5_0", "divergence/tiny/Q5_0/heldout", "speed/tiny/Q5_0", "catalog"}
    assert project.rows["Q5_0"]["status"] == "ok"


def test_stored_files_from_a_newer_version_are_refused(project):
    record = next((project.folder / "results/records/engine").iterdir())
    for path in (record, project.folder / "my config.lock.json"):
        assert json.loads(path.read_text())["format_version"] == 2
        tiny.edit_json(path, format_version=3)
        project.run(status=1)
        assert f"{path.name} has format version 3; upgrade quantmill" in project.output
