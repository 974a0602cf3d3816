"""A stock file takes the user's own importance matrix and tensor types, and a tuned file gives its types away."""

import json
import struct

import gguf
import numpy as np
import pytest
import yaml

from quantmill import files
from quantmill.formats import imatrix
from quantmill.runtimes.llamacpp import importance
from support.project import QuickProject, small_config
from support.publishing import read_gguf, reproduce

MATRIX = "results/models/tiny/imatrix/shared/calibration.gguf"
REFERENCE = "results/models/tiny/tiny-reference.gguf"


@pytest.fixture(scope="module")
def first(tmp_path_factory, llama, pytestconfig):
    variants = [{"method": "stock", "type": "Q4_K_M"}, {"method": "tuned", "bpw": 3.5}]
    config = small_config(llama, variants, divergence=False, engine={"path": pytestconfig.getoption("engine")})
    config["models"] = [{"source": str(llama), "name": "tiny"}]
    (project := QuickProject(tmp_path_factory.mktemp("custom"), config)).run()
    return project


@pytest.fixture
def project(first, tmp_path):
    return first.copy(tmp_path / "run")


def types_of(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def stock(name, **keys):
    return {"method": "stock", "type": "Q4_K_M", "name": name, **keys}


def write_dat(path, entries):
    """Write a matrix as llama-imatrix did before it wrote GGUFs, with the means of four calls."""
    parts = [struct.pack("<i", len(entries))]
    for name, (sums, counts) in entries.items():
        parts += [struct.pack("<i", len(name)), name.encode(), struct.pack("<ii", 4, sums.size)]
        parts.append((4 * (sums / counts)).astype("<f4").tobytes())
    path.write_bytes(b"".join([*parts, struct.pack("<ii", 4, 22), b"/home/them/private.txt"]))


@pytest.mark.slow
def test_llama_quantize_gives_a_tuned_files_types_from_its_list(project, engine):
    row = project.rows["tuned-3.5bpw"]
    listed, tuned = project.folder / row["tuning"]["type_list"], types_of(project.folder / row["path"])
    words = ["--imatrix", MATRIX, "--tensor-type-file", listed, REFERENCE, "theirs.gguf", "Q8_0"]
    engine.run("llama-quantize", *words, cwd=project.folder)
    theirs, ends = types_of(project.folder / "theirs.gguf"), ("token_embd.weight", "output.weight")
    nearest = {"IQ1_S": "IQ1_M", "IQ2_XXS": "IQ2_S", "IQ2_XS": "IQ2_S"}
    assert theirs == tuned | {name: nearest.get(tuned[name], tuned[name]) for name in ends}
    assert len(set(tuned.values())) > 2
    text = listed.read_text()
    listed.unlink()
    assert project.run() == {"catalog"} and listed.read_text() == text


def test_a_given_matrix_and_list_reach_the_plan_the_card_and_a_rebuild(first, project, tmp_path):
    write_dat(dat := tmp_path / "their imatrix.dat", imatrix.read(first.folder / MATRIX).entries)
    (project.folder / "same.gguf").write_bytes((first.folder / MATRIX).read_bytes())
    (types := tmp_path / "types.txt").write_text("blk\\.0\\.ffn_down=Q8_0\nffn_(up|down) = Q2_K  # the others\n")
    custom = {"method": "stock", "type": "Q4_K_M", "imatrix": str(dat), "tensor_types": str(types)}
    project.config["variants"] = [first.config["variants"][1], stock("same", imatrix="same.gguf"), custom]
    project.config["publish"] = {"owner": "me"}
    planned = {file["name"]: file for file in json.loads(project.command("quantmill", "plan", "--json"))["files"]}
    made = {job for job in project.run() if not job.startswith("header")}
    taken_in = {f"given_imatrix/tiny/{files.sha256(path)[:12]}" for path in (dat, project.folder / "same.gguf")}
    assert made - {"catalog", "release"} == {"stock/tiny/same", "stock/tiny/custom-Q4_K_M", *taken_in}
    row, plain = project.rows["custom-Q4_K_M"], first.folder / first.rows["Q4_K_M"]["path"]
    tensors = read_gguf(plain)[1]
    assert read_gguf(project.folder / project.rows["same"]["path"])[1] == tensors
    changed = {name: "Q2_K" for name in tensors if "ffn_up" in name or "ffn_down" in name}
    assert types_of(project.folder / row["path"]) == types_of(plain) | changed | {"blk.0.ffn_down.weight": "Q8_0"}
    keys, own = read_gguf(project.folder / row["path"])
    assert all(own[name] == tensors[name] for name in tensors.keys() - changed)
    assert keys["quantize.imatrix.dataset"] == "given" and row["calibration"] is None
    assert planned["custom-Q4_K_M"]["bpw"] == pytest.approx(row["bpw"], abs=0.01) != planned["same"]["bpw"]

    release = project.folder / "results/release"
    card = (release / "tiny-GGUF/README.md").read_text()
    assert "a given importance matrix" in card and "given tensor types" in card and "their imatrix" not in card
    assert (release / "tiny-tuned-GGUF/tiny-tuned-3.5bpw.types.txt").read_text().startswith("^")
    types.write_text(types.read_text() + "# A comment changes no rule.\n")
    assert project.run() == set()

    dat.unlink(), types.unlink()
    reproduce(tmp_path / "again", {}, release / "quantmill-catalog", "--variant", "custom-Q4_K_M", "--dry-run")
    again = QuickProject(tmp_path / "again", yaml.safe_load((tmp_path / "again/config.yaml").read_text()))
    again.run()
    assert again.rows["custom-Q4_K_M"]["sha256"] == row["sha256"]
    assert again.rows["custom-Q4_K_M"]["imatrix"]["sha256"] == row["imatrix"]["sha256"]


def test_what_does_not_suit_the_model_fails_its_own_row(first, project):
    matrices = {"narrow": "blk.0.attn_q.weight", "deep": "blk.9.attn_q.weight"}
    for name, tensor in matrices.items():
        importance.write(project.folder / f"{name}.gguf", {tensor: [np.ones((1, 32)), np.ones(1)]}, "text", 1, 1)
    lists = {"typo": "down_proj=Q8_0", "norm": "attn_norm=Q8_0", "blind": "ffn_up=IQ2_XXS"}
    for name, rule in lists.items():
        (project.folder / f"{name}.txt").write_text(rule)
    project.config["variants"] = [
        first.config["variants"][0],
        *(stock(name, imatrix=f"{name}.gguf") for name in matrices),
    ]
    project.config["variants"] += [stock(name, tensor_types=f"{name}.txt", calibration=False) for name in lists]
    project.run(status=1)
    for name, words in {
        "narrow": "has 32 values for blk.0.attn_q.weight, which needs 256",
        "deep": "has blk.9.attn_q.weight, which tiny lacks",
        "typo": "down_proj=q8_0 matches no tensor",
        "norm": "only tensors that are never quantized",
        "blind": "cannot be IQ2_XXS without importance data",
    }.items():
        assert words in project.rows[name]["error"]
    assert project.rows["Q4_K_M"]["status"] == "ok"
