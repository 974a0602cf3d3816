"""A block of many experts is held once, or its experts are paged, so that the largest ones fit a GPU."""

import pytest
import torch
import transformers

from quantmill.calibration import block_statistics, memory, stages
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.config.expansion import Target
from quantmill.errors import QuantmillError
from quantmill.methods.gguf_layout import GgufLayout
from quantmill.methods.tuned import budget
from quantmill.methods.tuned.allocation import allocate
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model import shapes, streamed
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.streamed import StreamedModel
from quantmill.quant import balance, solver
from support import convert_all, strict_device, tiny

BLOCK = "model.layers.0"
KINDS = {
    "mixtral": {"num_local_experts": 24, "num_experts_per_tok": 2},
    "qwen3_moe": tiny.EXPERTS | {"num_experts": 24},
}


@pytest.fixture(params=KINDS)
def source(request, spm, tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "_STACKED_AT_ONCE", 1)
    monkeypatch.setattr(streamed, "_MOST_PIECES", 4)
    return tiny.model(tmp_path / "source", spm, request.param, num_hidden_layers=1, **KINDS[request.param])


def test_experts_that_are_loaded_in_pieces_are_those_of_transformers(source):
    expected = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").state_dict()
    model = StreamedModel(source)
    for _ in range(2):
        with model.holding(BLOCK):
            assert all(torch.equal(own.cpu(), expected[name]) for name, own in model.parameters(BLOCK).items())


def test_an_expert_of_another_shape_is_named(source):
    with tiny.edited_weights(source) as tensors:
        for key in (key for key in tensors if ".experts.20." in key):
            tensors[key] = tensors[key][:-1].contiguous()
    with (
        pytest.raises(QuantmillError, match=r"no tensor of shape \[24, .*experts"),
        StreamedModel(source).holding(BLOCK),
    ):
        pass


@strict_device.WITHOUT_GPU
@pytest.mark.parametrize("is_large", [False, True])
def test_a_block_takes_what_the_plan_gives_it(source, monkeypatch, is_large):
    monkeypatch.setattr(streamed, "_MOST_PIECES", 24)
    if is_large:
        monkeypatch.setattr(shapes, "MOST_COPIED", 0)
    planned = shapes.from_config(source / "config.json").blocks[0]
    with strict_device.attached() as usage:
        model = StreamedModel(source)
        with model.holding(BLOCK), Bfloat16Matmuls(parameters := model.parameters(BLOCK)):
            for experts in (own for own in parameters.values() if own.dim() == 3):
                for weights in experts:
                    torch.nn.functional.linear(weights.new_ones(32, weights.shape[1]), weights)
    assert usage.peak_bytes == pytest.approx(planned.held_bytes, rel=0.06)
    assert (planned.held_bytes < 4.5 * planned.parameters) == is_large


@strict_device.WITHOUT_GPU
def test_a_large_block_stays_on_a_gpu_that_has_no_room_for_a_copy(source, monkeypatch):
    model = StreamedModel(source)
    with strict_device.attached(memory_bytes=int(1.5 * (model.size_bytes("") + model.size_bytes(BLOCK)))):
        assert StreamedModel(source).paged
        monkeypatch.setattr(shapes, "MOST_COPIED", 0)
        model = StreamedModel(source)
        assert model.device == strict_device.NAME and not model.paged


@strict_device.WITHOUT_GPU
def test_a_gpu_that_is_smaller_than_a_block_gives_its_logits(source):
    whole = StreamedModel(source, device="cpu")
    with strict_device.attached(memory_bytes=whole.size_bytes(BLOCK) // 2) as usage:
        found = StreamedModel(source).logits(range(32))
    assert usage.flops and abs(found - whole.logits(range(32))).max() < 1e-4


@pytest.mark.slow
@strict_device.WITHOUT_GPU
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_gpu_that_cannot_hold_a_block_calibrates_and_rounds_it_alike(engine, spm, tmp_path, monkeypatch, kind):
    """gpt-oss has its experts in one stored tensor, transposed, and with the rows of two matrices interleaved."""
    monkeypatch.setattr(memory, "_BASE_BYTES", 2 * 10**7)  # It stands for the trials, which are cut down too.
    monkeypatch.setattr(block_statistics, "_TRIAL_ELEMENTS", 1)
    monkeypatch.setattr(solver, "rows_at_once", lambda _device: 1024)
    monkeypatch.setattr(memory, "LOGIT_TOKENS", 32)
    monkeypatch.setattr(shapes, "_MOST_EXPERT_ELEMENTS", 0)
    keys = {"num_experts_per_tok": 2, "num_hidden_layers": 1, "intermediate_size": 256}
    keys |= {"num_local_experts": 32} if kind == "gpt_oss" else tiny.EXPERTS | {"num_experts": 32}
    source = tiny.model(tmp_path / "m", spm, kind, **keys)
    reference = convert_all.convert(str(engine.layout.converter), source)
    windows = torch.randint(1024, (8, 64), generator=torch.Generator().manual_seed(0)).tolist()
    footprint = memory.calibration_footprint(shapes.from_config(source / "config.json"), 128, 64)
    room_bytes, found = footprint.paged.peak_bytes(2) - footprint.paged.host_bytes, {}
    assert room_bytes < footprint.peak_bytes(1)
    for name, memory_bytes in {"whole": 10**10, "paged": room_bytes + 10**4}.items():
        with strict_device.attached(memory_bytes) as usage:
            model = ModelAndText(source, windows).model()
            stages.prepare(GgufLayout.read(engine, model, reference), None, windows, tmp_path / name).run()
            assert model.device == strict_device.NAME and model.paged == (name == "paged")
            found[name] = Statistics.load(tmp_path / name), usage.moved_bytes
    (whole, whole_bytes), (paged, paged_bytes) = found.values()
    assert whole_bytes < paged_bytes < 20 * footprint.paged.host_bytes
    assert paged.folds == whole.folds and bool(whole.folds) == (kind != "gpt_oss")
    assert paged.tensors.keys() == whole.tensors.keys() >= {"blk.0.ffn_down_exps.weight"}
    for name, own in paged.tensors.items():
        assert own.level == pytest.approx(whole.tensors[name].level, rel=0.05), name
        assert torch.allclose(paged.importance(name, "cpu"), whole.importance(name, "cpu"), rtol=0.02), name
    chosen = allocate(budget.resolve(engine, reference, Target(bpw=6), ()), paged, fold=False)
    with strict_device.attached(room_bytes) as usage:
        GgufWriter(engine, reference, paged, chosen).write(tmp_path / "tuned.gguf")
    assert usage.flops


def test_experts_that_read_one_norm_are_balanced_as_one_matrix():
    generator = torch.Generator().manual_seed(0)
    both = torch.randn(6, 200, 64, generator=generator) * torch.rand(64, generator=generator).add(0.2)
    halves, importance = both.split(100, 1), torch.rand(1, 64, generator=generator).add(0.1)
    expected = balance.column_scales([half.flatten(0, 1)[None] for half in halves], importance)
    assert expected.std() > 0.1 and torch.allclose(balance.column_scales(halves, importance), expected)
