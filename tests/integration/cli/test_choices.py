"""The plan chooses how a model's costliest passes are done, and keeps a choice that results rest on."""

import numpy as np
import pytest
import yaml

from quantmill.config import hardware
from quantmill.jobs import timings
from quantmill.records.jobs import Manifest
from quantmill.resources import forecast, timeline
from quantmill.resources.workloads import Workloads
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.system.machine import Machine
from quantmill.workflow import lifecycle
from support.project import ROOT, QuickProject, small_config

(DEEPSEEK,) = yaml.safe_load((ROOT / "config/examples/deepseek-v3-on-8-h100.yaml").read_text())["models"]
STOCK, TUNED = {"method": "stock", "type": "Q4_K_M"}, {"method": "tuned", "match": "Q4_K_M"}


def machine(ram_gib):
    return timeline.Named(hardware.resolve("RTX 4090", hardware.table()), ram_gib)


def deepseek(ram_gib, keys=None, **config):
    model = {"source": DEEPSEEK["source"], "config": DEEPSEEK["config"], **(keys or {})}
    config = {"models": [model], "variants": [TUNED], **config}
    return lifecycle.make_plan([], config, planning=True, machine=machine(ram_gib).machine())


@pytest.mark.parametrize(("ram_gib", "expected"), [(64, "Q2_K"), (256, "Q2_K"), (512, "Q5_K_M"), (2048, None)])
def test_the_stand_in_is_the_largest_file_that_the_machine_holds(here, ram_gib, expected):
    manifest = deepseek(ram_gib)
    (model,) = manifest.parsed_config().models
    assert (model.stand_in, bool(model.hollow)) == (expected, bool(expected))
    assert any(f"a {expected} file writes" in line for line in forecast.cautions(manifest, manifest.jobs)) == bool(
        expected
    )


def test_no_stand_in_is_chosen_against_the_config(here):
    wants_answers = {"evaluate": {"assistant": True}, "gates": {"min_agreement": 0.5}}
    for manifest in (deepseek(256, {"stand_in": False}), deepseek(256, **wants_answers)):
        assert not any(spec.step == "stock" for spec in manifest.jobs)


def test_deepseek_v3_is_planned_on_one_card_within_a_day(here):
    manifest = deepseek(256, variants=[{"method": "tuned", "size": "240GB"}])
    found = forecast.forecast(manifest, manifest.jobs, 16, named=machine(256))
    placed = {job.spec.step: job for job in found.placed}
    assert all(placed[step].outcome is timeline.Outcome.FITS for step in ("calibrate", "tuned", "reference_scores"))
    assert placed["calibrate"].gpu_bytes > 0 and found.elapsed_seconds < 24 * 3600
    assert sum(disk.needed_bytes for disk in found.disks) < 1.5e12


def test_latent_attention_keeps_llama_imatrix(here):
    assert "imatrix" in {spec.step for spec in deepseek(2048, variants=[STOCK, TUNED]).jobs}


def matrix_steps(manifest):
    return [spec.step for spec in manifest.jobs if spec.step.endswith("imatrix")]


@pytest.mark.parametrize(
    ("variants", "expected"),
    [
        ([STOCK], "imatrix"),
        ([STOCK, TUNED], "shared_imatrix"),
        ([STOCK | {"imatrix": "own"}, TUNED], "imatrix"),
        ([STOCK | {"calibration": "text"}, TUNED], "imatrix"),
    ],
)
def test_stock_files_share_the_calibration_of_tuned_ones(here, llama, variants, expected):
    assert matrix_steps(lifecycle.make_plan([], small_config(llama, variants))) == [expected]


@pytest.mark.slow
def test_a_shared_matrix_is_as_good_and_finished_jobs_settle_what_follows(engine, llama, tmp_path, monkeypatch):
    variants = [
        {"method": "stock", "type": "Q2_K"},
        {"method": "stock", "type": "Q2_K", "imatrix": "shared", "name": "s"},
    ]
    project = QuickProject(tmp_path / "run", small_config(llama, variants))
    project.config["corpora"]["text"]["samples"] = 8
    project.run()
    monkeypatch.chdir(project.folder)
    manifest = Manifest.load()
    own, shared = (
        {t.name: np.frombuffer(t.read_bytes(0, t.rows), "<f4") for t in gguf_files.tensors(engine, spec.link.artifact)}
        for spec in manifest.jobs
        if spec.step.endswith("imatrix")
    )
    assert own.keys() == shared.keys()
    for name in own:  # llama-imatrix cuts the text into other windows.
        assert shared[name].sum() == pytest.approx(own[name].sum(), rel=0.1), name
    klds = [row["divergence"]["text"]["kld"] for row in project.rows.values()]
    assert klds[2] < 1.05 * klds[1]

    # Neither a tuned file nor a smaller machine makes the first file due again.
    later = lifecycle.make_plan([], project.config | {"variants": [variants[0], TUNED]}, machine=Machine(1000))
    assert later.rows[1].file == manifest.rows[1].file
    assert (later.config["models"][0]["imatrix"], later.config["models"][0]["stand_in"]) == ("own", False)

    calibration = next(spec for spec in manifest.jobs if spec.step == "calibrate")
    usual = calibration.kind.cost(Workloads(manifest).of(calibration, 2, gpu=False)).seconds
    timings.save(calibration.link, 100 * usual, 2, gpu=False)
    assert 10 < Workloads(manifest).paced_cost(calibration, 2, gpu=False).seconds / usual < 100


@pytest.mark.slow
def test_one_walk_scores_all_default_sets(llama, tmp_path, monkeypatch):
    config = small_config({}, [{"method": "stock", "type": "Q8_0"}])
    config["models"] = [{"source": str(llama), "stand_in": "Q8_0"}]
    config["evaluate"]["divergence"] = sets = ["builtin-prose", "builtin-coding"]
    project = QuickProject(tmp_path / "run", config)
    project.run()
    monkeypatch.chdir(project.folder)
    assert [spec.step for spec in Manifest.load().jobs if "outline" in spec.parents and "weights" in spec.parents] == [
        "reference_walk"
    ]
    reference, stock = (row["divergence"] for row in project.rows.values())
    for name in sets:
        assert 0 < stock[name]["kld"] < 0.01 and stock[name]["tokens"] == reference[name]["tokens"]
        assert stock[name]["perplexity"] == pytest.approx(reference[name]["perplexity"], rel=0.02)
