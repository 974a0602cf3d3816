"""`make` and a release offer only a file that is sound, within its size, and no worse than another of that size."""

import json
from pathlib import Path

import pytest

from quantmill.cli import make_report
from quantmill.cli.targets import Made, MakeTarget
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest
from support import tiny
from support.project import QuickProject, small_config

TUNED, SIZE_BYTES = "tuned-0.8MB", 800_000


@pytest.fixture(scope="module")
def made(tmp_path_factory, llama, pytestconfig):
    config = small_config(llama, [{"method": "stock", "type": "Q3_K_M"}, {"method": "tuned", "size": "0.8MB"}])
    config |= {"models": [{"source": str(llama), "name": "tiny"}], "engine": {"path": pytestconfig.getoption("engine")}}
    (project := QuickProject(tmp_path_factory.mktemp("handing"), config)).run()
    return project


@pytest.fixture
def project(made, tmp_path, monkeypatch):
    monkeypatch.chdir((copied := made.copy(tmp_path / "run")).folder)
    return copied


def summary(size="0.8MB"):
    catalog, made = (
        Catalog.load(Path("results/catalog/catalog.json")),
        Made(MakeTarget("size", size), ["Q3_K_M", TUNED]),
    )
    return make_report.summary(Manifest.load(), catalog, "tiny", [made])


def change_row(name, kld=None, **fields):
    catalog = json.loads((path := Path("results/catalog/catalog.json")).read_text())
    (row := next(row for row in catalog["variants"] if row["name"] == name)).update(fields)
    row["divergence"]["text"]["kld"] = kld or row["divergence"]["text"]["kld"]
    path.write_text(json.dumps(catalog))


def test_make_hands_over_the_better_file_that_is_small_enough_and_not_rejected(project):
    stock, tuned = (f"The file is {project.folder / project.rows[name]['path']}\n" for name in ("Q3_K_M", TUNED))
    change_row("Q3_K_M", kld=0.2, bytes=SIZE_BYTES - 1)
    change_row(TUNED, kld=0.1)
    assert tuned in summary() and summary().endswith("--host 127.0.0.1 --port 8080")
    change_row(TUNED, chat={"has_template": True, "stop_problem": "2 of 3 answers did not end"})
    assert stock in summary()
    change_row(TUNED, kld=0.3, chat=None)
    assert stock in summary()
    change_row("Q3_K_M", bytes=SIZE_BYTES + 1)
    assert tuned in summary()
    change_row(TUNED, kld=0.1, rejected=True)
    assert "The file is" not in summary() and "There is no file for --size 0.8MB" in summary()
    assert stock in summary("0.9MB")


def test_make_says_when_two_files_tie(project):
    change_row(TUNED, divergence=project.rows["Q3_K_M"]["divergence"])
    assert "shows no measurable difference in KLD" in summary()


def test_a_size_holds_with_every_edit_to_the_header(project):
    project.config["publish"] = {"owner": "m" * 96}
    assert not [job for job in project.run() if job.startswith(("allocate", "tuned"))]
    assert project.rows[TUNED]["bytes"] <= SIZE_BYTES
    Path("long.jinja").write_text(tiny.TEMPLATE + "{# " + "x" * 30_000 + " #}")
    project.config["models"][0] |= {"chat_template": "long.jinja", "metadata": {"general.description": "y" * 5000}}
    assert f"tuned/tiny/{TUNED}" in project.run()
    assert Path(project.rows[TUNED]["path"]).stat().st_size <= SIZE_BYTES and project.run() == set()


def test_no_claim_rests_on_text_that_calibration_saw(project):
    assert "Against Q3_K_M" in summary() and not project.rows[TUNED]["seen_corpora"]
    project.config["corpora"]["text"] = project.config["corpora"]["calibration"] | {"samples": 2}
    project.config["publish"] = {"owner": "me"}
    project.run()
    row, card = project.rows[TUNED], Path("results/release/tiny-tuned-GGUF/README.md").read_text()
    assert row["seen_corpora"] == ["text"] and row["against_stock"] is None
    assert "KLD" not in card.partition("## Files")[0] and "only on text that their calibration saw" in card
    assert "the best choice" not in card and "quality.svg" not in card
    assert "Against Q3_K_M" not in summary() and "so they are not compared" in summary()
    assert "; a calibration saw some of this text" in summary()


def test_a_file_that_fails_a_chat_check_alone_is_neither_recommended_nor_released(project):
    project.config["variants"].pop()
    project.config["models"][0]["metadata"] = {"tokenizer.ggml.eos_token_id": 7}
    project.config["evaluate"]["chat"] = True
    project.config["publish"] = {"owner": "me"}
    project.run()
    row = project.rows["Q3_K_M"]
    assert row["rejected"] and not row["published"] and "fails the chat-prompt check" in row["flags"][-1]["message"]
    assert [found["variant"] for found in project.catalog["recommendations"]] == ["reference"]
    assert not list(Path("results/release").rglob("*.gguf"))
