"""These tests change the config or the inputs of a finished project, and run the jobs that fall due."""

import json
import shutil
from collections import Counter

import pytest

from quantmill.config import hardware
from quantmill.fit import advice
from quantmill.fit.anatomy import anatomy
from quantmill.fit.setup import Setup
from support import tiny
from support.project import QuickProject, stock_project


@pytest.fixture(scope="module")
def first(tmp_path_factory, llama, pytestconfig):
    project = stock_project(QuickProject, tmp_path_factory.mktemp("runs"), llama, pytestconfig.getoption("engine"))
    project.run()
    return project


@pytest.fixture
def project(first, tmp_path):
    return first.copy(tmp_path / "next run")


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
    setup = Setup(hardware.resolve("4090", hardware.table()), 512)
    use = advice.assess(
        anatomy(outline), advice.CandidateFile("", "", sizer.stock(outline, ["Q4_K_M"])["Q4_K_M"]), setup
    ).devices[0]
    room_gib = (use.weight_bytes + use.cache_bytes + use.working_bytes[1]) / 2**30
    project.config["devices"] = [
        {"name": "small", "memory_gib": room_gib, "reserve_gib": 0, "bandwidth_gbs": 9, "tflops": 1}
    ]
    project.config["variants"] = [
        {"method": "tuned", "fit": [{"gpu": "small", "context": tokens} for tokens in (512, "2k")]}
    ]
    project.config |= {
        "catalog": {"gpus": "small", "contexts": [512, 768]},
        "evaluate": {"divergence": [], "speed": False, "chat": False},
    }
    planned = project.command("quantmill", "plan", status=1)
    project.run(status=1)
    made, impossible = project.rows["tuned-small-512"], project.rows["tuned-small-2k"]
    assert [fit["verdict"] for fit in made["fit"]] == ["fits", "tight", "tight"] and made["flags"] == []
    assert 0.99 * use.weight_bytes < made["fit"][0]["devices"][0]["weight_bytes"] <= use.weight_bytes
    tensors = json.loads((project.folder / made["tuning"]["allocation"]).read_text())["tensors"]
    assert tensors["token_embd.weight"]["type"] == "Q8_0"  # it stays in the host's memory
    assert (
        f"~{made['bytes'] / 1e6:.1f} MB" in planned and "too small" in planned and "fewer tokens" in impossible["error"]
    )
    assert [(found["variant"], found["change"]) for found in project.catalog["recommendations"]] == [
        ("tuned-small-512", None),
        ("tuned-small-512", "a context of 512 tokens"),
        ("tuned-small-512", "a context of 512 tokens"),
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


def test_an_edited_calibration_set_leaves_the_reference_alone(project):
    before = project.rows
    (project.folder / "my notes.txt").write_text(tiny.prose(3, 100))
    ran = project.run()
    steps = {"documents", "corpus", "overlap", "imatrix", "stock", "divergence", "speed", "catalog"}
    assert {job.split("/")[0] for job in ran} == steps
    assert not ran & {"documents/heldout", "corpus/tiny/heldout", "speed/tiny/reference"}
    assert project.rows["reference"] == before["reference"]
    assert project.rows["Q4_K_M"]["sha256"] != before["Q4_K_M"]["sha256"]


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
