"""Pinning and fetching from a stand-in for the Hub."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _shared_blobs
from safetensors.torch import save

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.records.lock import GGUF_SHAPE, ModelPin
from quantmill.system import hub as client
from support import standin_hub, tiny
from support.project import QuickProject


@pytest.fixture
def hub():
    with standin_hub.serve() as served:
        yield served


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def project_on(hub, folder, **config):
    config = {"models": ["org/tiny"], "variants": [], "evaluate": {"divergence": [], "speed": False}, **config}
    return QuickProject(folder, config, hub.environment(folder))


def lock_of(project):
    return json.loads((project.folder / "my config.lock.json").read_text())


def test_the_lock_pins_a_commit_until_it_is_updated(hub, tmp_path, llama):
    first = hub.push("org/tiny", files_of(llama))
    project = project_on(hub, tmp_path)
    project.command("quantmill", "lock")
    second = hub.push("org/tiny", files_of(llama) | {"README.md": b"new"})
    hub.requests.clear()
    project.command("quantmill", "plan")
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
    assert "run again to resume" in project.output

    hub.stop_at_byte = None
    hub.requests.clear()
    project.run("--until", "weights")
    [(name, start)] = hub.fetched((".safetensors", ".bin"))
    assert name == "model.safetensors" and start > 20_000_000
    assert "100% of org/tiny" in project.output and hub.token not in project.output

    hub.requests.clear()
    offline = QuickProject(tmp_path / "elsewhere", project.config, project.env | {"HF_HUB_OFFLINE": "1"})
    assert "convert/tiny" in offline.run("--until", "convert") and not hub.requests


def test_passing_errors_are_retried_by_two_runs_that_share_a_cache(hub, tmp_path, llama):
    commit = hub.push("org/tiny", pushed := files_of(llama))
    hub.troubles = {f"tree/{commit}": [429, 503], "/config.json": [502], ".safetensors": [500, "cut", 429]}
    one = project_on(hub, tmp_path / "one")
    with ThreadPoolExecutor() as pool:
        projects = [one, QuickProject(tmp_path / "other", one.config, one.env)]
        assert all("weights/tiny" in jobs for jobs in pool.map(lambda p: p.run("--until", "weights"), projects))
    assert not any(hub.troubles.values()) and len(hub.fetched(".safetensors")) == 4
    assert next(one.folder.rglob("model.safetensors")).read_bytes() == pushed["model.safetensors"]


def test_one_gguf_of_a_repo_is_a_source(hub, tmp_path, llama_gguf):
    hub.push("org/tiny-GGUF", {"tiny-BF16.gguf": llama_gguf.read_bytes(), "tiny-Q2_K.gguf": b"another"})
    project = project_on(hub, tmp_path, models=["org/tiny-GGUF/tiny-BF16.gguf"])
    project.run("--until", "convert")
    assert {name for name, _ in hub.fetched(".gguf")} == {"tiny-BF16.gguf"}
    assert (tmp_path / "results/models/tiny-BF16/tiny-BF16-reference.gguf").read_bytes() == llama_gguf.read_bytes()


def test_what_the_engine_cannot_do_is_found_before_the_download(hub, tmp_path, llama, engine):
    pushed = files_of(llama)
    hub.push("org/tiny", pushed | {"config.json": pushed["config.json"].replace(b"LlamaFor", b"NovelFor")})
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


WEIGHTS = b"GGUF" + bytes(range(256)) * 2**13


@pytest.fixture
def pin(hub, tmp_path, monkeypatch):
    """Pin a file of 2 MB, with this process's client pointed at the stand-in."""
    hub.receive(monkeypatch, tmp_path)
    hub.push("org/m", {"m.gguf": WEIGHTS})
    commit, listing = client.gguf_listing("org/m", "main")
    return ModelPin(source="org/m", commit=commit, files=listing, shape=GGUF_SHAPE)


def fetch(pin):
    return client.download(pin, ["m.gguf"]) / "m.gguf"


def with_hash(pin, sha256):
    return pin.model_copy(update={"files": {"m.gguf": pin.files["m.gguf"].model_copy(update={"sha256": sha256})}})


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-100, 2)
        file.write(bytes(8))


def replace_link(path):
    path.unlink()
    path.write_bytes(WEIGHTS[::-1])


def overwrite_unlinked(path):
    overwrite(path)
    path.unlink()


@pytest.mark.parametrize("pinned_hash", ["known", None, "*" * 64])
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 9000), overwrite, overwrite_unlinked])
def test_a_damaged_file_in_the_cache_is_fetched_again(pin, damage, pinned_hash):
    pin = pin if pinned_hash == "known" else with_hash(pin, pinned_hash)
    damage(fetch(pin))
    assert client.unsound(pin, ["m.gguf"]) == ["m.gguf"]
    assert fetch(pin).read_bytes() == WEIGHTS


def test_a_download_is_hashed_once_and_a_sound_blob_is_used_again(hub, pin, monkeypatch, capsys):
    hashed, sha256 = [], files.sha256
    monkeypatch.setattr(files, "sha256", lambda path: hashed.append(path) or sha256(path))
    path = fetch(pin)
    assert not client.unsound(pin, ["m.gguf"]) and fetch(pin) == path and len(hashed) == 1
    replace_link(path)
    assert fetch(pin).read_bytes() == WEIGHTS and len(hub.fetched(".gguf")) == 1
    assert "cut or overwritten, so it is fetched again" in capsys.readouterr().err


