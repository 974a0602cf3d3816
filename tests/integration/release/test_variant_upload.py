"""These tests upload files as they are made and delete them, through kills, failures and other projects."""

import copy
import hashlib
import itertools
import os
import signal
import sys
from pathlib import Path

import pytest

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.jobs import harness
from quantmill.plan import staleness
from quantmill.records import file_history, integrity
from quantmill.release import hub_sync
from quantmill.workflow import lifecycle
from support import standin_hub, warm
from support.project import Project, QuickProject, small_config
from support.publishing import TOKEN, read_gguf

REPO = "me/tiny-GGUF"


@pytest.fixture(scope="module")
def served(llama):
    with standin_hub.serve() as hub:
        hub.writer = TOKEN
        hub.push_model("lab/tiny", llama, **{"README.md": b"---\nlicense: mit\nextra_gated_prompt: Be kind\n---\n"})
        yield hub


@pytest.fixture(scope="module")
def made(tmp_path_factory, served, pytestconfig):
    """Return a project whose only variant, which is large enough for two shards, is made but not yet uploaded."""
    top = tmp_path_factory.mktemp("streaming")
    config = small_config("lab/tiny", [{"method": "stock", "type": "Q8_0"}], divergence=False)
    config["engine"] = {"path": pytestconfig.getoption("engine")}
    config["publish"] = {"owner": "me", "upload": True, "delete_uploaded": True, "shard_size": "1MB"}
    project = QuickProject(top / "run", config, served.environment(top) | {"HF_TOKEN": TOKEN})
    project.run("--until", "header", "outline")
    return project


@pytest.fixture
def hub(served, made, monkeypatch):
    cache = files.cache_dir()
    served.receive(monkeypatch, made.folder.parent)
    monkeypatch.setenv("QUANTMILL_CACHE", str(cache))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    served.heads, served.blobs, served.gates = {"lab/tiny": served.heads["lab/tiny"]}, {}, {}
    served.on_write, served.garbles = lambda: None, False
    return served


@pytest.fixture
def project(made, hub, tmp_path, monkeypatch):
    monkeypatch.chdir((copied := made.copy(tmp_path / "run")).folder)
    return copied


def work(manifest):
    """Run the due jobs of the model in this process."""
    for spec in (spec for spec in staleness.assess(manifest).due if spec.key):
        assert spec.step in ("restore", "header", "upload")
        Path(spec.link.record).unlink(missing_ok=True)
        harness.run(harness.Job(spec, 1))


def killed_at(step, manifest, hub):
    """Work in a fork that is killed at this step. Each change on the Hub is one, and so is each rename in results/."""
    reader, writer = os.pipe()
    os.write(writer, bytes(step - 1) + b"k" + bytes(100))  # The fork and the Hub count the steps together.

    def count():
        if os.read(reader, 1) == b"k":
            os.kill(int(Path("pid").read_text()), signal.SIGKILL)

    def child():
        Path("pid").write_text(str(os.getpid()))
        sys.addaudithook(lambda event, given: event == "os.rename" and "results/" in str(given[1]) and count())
        work(manifest)

    hub.on_write = count
    status = warm.call(child)
    hub.on_write = lambda: None
    os.close(reader), os.close(writer)
    assert status in (0, -signal.SIGKILL)
    return status != 0


