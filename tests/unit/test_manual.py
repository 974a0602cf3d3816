"""The manual, the example configs and the example catalog."""

import json
import re
import runpy

import pytest

from quantmill import paths
from quantmill.cli import commands, reproducing
from quantmill.config import expansion, reading
from support.project import ROOT, Project

EXAMPLES = sorted((ROOT / "config/examples").glob("*.yaml"))


def test_the_schema_and_the_keys_in_the_manual_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]().items():
        assert path.read_text() == text, "run `make schema`"


@pytest.mark.parametrize("page", [ROOT / "README.md", *(ROOT / "docs").glob("*.md")], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], name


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
        project = Project(tmp_path, {"models": [{"source": source, "name": "m"}]})
        plans.append(re.findall(r"\| m .*", project.command("quantmill", "plan")))
    assert plans[0] == plans[1] == plans[2] and len(plans[0]) == 6
    project.config["models"] = ["bare/config.json"]
    assert "is enough for `quantmill plan` only" in project.command("quantmill", "run", status=1)


def test_the_example_catalog_is_what_its_records_give(here):
    reproducing.render(str(ROOT / "example"))
    stored, again = (
        json.loads((top / "catalog.json").read_text()) for top in (ROOT / "example", here / "results/catalog")
    )
    assert len(stored["variants"]) == 5 and (here / "results/catalog/plotly.min.js").exists()
    for old, new in zip(stored["variants"], again["variants"], strict=True):
        assert old["status"] == new["status"] == "ok"
        assert all(old[key] == new[key] for key in ("name", "bytes", "sha256", "divergence", "speed"))
