"""The real workflow. One run is made once, and each test goes on from a copy of it."""

import copy
import csv
import hashlib
import json
import shutil
from collections import Counter

import pytest

from quantmill.config import hardware
from quantmill.fit import advice
from quantmill.fit.anatomy import anatomy
from quantmill.fit.setup import Setup
from support import tiny
from support.project import ROOT, Project, mirror_engine, replace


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
    config = {
        "models": [{"source": str(llama), "name": "tiny"}],
        "corpora": {
            "mine": {"sources": [{"path": "my notes.txt"}, {"builtin": "generated"}], "samples": 8, "length": 96},
            "heldout": {"sources": [{"path": "test.txt"}], "samples": 4, "length": 64},
        },
        "calibration": "mine",
        "variants": [{"method": "stock", "type": ["Q8_0", "Q4_K_M"]}],
        "evaluate": {"divergence": ["heldout"], "tasks": [], "speed": {"prompt": 16, "generate": 4, "depths": [0, 32]}},
        "engine": {"path": str(own)},
    }
    config["evaluate"]["chat"] = False
    project = Project(folder, config)
    (folder / "my notes.txt").write_text(tiny.prose(1, 30))
    (folder / "test.txt").write_text(tiny.prose(2, 100))
    project.run()
    return project


@pytest.fixture
def project(first, tmp_path):
    return Project(shutil.copytree(first.folder, tmp_path / "next run"), copy.deepcopy(first.config))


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
        assert row["divergence"]["heldout"]["tokens"] == 4 * 63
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


def test_a_second_run_does_nothing(project):
    (project.folder / "test.txt").touch()
    project.config["variants"] = [{"type": ["Q8_0", "q4_k_m"], "method": ["stock"]}]
    assert project.run() == set()
    # Plain Snakemake agrees, and the demo config does not leak into the one that it is given.
    shutil.copytree(ROOT / "config", project.folder / "config")
    assert "Nothing to be done" in project.command("snakemake", "--cores", "1", "--snakefile", ROOT / "Snakefile")


def test_tuned_variants_share_one_calibration(project):
    project.config["evaluate"]["speed"] = False
    project.config["variants"] += [{"method": "tuned", "match": "Q4_K_M"}, {"method": "tuned", "size": "100kB"}]
    jobs = project.run(status=1)
    assert "calibrate/tiny/mine" in jobs and not any(job.startswith(("stock", "imatrix", "convert")) for job in jobs)
    ours, theirs, impossible = (project.rows[name] for name in ("tuned-Q4_K_M", "Q4_K_M", "tuned-100kB"))
    assert (ours["method"], ours["status"], ours["type"], ours["flags"]) == ("tuned", "ok", None, [])
    assert 0.995 * theirs["bytes"] <= ours["bytes"] <= theirs["bytes"]
    assert ours["divergence"]["heldout"]["kld"] < theirs["divergence"]["heldout"]["kld"]
    tensors = json.loads((project.folder / ours["tuning"]["allocation"]).read_text())["tensors"].values()
    assert Counter(tensor["type"] for tensor in tensors) == {
        k: n for k, n in ours["tensor_types"].items() if k != "F32"
    }
    assert impossible["status"] == "failed" and "the smallest possible file has" in impossible["error"]

    project.config["variants"][-1] = {"method": "tuned", "bpw": 12, "max_memory": "8GB"}
    made = {f"{step}/tiny/tuned-12bpw" for step in ("budget", "allocate", "tuned")}
    assert project.run() == {*made, "divergence/tiny/tuned-12bpw/heldout", "catalog"}
    assert "short" in [flag["code"] for flag in project.rows["tuned-12bpw"]["flags"]]
    assert project.run() == set()


