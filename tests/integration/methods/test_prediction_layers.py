"""A tuned calibration runs a model's prediction layer as an engine does, and rounds it by what it measured."""

import multiprocessing
from types import SimpleNamespace

import pytest
import torch
import transformers
from gguf import GGUFReader
from safetensors.torch import load_file

from quantmill.calibration import stages
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.config.expansion import Target
from quantmill.methods.gguf_layout import GgufLayout
from quantmill.methods.tuned import budget
from quantmill.methods.tuned.allocation import allocate
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model.streamed import StreamedModel
from quantmill.runtimes.llamacpp.runtime import open_runtime
from support import convert_all, predicting, tiny

WINDOWS = torch.randint(3, 1000, (8, 48), generator=torch.Generator().manual_seed(0))
LAYER = f"blk.{predicting.DEPTH}."


def calibrate(engine, source, reference, folder, windows=WINDOWS, **options):
    layout = GgufLayout.read(engine, ModelAndText(source, []).model(), reference)  # The GGUF has no tokenizer.
    stages.prepare(layout, None, windows.tolist(), folder, **options).run()
    return Statistics.load(folder)


def mean_squares(statistics, name):
    squares, counts = statistics.squares(LAYER + name)
    return squares[0] / counts[0]


@pytest.fixture(scope="module")
def glm(engine, spm, tmp_path_factory):
    source = predicting.glm((top := tmp_path_factory.mktemp("glm")) / "model", spm)
    # A converter imports the gguf package of its own tree, which this process may already have from elsewhere.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        converted = pool.apply(convert_all.convert, (str(engine.layout.converter), source))
    reference = converted.replace(top / "reference.gguf")
    return SimpleNamespace(source=source, reference=reference, found=calibrate(engine, source, reference, top / "own"))


def test_the_layer_gets_each_token_with_the_state_that_predicted_it(glm):
    """The oracle is transformers' model with one block more, whose last block is handed the joined inputs."""
    model = transformers.AutoModel.from_pretrained(f"{glm.source}.deeper", dtype="float32").requires_grad_(False)
    stored, seen = load_file(glm.source / "model.safetensors"), {}

    def own(name):
        return stored[f"model.layers.{predicting.DEPTH}.{name}.weight"].float()

    def normed(vectors, name):
        return torch.nn.functional.rms_norm(vectors, [256], own(name), model.config.rms_norm_eps)

    def join(_block, inputs):
        before = torch.cat([torch.zeros(8, 1, 256), model.norm(inputs[0])[:, :-1]], 1)
        seen["nextn.eh_proj"] = torch.cat([normed(own("embed_tokens")[WINDOWS], "enorm"), normed(before, "hnorm")], -1)
        return seen["nextn.eh_proj"] @ own("eh_proj").T, *inputs[1:]

    (block := model.layers[-1]).register_forward_pre_hook(join)
    block.self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.update(attn_output=inputs[0]))
    block.register_forward_hook(
        lambda *call: seen.update({"nextn.shared_head_head": normed(call[2], "shared_head.norm")})
    )
    model(WINDOWS)
    assert len(seen) == 3
    for name, vectors in seen.items():
        assert torch.allclose(mean_squares(glm.found, f"{name}.weight"), vectors.square().mean((0, 1)), rtol=0.05), name


def test_no_tensor_is_unmeasured_and_the_layer_s_rounding_is_compensated(glm, engine, tmp_path):
    bounds = budget.resolve(engine, glm.reference, Target(bpw=5), ())
    allocation = allocate(bounds, glm.found, fold=True)
    assert all(choice.measured for choice in allocation.tensors.values())
    assert {f"{LAYER}nextn.{name}.weight" for name in ("eh_proj", "embed_tokens")} < allocation.tensors.keys()
    assert allocation.tensors[f"{LAYER}attn_output.weight"].rounding == "compensated"
    assert f"{LAYER}attn_norm.weight" in allocation.folds
    GgufWriter(engine, glm.reference, glm.found, allocation).write(tmp_path / "tuned.gguf")
    with open_runtime(engine, tmp_path / "tuned.gguf", length=48, check=True) as runtime:
        found = torch.tensor(next(runtime.logits(WINDOWS[0].tolist())))
    expected = torch.tensor(StreamedModel(glm.source, device="cpu").logits(WINDOWS[0].tolist()))
    assert (found - expected).std() < 0.3 * expected.std()


def test_the_model_s_own_statistics_are_as_without_the_layer(glm, engine, tmp_path, monkeypatch):
    monkeypatch.setattr("quantmill.model.prediction.find", lambda *_: None)
    without = calibrate(engine, glm.source, glm.reference, tmp_path).tensors
    assert without == {name: own for name, own in glm.found.tensors.items() if not name.startswith(LAYER)}


def test_the_engine_gives_the_layer_the_same_inputs(engine, bpe, tmp_path):
    if "--nextn" not in engine.usage("llama-imatrix"):
        pytest.skip("this engine does not run prediction layers")
    reference = tiny.convert(engine, source := predicting.qwen(tmp_path / "model", bpe))
    (tmp_path / "text").write_text(text := tiny.prose(1, 80))
    flags = ["-c", 128, "-b", 128, "--chunks", 4, "--no-ppl", "--no-escape", "--nextn"]
    engine.run("llama-imatrix", "-m", reference, "-f", "text", "-o", "theirs.gguf", *flags, cwd=tmp_path)
    with open_runtime(engine, reference, length=128) as runtime:
        windows = torch.tensor(runtime.library.call("tokenize", text, True)[:512]).view(4, 128)
    ours = calibrate(engine, source, reference, tmp_path / "ours", windows)
    theirs = {tensor.name: torch.tensor(tensor.data) for tensor in GGUFReader(tmp_path / "theirs.gguf").tensors}
    for name in ("nextn.eh_proj.weight", "attn_v.weight", "ffn_down.weight"):
        expected = theirs[f"{LAYER}{name}.in_sum2"].flatten() / theirs[f"{LAYER}{name}.counts"].flatten()
        assert (mean_squares(ours, name) - expected).norm() < 0.03 * expected.norm(), name
