"""The projects of earlier releases are run by today's code."""

import json
import os
import sys

import pytest
import yaml

from support import release, standin_hub
from support.project import Project, QuickProject
from support.publishing import TOKEN, read_gguf, reproduce

TUNED = "results/models/tiny/tuned/tiny-tuned-Q4_0.gguf"


def opened(kind, folder, number, env=None):
    release.unpack(folder, number)
    (folder / "config.lock.json").rename(folder / "my config.lock.json")
    return kind(folder, yaml.safe_load((folder / "config.yaml").read_text()), env)


def steps(jobs, name):
    return {job.rpartition("/")[2] for job in jobs if job.startswith(f"{name}/")}


@pytest.fixture
def hub():
    with standin_hub.serve() as served:
        served.writer = TOKEN
        yield served


@pytest.mark.slow
def test_files_on_the_hub_alone_are_kept_or_replaced(hub, tmp_path):
    project = opened(QuickProject, tmp_path / "run", 2, hub.environment(tmp_path) | {"HF_TOKEN": TOKEN})
    release.fill_hub(hub, project.folder)
    project.config["publish"]["private"] = False
    stock, tuned = dict(hub.files("someone/tiny-GGUF")), hub.files("someone/tiny-tuned-GGUF")["tiny-tuned-Q4_0.gguf"]

    assert "which will be public" in project.command("quantmill", "plan")
    ran = project.run()
    assert "so that LoRA adapters fit" in project.output
    assert not steps(ran, "stock") | steps(ran, "convert") | steps(ran, "imatrix")
    assert steps(ran, "tuned") | steps(ran, "checkpoint") == {"tuned-Q4_0", "nvfp4"}
    assert {row["status"] for row in project.rows.values()} == {"ok"}
    assert all(hub.files("someone/tiny-GGUF")[name] == stock[name] for name in ("tiny-Q8_0.gguf", "tiny-Q4_0.gguf"))
    assert hub.files("someone/tiny-tuned-GGUF")["tiny-tuned-Q4_0.gguf"] != tuned
    assert not any("corpora/" in name for name in hub.files("someone/quantmill-catalog"))
    assert project.run() == set()


def test_an_outdated_file_stays_until_its_replacement_is_made(tmp_path):
    quick = opened(QuickProject, tmp_path / "run", 1)
    quick.config |= {"variants": quick.config["variants"][:2], "gates": {}}
    quick.config["evaluate"] = {"divergence": ["heldout"], "speed": False, "chat": False}
    old, reference = (quick.folder / TUNED).read_bytes(), quick.folder / "results/models/tiny/tiny-reference.gguf"
    quick.run("--until", "allocate")

    (broken := tmp_path / "broken").mkdir()
    (broken / "torch.py").write_text("raise ImportError('This job is meant to fail.')")
    real = Project(quick.folder, quick.config, {"PYTHONPATH": os.pathsep.join([str(broken), *sys.path])})
    real.command("quantmill", "run", "--cores", "2", "--until", "tuned", status=1)
    assert (quick.folder / TUNED).read_bytes() == old and real.rows["tuned-Q4_0"]["status"] == "failed"

    assert not steps(quick.run(), "stock")
    (_, before), (keys, after) = read_gguf(old, tmp_path / "old.gguf"), read_gguf(quick.folder / TUNED)
    norm = "blk.0.attn_norm.weight"
    assert before[norm] != after[norm] == read_gguf(reference)[1][norm] and keys["general.quantized_by"] == "someone"


def test_reproducing_an_older_release_names_the_method_that_changed(tmp_path):
    published = release.unpack(tmp_path / "theirs", 2) / "results/release/quantmill-catalog"
    (name,) = (name for name in json.loads((published / "release.json").read_text())["inputs"] if "tiny" in name)
    given = ["--input", f"{name}={tmp_path / 'theirs/tiny'}", "--variant", "tuned-Q4_0", "--no-measure"]
    printed = reproduce(tmp_path / "mine", {}, published, *given, "--dry-run")
    assert "tuned-Q4_0" in printed and "folded only on request" in printed
