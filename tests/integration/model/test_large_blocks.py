"""A block of many experts is held once, so that the largest ones fit a GPU."""

import pytest
import torch
import transformers

from quantmill.errors import QuantmillError
from quantmill.model import shapes, streamed
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.streamed import StreamedModel
from quantmill.quant import balance
from support import strict_device, tiny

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
        assert StreamedModel(source).device == "cpu"
        monkeypatch.setattr(shapes, "MOST_COPIED", 0)
        assert StreamedModel(source).device == strict_device.NAME


def test_experts_that_read_one_norm_are_balanced_as_one_matrix():
    generator = torch.Generator().manual_seed(0)
    both = torch.randn(6, 200, 64, generator=generator) * torch.rand(64, generator=generator).add(0.2)
    halves, importance = both.split(100, 1), torch.rand(1, 64, generator=generator).add(0.1)
    expected = balance.column_scales([half.flatten(0, 1)[None] for half in halves], importance)
    assert expected.std() > 0.1 and torch.allclose(balance.column_scales(halves, importance), expected)