def test_damage_is_refused_offline_and_nothing_is_deleted(pin, monkeypatch):
    overwrite(path := fetch(pin))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(QuantmillError, match=r"not the file that was pinned.*unset HF_HUB_OFFLINE"):
        fetch(pin)
    assert path.exists()


def test_a_file_that_arrives_with_another_hash_is_refused(pin):
    with pytest.raises(QuantmillError, match="arrived with another size or hash"):
        fetch(with_hash(pin, "0" * 64))


def test_xet_is_used_until_an_attempt_fails_and_then_a_stream_that_resumes(hub, pin, monkeypatch):
    """The stand-in only announces Xet, so the client's function that would transfer the chunks is replaced."""
    attempts = []

    def transfer(incomplete_path, **_):
        attempts.append(incomplete_path)
        if len(attempts) > 1:
            raise OSError("the connection was lost")
        incomplete_path.write_bytes(WEIGHTS)

    hub.xet = True
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(file_download, "xet_get", transfer)
    assert fetch(pin).read_bytes() == WEIGHTS and not hub.fetched(".gguf")
    overwrite(fetch(pin))
    with pytest.raises(QuantmillError, match="run again to resume"):
        fetch(pin)
    assert fetch(pin).read_bytes() == WEIGHTS and len(attempts) == 2 and len(hub.fetched(".gguf")) == 1


def test_a_gated_gguf_is_not_pinned_to_its_masked_hash(hub, pin):
    hub.gated = True
    with pytest.raises(QuantmillError, match="org/m is gated; accept its terms"):
        client.gguf_listing("org/m", "main")


def test_the_wait_that_a_rate_limit_asks_for_is_kept(hub, pin, monkeypatch):
    waits = []
    monkeypatch.setattr(client.time, "sleep", waits.append)
    hub.troubles, hub.trouble_headers = {"revision/main": [429]}, {"RateLimit": '"api";r=0;t=280'}
    assert client.gguf_listing("org/m", "main")[0] == pin.commit and waits == [281]
    hub.troubles = {"revision/main": [429] * 7}
    with pytest.raises(QuantmillError, match="limits how often it may be asked"):
        client.gguf_listing("org/m", "main")


def test_a_run_fetches_damaged_weights_and_a_damaged_file_of_others_again(hub, tmp_path, llama, llama_gguf):
    hub.push("org/tiny", files_of(llama))
    hub.push("them/tiny-GGUF", {"theirs.gguf": llama_gguf.read_bytes()})
    project = project_on(hub, tmp_path, variants=[{"method": "existing", "source": "them/tiny-GGUF/theirs.gguf"}])
    project.run("--until", "existing")
    weights, theirs = (next(tmp_path.glob(f"hf/**/{name}")) for name in ("model.safetensors", "theirs.gguf"))
    overwrite(weights), overwrite(theirs)
    ran = project.run("--until", "existing", "--forcerun", "convert")
    assert {"weights/tiny", "download/tiny/existing-theirs"} <= ran
    assert (
        weights.read_bytes() == (llama / weights.name).read_bytes() and theirs.read_bytes() == llama_gguf.read_bytes()
    )


def test_a_quantization_config_is_judged_by_the_headers_of_the_weights(hub, tmp_path, llama):
    config = json.loads((llama / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    stale = files_of(llama) | {"config.json": json.dumps(config).encode()}
    hub.push("org/tiny", stale)
    project = project_on(hub, tmp_path)
    project.command("quantmill", "lock")
    assert not lock_of(project)["models"]["org/tiny@main"]["shape"].get("quantization")
    hub.push("org/tiny", stale | {"model.safetensors": save({"qweight": torch.zeros(4, dtype=torch.int32)})})
    assert "already quantized with awq" in project.command("quantmill", "lock", "--update", status=1)


def test_eviction_leaves_the_bytes_that_another_repository_or_revision_has(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def cached(repo, commit):
        """Put the same Xet file into the cache, as the client does."""
        top = tmp_path / f"models--org--{repo}"
        blob, place = top / "blobs" / ("1" * 64), top / "snapshots" / commit / "model.safetensors"
        place.parent.mkdir(parents=True)
        if not blob.exists():
            blob.parent.mkdir()
            blob.write_bytes(b"weights")
            where = {"blob_path": str(blob), "xet_hash": "2" * 64, "cache_dir": tmp_path, "expected_size": 7}
            assert _shared_blobs.publish_blob_to_shared_store(**where)
        place.symlink_to(f"../../blobs/{blob.name}")
        return ModelPin(source=f"org/{repo}", commit=commit, files={}, shape=GGUF_SHAPE), place

    users = [cached("ours", "a"), cached("ours", "b"), cached("theirs", "a")]
    stored = users[0][1].resolve()
    while users:
        pin, place = users.pop(0)
        client.evict(pin, [place.name])
        assert not place.is_symlink() and all(other.read_bytes() == b"weights" for _, other in users)
    assert not stored.exists()
