"""The loader keeps weights packed, and the model computes what the unpacked one does."""

import accelerate
import pytest
import torch
import transformers

from quantmill import loader
from quantmill.errors import QuantmillError
from quantmill.runtimes.transformers import packed
from quantmill.runtimes.transformers.packed import PackedWeight
from support import mlx, quantized, strict_device, tiny
from support.checkpoints import PROBE, builder_for, stored

KINDS = {
    "llama": {"attention_bias": True},
    "qwen3_moe": tiny.EXPERTS,
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 2, "intermediate_size": 128, "intermediate_size_mlp": 128},
}
IDS = torch.tensor([PROBE[:24]])


@pytest.fixture(scope="module")
def sources(spm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    made = {kind: tiny.model(folder / kind, spm, kind, num_hidden_layers=1, **own) for kind, own in KINDS.items()}
    return made | {"gpt_oss": quantized.gpt_oss(folder / "gpt_oss", spm)}


@pytest.fixture(scope="module")
def sinq(sources, tmp_path_factory):
    builder_for(sources["qwen3_moe"], {"method": "sinq"}).quantize(made := tmp_path_factory.mktemp("sinq") / "made")
    return made


def held_bytes(module):
    return sum(own.stored_bytes if isinstance(own, PackedWeight) else own.nbytes for own in module.parameters())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "entry"),
    [
        ("gpt_oss", {"method": "sinq", "bits": 3}),
        ("gpt_oss", None),
        ("granitemoe", {"method": "rtn"}),
        slow("granitemoe", {"method": "sinq", "bits": 5, "tiling": "2d"}),
        slow("qwen3_moe", {"method": "mxfp4"}),
        slow("qwen3_moe", {"method": "nvfp4", "activations": True}),
        slow("qwen3_moe", {"method": "tuned", "format": "mlx", "bpw": 5}),
        slow("llama", {"method": "fp8", "activations": True, "cache_scales": True}),
        slow("llama", {"method": "nvfp4"}),
        slow("llama4_text", {"method": "sinq"}),
    ],
    ids=str,
)
def test_a_packed_model_is_as_small_as_its_files_and_computes_the_same(sources, tmp_path, monkeypatch, kind, entry):
    made = tmp_path / "made" if entry else sources[kind]
    if entry and "format" in entry:
        mlx.make(sources[kind], tmp_path, bpw=entry["bpw"])
    elif entry:
        builder_for(sources[kind], entry).quantize(made)
    assert held_bytes(loader.load(made)) <= 1.01 * sum(tensor.nbytes for tensor in stored(made).values())

    unpacked, dimensions = PackedWeight.unpacked, set()
    monkeypatch.setattr(PackedWeight, "unpacked", lambda weight: dimensions.add(weight.dim()) or unpacked(weight))
    monkeypatch.setattr(packed, "_BAND_WEIGHTS", 2**14)
    small, whole = (loader.load(made, dtype="float32", packed=keeps) for keeps in (True, False))
    with torch.inference_mode():
        found = small(IDS).logits
    assert dimensions == {2}, "experts are unpacked one at a time"
    with torch.no_grad():
        expected = whole(IDS).logits
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_packed_model_generates_converts_and_saves_but_cannot_be_changed(sinq, tmp_path):
    small, whole = loader.load(sinq), loader.load(sinq, packed=False)
    size_bytes = held_bytes(small)
    small.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(saved[name], values) for name, values in whole.state_dict().items())
    assert small.num_parameters() == whole.num_parameters()

    small, whole = small.float(), whole.float()
    assert size_bytes < held_bytes(small) < held_bytes(whole) / 2
    assert small.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 26)
    small(IDS, labels=IDS).loss.backward()
    assert small.get_input_embeddings().weight.grad.abs().sum() > 0
    with pytest.raises(QuantmillError, match="packed=False"):
        small.model.layers[0].self_attn.q_proj.weight.zero_()


@strict_device.WITHOUT_GPU
@torch.no_grad()
def test_packed_weights_go_to_a_gpu_and_can_be_offloaded(sinq):
    on_host = loader.load(sinq, dtype="float32")
    expected = on_host(IDS).logits
    with strict_device.attached() as usage:
        module = loader.load(sinq, dtype="float32")
        assert module.device.type == strict_device.NAME and usage.moved_bytes < 1.1 * held_bytes(on_host)
        torch.testing.assert_close(module(IDS.to(module.device)).logits.cpu(), expected, atol=1e-3, rtol=1e-3)
    weights = dict(on_host.named_parameters())
    accelerate.cpu_offload(on_host, torch.device("cpu"), state_dict=weights)
    torch.testing.assert_close(on_host(IDS).logits, expected)