def test_a_tuned_variant_fills_the_card_that_it_is_to_fit(project, sizer):
    outline, _ = sizer.from_gguf(project.folder / project.rows["reference"]["path"])
    setup = Setup(hardware.resolve("4090", hardware.table()), 1024)
    use = advice.assess(
        anatomy(outline), advice.Candidate("", "", sizer.stock(outline, ["Q4_K_M"])["Q4_K_M"]), setup
    ).devices[0]
    room_gib = (use.weight_bytes + use.cache_bytes + use.working_bytes[1]) / 2**30
    project.config["devices"] = [
        {"name": "small", "memory_gib": room_gib, "reserve_gib": 0, "bandwidth_gbs": 9, "tflops": 1}
    ]
    project.config["variants"] = [
        {"method": "tuned", "fit": [{"gpu": "small", "context": tokens} for tokens in ("1k", 2048)]}
    ]
    project.config |= {
        "catalog": {"gpus": "small", "contexts": [1024, 1280]},
        "evaluate": {"divergence": [], "speed": False, "chat": False},
    }
    planned = project.command("quantmill", "plan", status=1)
    project.run(status=1)
    made, impossible = project.rows["tuned-small-1k"], project.rows["tuned-small-2k"]
    assert [fit["verdict"] for fit in made["fit"]] == ["fits", "tight"] and made["flags"] == []
    assert 0.99 * use.weight_bytes < made["fit"][0]["devices"][0]["weight_bytes"] <= use.weight_bytes
    tensors = json.loads((project.folder / made["tuning"]["allocation"]).read_text())["tensors"]
    assert tensors["token_embd.weight"]["type"] == "Q8_0"  # it stays in the host's memory
    assert (
        f"~{made['bytes'] / 1e6:.1f} MB" in planned and "too small" in planned and "fewer tokens" in impossible["error"]
    )
    assert [(found["variant"], found["change"]) for found in project.catalog["recommendations"]] == [
        ("tuned-small-1k", None),
        ("tuned-small-1k", "a context of 1024 tokens"),
    ]


def test_the_plan_foresees_sizes_and_makes_nothing(first, project):
    assert "Everything is up to date" in project.command("quantmill", "plan")
    shutil.rmtree(project.folder / "results")
    lines = project.command("quantmill", "plan").splitlines()
    for name, row in first.rows.items():
        cells = next(line for line in lines if f"| {name} " in line).split("|")
        assert (cells[3].strip(), cells[4].strip()) == (f"~{row['bytes'] / 1e6:.1f} MB", f"~{row['bpw']:.2f}")
    assert [line.partition(":")[0] for line in lines if ": ~" in line] == ["Disk", "Peak memory", "Time"]
    assert not (project.folder / "results").exists()


def test_a_run_too_large_for_the_disk_says_so_at_the_start(project, llama):
    huge = shutil.copytree(llama, project.folder / "huge")
    tiny.edit_json(huge / "config.json", hidden_size=16384, intermediate_size=65536, num_hidden_layers=500)
    copies = shutil.disk_usage(project.folder).free // (3 * 10**12) + 1
    project.config["models"] += [{"source": str(huge), "name": f"huge{index}"} for index in range(copies)]
    assert project.run(status=1) == set() and "error: this run needs about" in project.output
    del project.config["models"][1:]
    assert project.run() == set()


def test_speeds_of_other_machines_join_the_catalog_and_replace_estimates(project):
    theirs = project.catalog
    for row in theirs["variants"]:
        for run in row["speed"]:
            run |= {"decode_tps": 77.0, "hardware": run["hardware"] | {"gpus": ["NVIDIA GeForce RTX 3090"]}}
    theirs["variants"][1]["tensor_types"] = {"Q2_K": 1}
    (project.folder / "other.json").write_text(json.dumps(theirs))
    project.config["catalog"] = {"speeds": "other.json", "gpus": [3090, "2x 3090"], "contexts": 32}
    assert project.run() == {"catalog"} and "Decode t/s (2)" in project.output and ", 77.0 t/s" in project.output
    timed, unlike = project.rows["Q4_K_M"], project.rows["Q8_0"]
    assert (len(timed["speed"]), len(unlike["speed"])) == (4, 2) and "Q8_0 of other types" in project.catalog[
        "warnings"
    ][0]
    assert [fit["speed_source"] for fit in timed["fit"]] == ["measured", "estimated"]
    asked = project.command("quantmill", "fit", timed["path"], "--gpu", "3090", "--context", "32", "--json")
    assert json.loads(asked)["variants"][0]["decode_tps"] == pytest.approx(77)


