"""Someone else's GGUF or folder is measured like a catalog's own file, and a GGUF lends its size and its types."""

import json
import shutil

import gguf
import pytest

from quantmill.errors import QuantmillError
from quantmill.formats import gguf_header
from quantmill.model import file_selection
from quantmill.records.lock import GGUF_SHAPE, ModelPin
from quantmill.system import hub as client
from quantmill.system import hub_headers
from support import standin_hub, tiny
from support.project import QuickProject, small_config

RULES = "ffn_down=Q8_0\nblk\\.1\\.attn_v=BF16\nffn_up=Q2_K\n"


@pytest.fixture
def hub():
    with standin_hub.serve() as served:
        yield served


@pytest.fixture(scope="module")
def first(tmp_path_factory, llama, pytestconfig):
    theirs = {"method": "stock", "type": "Q4_K_M", "tensor_types": "types.txt", "calibration": False, "name": "mix"}
    config = small_config(llama, [theirs], divergence=False, engine={"path": pytestconfig.getoption("engine")})
    config["models"] = [{"source": str(llama), "name": "tiny"}]
    project = QuickProject(tmp_path_factory.mktemp("rivals"), config)
    (project.folder / "types.txt").write_text(RULES)
    project.run()
    return project


@pytest.fixture
def project(first, tmp_path, hub):
    copied = first.copy(tmp_path / "run")
    copied.env = hub.environment(tmp_path)
    return copied