def test_no_kill_loses_a_file_or_makes_it_again(project, hub, tmp_path, monkeypatch):
    """The file is on the Hub alone, so the jobs fetch it, edit its header, upload it and delete it."""
    tensors = read_gguf(project.folder / "results/models/tiny/stock/tiny-Q8_0.gguf")[1]
    work(lifecycle.make_plan([], project.config))
    project.config["models"] = [{"source": "lab/tiny", "metadata": {"general.name": "Fixed"}}]
    (manifest := lifecycle.make_plan([], project.config)).save()
    file, before, results = manifest.rows[1].file, (dict(hub.heads), dict(hub.blobs)), set()
    for step in itertools.count(1):
        hub.heads, hub.blobs = map(dict, before)
        monkeypatch.chdir(project.copy(tmp_path / str(step)).folder)
        was_killed = killed_at(step, manifest, hub)
        if away := file_history.only_copy(file):
            there = hub.commits[away.repository, away.commit]
            assert all(hashlib.sha256(there[name]).hexdigest() == each.sha256 for name, each in away.files.items())
        else:
            assert integrity.changed_file(file, file.stored()) is None and file.artifact.exists()
        work(manifest)
        assert not file.artifact.exists() and not [spec for spec in staleness.assess(manifest).due if spec.key]
        results.add(hub.heads[REPO])
        if not was_killed:
            break
    shards = [read_gguf(data, tmp_path / name) for name, data in sorted(hub.files(REPO).items()) if "-of-" in name]
    assert step > 12 and len(results) == 1 and shards[0][0]["general.name"] == "Fixed"
    assert {name: data for _, some in shards for name, data in some.items()} == tensors


def test_a_file_that_arrives_with_another_hash_stays_on_the_disk(project, hub):
    manifest, hub.garbles = lifecycle.make_plan([], project.config), True
    with pytest.raises(QuantmillError, match="gives it another hash, so it stays on the disk"):
        work(manifest)
    assert manifest.rows[1].file.artifact.exists() and not file_history.of(manifest.rows[1].file).uploaded


@pytest.mark.slow
def test_a_failed_variant_holds_back_no_other_within_a_budget(project, hub):
    """This takes the real Snakemake, whose scheduler is paced."""
    (project.folder / "short.txt").write_text("This is too little text.")
    project.config["corpora"]["calibration"]["sources"] = [{"path": "short.txt"}]
    project.config["variants"].insert(0, {"method": "stock", "type": "Q4_0"})
    project.config |= {"max_disk": "40MB"}
    real = Project(project.folder, project.config, project.env)
    assert real.run(status=1) - {"documents/calibration"} == {"upload/tiny/Q8_0"}
    assert [row["status"] for row in real.rows.values()] == ["ok", "failed", "ok"]
    assert b"tiny-Q8_0-00001-of-00002.gguf" in hub.files(REPO)["README.md"] and hub.gates[REPO] == "auto"
    assert {gate for _, repo, gate in hub.history[-6:] if repo == REPO} == {"manual"}
    assert "catalog.json" in hub.files("me/quantmill-catalog")
    assert "calibration failed, so the release leaves out" in project.command("quantmill", "publish")

    project.config["variants"] = project.config["variants"][1:]
    project.config["models"] = [{"source": "lab/tiny", "metadata": {"general.name": "Fixed"}}]
    assert real.run() == {
        *(f"{step}/tiny/Q8_0" for step in ("restore", "header", "upload")),
        "catalog",
        "release",
        "publish",
    }
    assert not real.rows["Q8_0"]["on_disk"]


def test_a_budget_that_cannot_be_kept_is_refused_before_any_job(project):
    project.config["max_disk"] = "2MB"
    assert project.run(status=1) == set() and "max_disk: this run needs about" in project.output


def test_two_projects_never_replace_each_others_release(project, hub, tmp_path, monkeypatch):
    other = project.copy(tmp_path / "other")
    project.run()
    heads = dict(hub.heads)
    other.config["models"] = [{"source": "lab/tiny", "metadata": {"general.name": "Other"}}]
    assert other.run(status=1) == set() and "another name in `publish.catalog`" in other.output
    other.config["publish"]["catalog"] = "second"
    assert other.run(status=1) == set() and f"{REPO} holds a release that this folder did not" in other.output
    assert hub.heads == heads
    monkeypatch.chdir(other.folder)
    hub_sync.publish(lifecycle.make_plan([], copy.deepcopy(other.config)), confirmed=False, take_over=True)
    other.run()
    assert hub.heads[REPO] != heads[REPO] and hub.heads["me/quantmill-catalog"] == heads["me/quantmill-catalog"]
