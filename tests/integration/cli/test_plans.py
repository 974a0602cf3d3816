"""These tests plan the shipped configs, and a model of which only the config.json is at hand."""

import re

import pytest

from quantmill import paths
from quantmill.cli import commands
from quantmill.config import expansion, reading
from support.project import ROOT, QuickProject

EXAMPLES = sorted((ROOT / "config/examples").glob("*.yaml"))


@pytest.mark.parametrize("path", [ROOT / "config/config.yaml", *EXAMPLES], ids=lambda path: path.stem)
def test_every_shipped_config_is_planned_from_its_lock_or_its_model_s_config(here, path, capsys):
    lock = paths.lock_for(path)
    before = lock.exists() and lock.read_text()
    commands.plan([str(path)], 2)
    printed = capsys.readouterr().out
    assert all(f"| {variant.name} " in printed for variant in expansion.variants(reading.load([path])))
    assert "rough guesses" not in printed and "too small" not in printed
    assert before == (lock.exists() and lock.read_text())
    assert ("and not run" in path.read_text()) == ("from its config.json alone" in printed) == (not before)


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
