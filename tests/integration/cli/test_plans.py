"""These tests plan the shipped configs, and a model of which only the config.json is at hand."""

import re

import pytest
import yaml

from quantmill import paths
from quantmill.cli import commands
from quantmill.config import config_file, expansion, hardware
from quantmill.errors import QuantmillError
from quantmill.resources import timeline
from quantmill.resources.workloads import Workloads
from quantmill.workflow import lifecycle
from support.project import ROOT, QuickProject

EXAMPLES = sorted((ROOT / "config/examples").glob("*.yaml"))


@pytest.mark.parametrize("path", [ROOT / "config/config.yaml", *EXAMPLES], ids=lambda path: path.stem)
def test_every_shipped_config_is_planned_from_its_lock_or_its_model_s_config(here, path, capsys):
    lock = paths.lock_for(path)
    before = lock.exists() and lock.read_text()
    commands.plan([str(path)], 2)
    printed = capsys.readouterr().out
    assert all(f"| {variant.name} " in printed for variant in expansion.variants(config_file.load([path])))
    assert "rough guesses" not in printed and "too small" not in printed
    assert before == (lock.exists() and lock.read_text())
    assert ("and not run" in path.read_text()) == ("from its config.json alone" in printed) == (not before)


def named_plan(capsys, path, gpu, ram_gib, cores):
    """Return what is printed, and each step's verdict."""
    commands.plan([str(path)], cores, gpu=gpu, ram_gib=ram_gib)
    printed = capsys.readouterr().out
    return printed, dict(re.findall(r"(?m)^\| (\w+) +\| +\d+ \|.*\| ([^|]+?) +\|$", printed))


@pytest.mark.parametrize(
    ("name", "gpu", "ram_gib"),
    [
        ("qwen3-32b-on-24gb", "RTX 4090", 64),
        ("qwen3-30b-a3b-on-24gb", "RTX 4090", 64),
        ("qwen3-next-80b-on-h100", "H100 SXM", 128),
        ("deepseek-v3-on-8-h100", "8x H100 SXM", 2048),
    ],
)
def test_an_example_fits_the_machine_that_it_names(here, capsys, name, gpu, ram_gib):
    printed, verdicts = named_plan(capsys, ROOT / f"config/examples/{name}.yaml", gpu, ram_gib, 16)
    assert "Every job fits" in printed and set(verdicts.values()) == {"fits"} and "calibrate" in verdicts


def test_high_effort_on_a_32b_model_is_planned_on_a_card_of_24_gb(here, capsys):
    text = (ROOT / "config/examples/qwen3-32b-on-24gb.yaml").read_text()
    (here / "config.yaml").write_text(text.replace("method: tuned,", "method: tuned, effort: high,"))
    printed, verdicts = named_plan(capsys, here / "config.yaml", "RTX 4090", 64, 16)
    assert "tuned-Q4_K_M-high" in printed and verdicts["tuned"] == "fits"
    assert named_plan(capsys, here / "config.yaml", "RTX 4080", 128, 16)[1]["tuned"].startswith("on the CPU")


def test_a_model_that_can_have_no_stand_in_is_not_told_to_get_one(here, capsys):
    (model,) = yaml.safe_load((ROOT / "config/examples/qwen3-32b-on-24gb.yaml").read_text())["models"]
    shared = {"source": model["source"], "config": model["config"] | {"indexer_types": ["full", "shared"]}}
    (here / "config.yaml").write_text(yaml.safe_dump({"models": [shared]}))
    printed, verdicts = named_plan(capsys, here / "config.yaml", "RTX 4080", 32, 8)
    assert verdicts["imatrix"] == "paged from disk" and "stand_in" not in printed and "more memory" in printed


def test_a_smaller_machine_is_told_what_does_not_fit(here, capsys):
    text = (ROOT / "config/examples/qwen3-32b-on-24gb.yaml").read_text()
    (here / "config.yaml").write_text(text.replace("stand_in: Q4_K_M", "stand_in: false\n    imatrix: own"))
    printed, verdicts = named_plan(capsys, here / "config.yaml", "RTX 4080", 32, 8)
    assert verdicts["imatrix"] == "paged from disk" and verdicts["calibrate"].startswith("on the CPU")
    assert verdicts["divergence"] == "partly in RAM" and "Not every job fits" in printed and "`stand_in`" in printed
    assert named_plan(capsys, here / "config.yaml", "", 16, 8)[1]["calibrate"] == "too large"
    for gpu, ram_gib, message in (("RTX 4090", None, "as in --ram 64GB"), ("M4 Max 64GB", 64, "NVIDIA GPUs only")):
        with pytest.raises(QuantmillError, match=message):
            named_plan(capsys, here / "config.yaml", gpu, ram_gib, 8)


def test_shares_of_a_model_run_side_by_side(here):
    manifest = lifecycle.make_plan([ROOT / "config/examples/deepseek-v3-on-8-h100.yaml"], planning=True)
    named = timeline.Named(hardware.resolve("8x H100 SXM", hardware.table()), 2048)
    workloads = Workloads(manifest).on(named.machine())
    jobs = [timeline.place(workloads, spec, 128) for spec in manifest.jobs]
    for step, combine in (("calibrate_blocks", max), ("forwards", sum)):  # The latter each wait for the one before.
        own = [job for job in jobs if job.spec.step == step]
        expected = combine(job.cost.seconds for job in own)
        assert len(own) == 8 and timeline.elapsed_seconds(manifest, own, named.machine(), 128) == pytest.approx(
            expected
        )


def test_a_config_json_is_enough_to_plan_and_not_to_run(tmp_path, llama):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").symlink_to(llama / "config.json")
    plans = []
    for source in ("bare", "bare/config.json", str(llama)):
        project = QuickProject(tmp_path, {"models": [{"source": source, "name": "m"}]})
        plans.append(re.findall(r"\| m .*", project.command("quantmill", "plan")))
    assert plans[0] == plans[1] == plans[2] and len(plans[0]) == 6
    project.config["models"] = ["bare/config.json"]
    assert "is enough for `quantmill plan` only" in project.command("quantmill", "run", status=1)