def types_of(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def edited(source, target, change):
    """Copy a GGUF with another header."""
    with target.open("wb") as file:
        file.write(change(gguf_header.read(source)).to_bytes())
        gguf_header.append_data(source, file)
    return str(target)


def test_only_the_header_of_a_file_on_the_hub_is_fetched_and_only_once(hub, llama_gguf, tmp_path, monkeypatch):
    hub.receive(monkeypatch, tmp_path)
    header = gguf_header.read(llama_gguf).with_values({"general.description": "long " * 30_000})
    hub.push("them/tiny-GGUF", {"a.gguf": header.to_bytes() + bytes(10**6), "b.gguf": b"<html>" * 10**5})
    commit, listing = client.gguf_listing("them/tiny-GGUF", "main")
    pin = ModelPin(source="them/tiny-GGUF", commit=commit, files=listing, shape=GGUF_SHAPE)
    hub.troubles["a.gguf"] = [503]
    path = hub_headers.start_of(pin, "a.gguf", gguf_header.is_decided)
    assert gguf_header.read(path) == header and path.stat().st_size < 2 * len(header.to_bytes())
    hub.requests.clear()
    assert hub_headers.start_of(pin, "a.gguf", gguf_header.is_decided) == path and not hub.requests
    with pytest.raises(QuantmillError, match=r"b\.gguf is not a GGUF"):
        gguf_header.read(hub_headers.start_of(pin, "b.gguf", gguf_header.is_decided))
    assert len(hub.requests) == 1


def test_a_stock_file_copies_the_types_of_a_sharded_gguf_on_the_hub(project, hub, engine, tmp_path):
    theirs = project.folder / project.rows["mix"]["path"]
    engine.run("llama-gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", theirs, tmp_path / "mix")
    shards = {f"big/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("mix-*.gguf"))}
    commit = hub.push("them/tiny-GGUF", shards)
    # Only the header of a local file need be there, and another converter may have written more tensors.
    header = gguf_header.read(theirs)
    header.tensors.append(header.tensors[0]._replace(name="extra.weight", shape=(256, 2)))
    (tmp_path / "local.gguf").write_bytes(header.to_bytes())
    sources = {"hub": f"{hub.url}/them/tiny-GGUF/blob/main/{min(shards)}", "local": str(tmp_path / "local.gguf")}
    copy = {"method": "stock", "type": "Q5_K_M", "calibration": False}
    project.config["variants"] = [copy | {"tensor_types": source, "name": name} for name, source in sources.items()]
    project.run()
    assert len(shards) > 2 and len(set(types_of(theirs).values())) > 4
    assert all(types_of(project.folder / project.rows[name]["path"]) == types_of(theirs) for name in sources)
    assert not list(tmp_path.glob("hf/**/*.gguf"))
    lock = json.loads((project.folder / "my config.lock.json").read_text())
    assert lock["models"][f"them/tiny-GGUF/{min(shards)}@main"]["commit"] == commit
    hub.requests.clear()
    assert project.run() == set() and not hub.requests


def test_a_gguf_of_another_model_or_vocabulary_is_refused(project, tmp_path):
    theirs = project.folder / project.rows["mix"]["path"]

    def renamed(old, new):
        def change(header):
            assert old in header.entries["tokenizer.ggml.tokens"]
            header.entries["tokenizer.ggml.tokens"] = header.entries["tokenizer.ggml.tokens"].replace(old, new, 1)
            return header

        return change

    def shallow(header):
        header.tensors[:] = [tensor for tensor in header.tensors if not tensor.name.startswith("blk.1.")]
        return header

    sources = {"words": renamed("▁the".encode(), "▁eht".encode()), "special": renamed(b"<unk>", b"<pad>")}
    project.config["variants"] = [
        {"method": "existing", "source": edited(theirs, tmp_path / f"{name}.gguf", change), "name": name}
        for name, change in sources.items()
    ]
    copy = {"method": "stock", "type": "Q4_K_M", "calibration": False, "name": "copy"}
    project.config["variants"].append(copy | {"tensor_types": edited(theirs, tmp_path / "shallow.gguf", shallow)})
    project.run(status=1)
    assert "is not a variant of tiny: it has another vocabulary" in project.rows["words"]["error"]
    assert "has 1 blocks, not 2" in project.rows["copy"]["error"]
    assert project.rows["special"]["status"] == "ok"


@pytest.mark.slow
def test_a_folder_measures_as_it_did_in_the_catalog_that_made_it(project, hub, llama, tmp_path):
    project.config["evaluate"]["divergence"] = ["text"]
    made = [
        {"method": ["rtn", "sinq"], "name": "{method}"},
        {"method": "tuned", "format": "mlx", "bpw": 5, "name": "mlx"},
    ]
    project.config["variants"] = made
    project.run()
    hub.push_folder("them/tiny-SINQ", project.folder / project.rows["sinq"]["path"])
    local = {
        name: shutil.copytree(project.folder / project.rows[name]["path"], tmp_path / name) for name in ("rtn", "mlx")
    }
    other = shutil.copytree(local["rtn"], tmp_path / "other")
    tiny.bpe_tokenizer(other).joinpath("tokenizer.model").unlink(missing_ok=True)
    sources = ["them/tiny-SINQ", f"{local['rtn']}/", str(local["mlx"]), str(other)]
    project.config["variants"] = [*made, {"method": "existing", "source": sources}]
    project.run(status=1)
    for theirs, ours in {"tiny-SINQ": "sinq", "rtn": "rtn", "mlx": "mlx"}.items():
        theirs, ours = project.rows[f"existing-{theirs}"], project.rows[ours]
        assert theirs["status"] == "ok" and theirs["divergence"]["text"]["kld"] == ours["divergence"]["text"]["kld"] > 0
        assert all(theirs[key] == ours[key] for key in ("format", "bytes"))
        assert theirs["quantization"] == ours["quantization"] | {"predicted_kld": None}
        assert theirs["bpw"] == pytest.approx(ours["bpw"], rel=0.001)
        assert theirs["tensor_types"] == ours["tensor_types"]
    assert "is not a variant of tiny: it has another vocabulary" in project.rows["existing-other"]["error"]
    tiny.edit_json(other / "config.json", num_hidden_layers=3)
    assert "is not a variant of tiny: it has 3 blocks, not 2" in project.command("quantmill", "plan", status=1)
    with pytest.raises(QuantmillError, match="already quantized with mlx"):
        file_selection.pin_local(str(local["mlx"]))
