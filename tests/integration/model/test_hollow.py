"""A hollow reference takes no disk for most experts, and gives the files that a whole one does."""

import pytest

from quantmill.errors import QuantmillError
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.hollow import Holes
from quantmill.records.jobs import Manifest
from quantmill.records.results import FileResult
from quantmill.runtimes.llamacpp import gguf_files
from support import quantized, tiny
from support.project import QuickProject, small_config


@pytest.fixture(scope="module")
def source(spm, tmp_path_factory):
    keys = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 3}
    return quantized.to_fp8(tiny.model(tmp_path_factory.mktemp("hollow") / "m", spm, "mixtral", **keys))


@pytest.mark.slow
def test_a_hollow_reference_gives_the_files_of_a_whole_one(engine, source, tmp_path, monkeypatch, pytestconfig):
    variants = [{"method": "stock", "type": ["Q4_K_M", "IQ3_XXS"]}, {"method": "tuned", "match": "Q4_K_M"}]
    tensors, taken_bytes, klds = [], [], []
    for name, keys in {"by default": {}, "whole": {"hollow": False}}.items():
        config = small_config({}, variants, engine={"path": pytestconfig.getoption("engine")})
        config["models"] = [{"source": str(source), "stand_in": "Q8_0", **keys}]
        project = QuickProject(tmp_path / name, config)
        project.run()
        monkeypatch.chdir(project.folder)
        reference, *files = (row.file for row in Manifest.load().rows)
        taken_bytes.append(512 * reference.artifact.stat().st_blocks)
        stored = (gguf_files.tensors(engine, file.artifact) for file in files)
        tensors.append([{t.name: t.read_bytes(0, t.matrices * t.rows) for t in own} for own in stored])
        klds.append([row["divergence"]["text"]["kld"] for row in project.rows.values()])
        assert reference.load(FileResult).parameters == files[0].load(FileResult).parameters
    assert [ours == theirs for ours, theirs in zip(*tensors, strict=True)] == [True] * 3
    assert klds[0] == pytest.approx(klds[1])
    assert taken_bytes[1] - taken_bytes[0] == pytest.approx(2 * 2 * 4 * 3 * 256 * 256, rel=0.05)


def test_experts_that_the_converter_changes_are_refused(engine, source):
    reference, holes = tiny.convert(engine, source), Holes(Checkpoint(source))
    tensors = gguf_files.tensors(engine, reference)
    for tensor, filled in zip(tensors, holes.filled(tensors), strict=True):
        assert (tensor is filled) == ("_exps" not in tensor.name or tensor.name.startswith("blk.0."))
        if tensor is not filled:  # These rows span three experts.
            assert filled.read_bytes(200, 400) == tensor.read_bytes(200, 400)
    with reference.open("r+b") as file:
        file.seek(next(tensor.offset for tensor in tensors if tensor.name == "blk.0.ffn_up_exps.weight"))
        file.write(b"\1\1")
    with pytest.raises(QuantmillError, match="does not copy this model's experts as they are; set `hollow: false`"):
        holes.filled(tensors)


def test_a_model_without_experts_cannot_be_hollow(llama):
    with pytest.raises(QuantmillError, match="does not store each expert's matrices"):
        Holes(Checkpoint(llama))