def test_an_added_variant_runs_only_its_own_jobs(project):
    project.config["variants"].append({"method": "stock", "type": "Q4_K"})
    assert project.run() == {"stock/tiny/Q4_K", "divergence/tiny/Q4_K/heldout", "speed/tiny/Q4_K", "catalog"}
    assert project.rows["Q4_K"]["flags"] == [
        {"code": "identical", "message": "its tensors are identical to those of Q4_K_M"}
    ]


@pytest.mark.parametrize("forgetful", [False, True], ids=["as usual", "without .snakemake"])
def test_an_edited_evaluation_set_is_only_scored_again(project, forgetful):
    if forgetful:
        shutil.rmtree(project.folder / ".snakemake")
    shutil.copy(project.folder / "my notes.txt", project.folder / "test.txt")
    assert project.run() == {
        "documents/heldout",
        *(f"{step}/tiny/heldout" for step in ("corpus", "overlap", "reference_scores")),
        *(f"divergence/tiny/{variant}/heldout" for variant in ("Q8_0", "Q4_K_M")),
        "catalog",
    }
    assert "evaluation set heldout overlaps calibration set mine" in project.catalog["warnings"][0]
    assert "warning: tiny: evaluation set heldout overlaps" in project.output


def test_an_edited_calibration_set_leaves_the_reference_alone(project):
    before = project.rows
    (project.folder / "my notes.txt").write_text(tiny.prose(3, 100))
    ran = project.run()
    steps = {"documents", "corpus", "overlap", "imatrix", "stock", "divergence", "speed", "catalog"}
    assert {job.split("/")[0] for job in ran} == steps
    assert not ran & {"documents/heldout", "corpus/tiny/heldout", "speed/tiny/reference"}
    assert project.rows["reference"] == before["reference"]
    assert project.rows["Q4_K_M"]["sha256"] != before["Q4_K_M"]["sha256"]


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


def test_records_of_other_settings_never_reach_the_catalog(project):
    project.config["corpora"]["heldout"]["samples"] = 5000
    project.run(status=1)
    for row in project.rows.values():
        assert (row["status"], row["divergence"]) == ("failed", {}) and "need 315000 tokens" in row["error"]
        assert row["sha256"] and row["speed"]


def test_a_wrong_conversion_stops_its_model_only(project, spm):
    source = tiny.model(project.folder / "other", spm, hidden_act="relu")  # the converter assumes SiLU
    project.config["models"].append(str(source))
    project.config |= {"variants": [], "evaluate": {"divergence": [], "speed": {"prompt": 8}, "chat": False}}
    assert "speed/other/reference" not in project.run(status=1)
    good, bad = project.catalog["variants"]
    assert good["status"] == "ok" and bad["status"] == "failed" and "an activation" in bad["error"]

    project.config["models"][1] = {"source": str(source), "allow_mismatch": True}
    assert project.run() == {"parity/other", "speed/other/reference", "catalog"}
    assert [flag["code"] for flag in project.catalog["variants"][1]["flags"]] == ["mismatch"]


def test_stored_files_from_a_newer_version_are_refused(project):
    record = next((project.folder / "results/records/engine").iterdir())
    for path in (record, project.folder / "my config.lock.json"):
        assert json.loads(path.read_text())["format_version"] == 1
        tiny.edit_json(path, format_version=2)
        project.run(status=1)
        assert f"{path.name} has format version 2; upgrade quantmill" in project.output
