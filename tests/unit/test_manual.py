"""These tests keep the manual and the example catalog in step with the code."""

import json
import re
import runpy

import pytest

from quantmill.cli import commands, reproduce_command
from support.project import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MOST_WORDS = 28_000


def test_the_schema_and_the_keys_in_the_manual_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]().items():
        assert path.read_text() == text, "run `make schema`"


def test_the_manual_stays_within_its_word_limit():
    words = {page.name: len(page.read_text().split()) for page in PAGES}  # `wc -w` counts alike.
    assert sum(words.values()) <= MOST_WORDS, words


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    "command", ["make", "score", "init", "lock", "plan", "run", "fetch", "fit", "prune", "publish", "reproduce"]
)
def test_every_flag_of_a_command_is_in_the_manual(command, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["quantmill", command, "--help"])
    with pytest.raises(SystemExit):
        commands.main()
    usage = capsys.readouterr().out.partition("\n\n")[0]
    offered = set(re.findall(r"--[a-z-]+", usage))
    documented = set(re.findall(r"--[a-z-]+", (ROOT / "docs/commands.md").read_text()))
    assert offered and offered <= documented


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], name


def test_the_example_catalog_is_what_its_records_give(here):
    reproduce_command.render(str(ROOT / "example"))
    stored, again = (
        json.loads((top / "catalog.json").read_text()) for top in (ROOT / "example", here / "results/catalog")
    )
    assert len(stored["variants"]) == 5 and (here / "results/catalog/index.html").exists()
    for old, new in zip(stored["variants"], again["variants"], strict=True):
        assert old["status"] == new["status"] == "ok"
        assert all(old[key] == new[key] for key in ("name", "bytes", "sha256", "divergence", "speed"))
