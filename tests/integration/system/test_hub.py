import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import standin_hub, tiny
from support.project import Project


@pytest.fixture
def hub():
    with standin_hub.serve() as served:
        yield served


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def project_on(hub, folder, **config):
    config = {"models": ["org/tiny"], "variants": [], "evaluate": {"divergence": [], "speed": False}, **config}
    return Project(folder, config, hub.environment(folder))


def lock_of(project):
    return json.loads((project.folder / "my config.lock.json").read_text())


def test_the_lock_pins_a_commit_until_it_is_updated(hub, tmp_path, llama):
    first = hub.push("org/tiny", files_of(llama))
    project = project_on(hub, tmp_path)
    project.command("quantmill", "lock")
    second = hub.push("org/tiny", files_of(llama) | {"README.md": b"new"})
    hub.requests.clear()
    project.run("--dry-run")
    pin = lock_of(project)["models"]["org/tiny@main"]
    assert pin["commit"] == first and pin["shape"]["layers"] == 2 and not hub.requests

    assert f"{second} (was {first})" in project.command("quantmill", "lock", "--update")
    assert not hub.fetched(".safetensors")


def test_missing_private_gated_and_offline_models_are_explained(hub, tmp_path, llama):
    hub.push("org/tiny", files_of(llama))
    project = project_on(hub, tmp_path, models=["org/tiny@v9"])
    assert 'models[0]: org/tiny has no revision "v9"' in project.command("quantmill", "lock", status=1)
    project.config["models"], hub.token = ["org/tiny"], "hf_secret"
    assert "set HF_TOKEN" in project.command("quantmill", "lock", status=1)
    hub.token, hub.gated = None, True
    assert "is gated; accept its terms" in project.command("quantmill", "lock", status=1)
    project.env |= {"HF_HUB_OFFLINE": "1"}
    assert "offline mode is on" in project.command("quantmill", "lock", status=1)


def test_one_weight_set_is_fetched_resumably_and_then_serves_offline(hub, tmp_path, bpe):
    others = {"pytorch_model.bin": b"old", "consolidated.safetensors": b"other"}
    hub.push("org/tiny", files_of(tiny.model(tmp_path / "source", bpe)) | others)
    hub.token, hub.stop_at_byte = "hf_secret", 25_000_000
    project = project_on(hub, tmp_path)
    project.env["HF_TOKEN"] = hub.token
    project.run("--until", "weights", status=1)
    assert "run again to resume" in project.rows["reference"]["error"]

    hub.stop_at_byte = None
    hub.requests.clear()
    project.run("--until", "weights")
    [(name, start)] = hub.fetched((".safetensors", ".bin"))
    assert name == "model.safetensors" and start > 20_000_000
    assert "100% of org/tiny" in project.output and hub.token not in project.output

    hub.requests.clear()
    offline = Project(tmp_path / "elsewhere", project.config, project.env | {"HF_HUB_OFFLINE": "1"})
    assert "convert/tiny" in offline.run("--until", "convert") and not hub.requests


def test_passing_errors_are_retried_by_two_runs_that_share_a_cache(hub, tmp_path, llama):
    commit = hub.push("org/tiny", files := files_of(llama))
    hub.troubles = {f"tree/{commit}": [429, 503], "/config.json": [502], ".safetensors": [500, "cut", 429]}
    one = project_on(hub, tmp_path / "one")
    with ThreadPoolExecutor() as pool:
        projects = [one, Project(tmp_path / "other", one.config, one.env)]
        assert all("weights/tiny" in jobs for jobs in pool.map(lambda p: p.run("--until", "weights"), projects))
    assert not any(hub.troubles.values()) and len(hub.fetched(".safetensors")) == 4
    assert next(one.folder.rglob("model.safetensors")).read_bytes() == files["model.safetensors"]


def test_one_gguf_of_a_repo_is_a_source(hub, tmp_path, llama_gguf):
    hub.push("org/tiny-GGUF", {"tiny-BF16.gguf": llama_gguf.read_bytes(), "tiny-Q2_K.gguf": b"another"})
    project = project_on(hub, tmp_path, models=["org/tiny-GGUF/tiny-BF16.gguf"])
    project.run("--until", "convert")
    assert {name for name, _ in hub.fetched(".gguf")} == {"tiny-BF16.gguf"}
    assert (tmp_path / "results/models/tiny-BF16/tiny-BF16-reference.gguf").read_bytes() == llama_gguf.read_bytes()


def test_what_the_engine_cannot_do_is_found_before_the_download(hub, tmp_path, llama, engine):
    files = files_of(llama)
    hub.push("org/tiny", files | {"config.json": files["config.json"].replace(b"LlamaFor", b"NovelFor")})
    project = project_on(hub, tmp_path)
    project.run(status=1)
    assert "does not know this model's architecture" in project.rows["reference"]["error"]

    project.config |= {"engine": {"path": str(engine.layout.tools)}, "variants": [{"method": "stock", "type": "Q9_K"}]}
    project.config |= {"corpora": {"c": {"sources": [{"builtin": "generated"}]}}, "calibration": "c"}
    project.run(status=1)
    assert 'variants[0].type: "Q9_K" is not a GGUF type' in project.rows["reference"]["error"]
    assert not hub.fetched(".safetensors")


def test_a_hub_dataset_is_pinned_and_streamed(hub, tmp_path, llama):
    def rows(word):
        return {"train.jsonl": "".join(json.dumps({"text": f"{word} {n}"}) + "\n" for n in range(100)).encode()}

    commit = hub.push("org/text", rows("pinned"))
    corpora = {"c": {"sources": [{"dataset": "org/text", "split": "train[:5]"}]}}
    project = project_on(hub, tmp_path, models=[str(llama)], corpora=corpora, evaluate={"divergence": ["c"]})
    project.command("quantmill", "lock")
    assert lock_of(project)["datasets"] == {"org/text@main": commit}

    hub.push("org/text", rows("newer"))
    project.run("--until", "documents")
    drawn = (tmp_path / "results/documents/c.jsonl").read_text().splitlines()
    assert {json.loads(line)["text"] for line in drawn} == {f"pinned {n}" for n in range(5)}
