"""This test follows a publisher through one week, on a disk that holds one model at a time."""

import hashlib
import json

import pytest

from support import standin_hub, tiny
from support.project import QuickProject, mirror_engine, small_config
from support.publishing import TOKEN, disk_watched, read_gguf, reproduce

MAX_DISK = 36_000_000
LAST = {"catalog", "release", "publish"}


def each(steps, model, variants):
    return {f"{step}/{model}/{variant}" for step in steps.split() for variant in variants.split()}


def made(model, variants):
    """Return the jobs of a new model with these stock variants."""
    own = {f"{step}/{model}" for step in ("weights", "convert", "parity", "outline")}
    own |= each("corpus reference_scores", model, "text") | each("chat", model, "reference")
    scores = {f"{job}/text" for job in each("divergence", model, variants)}
    return own | scores | each("stock header chat upload", model, variants)


def calibrated(model):
    return each("corpus imatrix", model, "calibration") | each("overlap", model, "text")


@pytest.mark.slow
def test_one_week(tmp_path, spm, engine):
    config = small_config("lab/a", [{"method": "stock", "type": ["Q8_0", "Q4_0"]}], max_disk=MAX_DISK)
    config["models"] = [{"source": "lab/a"}, {"source": "lab/b"}]
    config["evaluate"]["chat"] = True
    config["publish"] = {"owner": "me", "upload": True, "delete_uploaded": True, "shard_size": "3MB"}
    with standin_hub.serve() as hub, disk_watched(tmp_path / "run/results", tmp_path / "hf/hub") as peak:
        hub.writer = TOKEN
        for index, name in enumerate("abc"):
            shape = {"intermediate_size": 2048, "max_position_embeddings": 64, "initializer_range": 0.05 + index / 100}
            hub.push_model(f"lab/{name}", tiny.model(tmp_path / name, spm, **shape))
        project = QuickProject(tmp_path / "run", config, hub.environment(tmp_path) | {"HF_TOKEN": TOKEN})

        def run():
            jobs = project.run()
            assert not list(project.folder.glob("results/models/*/stock/*.gguf")) and peak[0] <= MAX_DISK
            return {"engine" if job.startswith("engine/") else job for job in jobs}

        def row(model, name):
            return next(row for row in project.catalog["variants"] if (row["model"], row["name"]) == (model, name))

        # Monday: two models, which do not fit on the disk together, are published.
        planned = json.loads(project.command("quantmill", "plan", "--json"))
        assert planned["peak_disk_bytes"] <= MAX_DISK < planned["total"]["disk_bytes"]
        assert [model["name"] for model in planned["models"]] == ["a", "b"]
        both = {job for name in "ab" for job in made(name, "Q8_0 Q4_0") | calibrated(name)}
        assert run() == {"engine", "documents/calibration", "documents/text", *both, *LAST}
        assert len(planned["jobs"]) == len(both) + 6
        first = hub.files("me/a-GGUF")
        assert {"README.md", "a-Q4_0.gguf", "a-Q8_0-00001-of-00002.gguf", "a-imatrix.gguf"} <= first.keys()
        assert hashlib.sha256(first["a-Q4_0.gguf"]).hexdigest() == row("a", "Q4_0")["sha256"]
        assert {each["status"] for each in project.catalog["variants"]} == {"ok"} and not row("a", "Q4_0")["on_disk"]
        assert '"repo":"me/a-GGUF"' in (project.folder / "results/catalog/index.html").read_text()
        assert run() == set()

        # Tuesday: a template is fixed. The files come back from the Hub, and nothing is calibrated or rounded.
        (project.folder / "fixed.jinja").write_text(fixed := tiny.TEMPLATE.replace("[assistant] ", "[assistant]: "))
        config["models"][0]["chat_template"] = "fixed.jinja"
        assert run() == each("restore header chat upload", "a", "Q8_0 Q4_0") | LAST
        (before, tensors), (keys, same) = (
            read_gguf(files["a-Q4_0.gguf"], tmp_path / f"{index}.gguf")
            for index, files in enumerate([first, hub.files("me/a-GGUF")])
        )
        assert same == tensors and keys == before | {"tokenizer.chat_template": fixed} != before
        assert (keys["general.quantized_by"], keys["quantmill.method"]) == ("me", "stock")
        assert keys["general.source.url"] == f"https://huggingface.co/lab/a/tree/{hub.heads['lab/a']}"
        assert b"[assistant]: " in hub.files("me/a-GGUF")["README.md"]
        assert "template writes" not in str(row("a", "Q4_0")["chat"]["prompt_problem"])

        # Wednesday: a third model needs a newer engine, and the others stay on theirs.
        config["engine"] = {"path": str(mirror_engine(engine, tmp_path / "newer"))}
        assert "rebuilding" not in project.command("quantmill", "lock", "--update")
        config["models"].append({"source": "lab/c", "variants": [{"method": "stock", "type": "Q8_0"}]})
        assert run() == {"engine", *made("c", "Q8_0"), *LAST}
        assert [row(name, "Q8_0")["engine"]["origin"] for name in "abc"] == ["conda", "conda", "path"]
        assert "a stays on the engine that made it" in project.output

        # Thursday: a variant is dropped. Only `publish` deletes it from the Hub, which had its only copy.
        config["variants"][0]["type"] = ["Q4_0"]
        assert run() == LAST and "`quantmill publish --yes` deletes that" in project.output
        assert "a-Q8_0-00001-of-00002.gguf" in hub.files("me/a-GGUF")
        project.command("quantmill", "publish", "--yes")
        assert [name for name in hub.files("me/a-GGUF") if "-Q" in name] == ["a-Q4_0.gguf"]

        # Friday: a stranger makes one file again, with the engine and the template that it had.
        stranger = hub.environment(tmp_path / "stranger")
        words = ["me/quantmill-catalog", "--model", "a", "--variant", "Q4_0", "--no-measure", "--cores", "2"]
        assert reproduce(again := tmp_path / "again", stranger, *words).count("identical bytes") == 2
        assert (again / row("a", "Q4_0")["path"]).read_bytes() == hub.files("me/a-GGUF")["a-Q4_0.gguf"]
        assert {path.stem for path in (again / "results/records").iterdir()} == {
            *("plan", "engine", "weights", "convert", "parity", "outline", "corpus", "imatrix", "stock", "header"),
            "catalog",
        }
        assert [path.name for path in again.glob("results/models/*/stock/*")] == ["a-Q4_0.gguf"]

        moved = project.command("quantmill", "lock", "--move", "b")
        assert "- b: " in moved and "rebuilding reference, Q4_0" in moved and "- a: " not in moved
