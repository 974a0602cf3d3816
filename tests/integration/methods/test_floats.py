"""NVFP4, MXFP4, FP8 in blocks and the scales of an FP8 cache, on tiny models."""

import json

import pytest
import torch
import transformers

from quantmill import loader
from quantmill.errors import QuantmillError
from quantmill.model.streamed import StreamedModel
from quantmill.quant import floats
from quantmill.runtimes.transformers.walked import WalkedRuntime
from quantmill.workflow import lifecycle
from support import tiny
from support.architectures import DEEPSEEK_671B, LLAMA_8B
from support.checkpoints import PROBE, WINDOWS, builder_for, kld, make, quantize, stored
from support.quantized import FP4


@pytest.fixture(scope="module")
def sources(spm, tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("sources"), {"llama": {}, "qwen3_moe": tiny.EXPERTS}
    kinds["granitemoe"] = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return {k: tiny.roughen(tiny.model(folder / k, spm, k, num_hidden_layers=1, **own)) for k, own in kinds.items()}


@torch.no_grad()
def logits(module):
    return module(torch.tensor([PROBE], device=module.device)).logits[0].float().cpu().numpy()


def test_a_weight_goes_to_the_nearest_4_bit_float():
    exact = torch.linspace(-7, 7, 1401) + 1e-3
    assert torch.equal(floats.Mxfp4().nearest(exact), FP4[(exact[:, None] - FP4).abs().argmin(1)])


@pytest.mark.parametrize(("kind", "device"), [("llama", "cpu"), ("qwen3_moe", tiny.DEVICES[1])])
def test_4_bit_floats_load_as_they_were_made_and_beat_plain_rounding(sources, tmp_path, kind, device):
    entries = {"nvfp4": {"fold": True}, "mxfp4": {}, "rtn": {"group_size": 32}}
    found = {k: make(sources[kind], tmp_path / k, {"method": k} | own, device) for k, own in entries.items()}
    assert found["nvfp4"][1] < found["mxfp4"][1] < found["rtn"][1]
    for name, bits in {"nvfp4": 4.5, "mxfp4": 4.25}.items():
        record, tensors = found[name][0], stored(tmp_path / name)
        assert record.type == name.upper() and record.quantization.needs_loader == (kind != "llama")
        own = [tensors[f"model.layers.0.self_attn.o_proj.weight_{part}"].nbytes for part in ("packed", "scale")]
        assert 8 * sum(own) == bits * 256 * 256


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_layers_that_vllm_joins_share_their_scales_and_a_walk_rounds_activations_alike(sources, tmp_path, kind):
    source = sources[kind]
    _, weights_only = make(
        source, made := tmp_path / "made", {"method": "nvfp4", "activations": True, "cache_scales": True}
    )
    tensors = stored(made)
    for joined in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        for scale in ("weight_global_scale", "input_global_scale"):
            own = [float(v) for k, v in tensors.items() if k.endswith(tuple(f"{j}.{scale}" for j in joined))]
            assert len(own) > 1 == len(set(own))
    original, loaded = StreamedModel(source).logits(PROBE), logits(loader.load(made, dtype="float32"))
    assert 1.3 * weights_only < kld(original, loaded) < 5 * weights_only
    (walked := WalkedRuntime(made)).quantize_activations()
    assert kld(loaded, next(walked.logits(PROBE))) < weights_only / 5


@pytest.mark.parametrize("method", ["nvfp4", "mxfp4"])
def test_plain_transformers_loads_4_bit_floats(sources, tmp_path, method):
    _, expected = make(sources["llama"], tmp_path / "made", {"method": method})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "made")
    assert kld(StreamedModel(sources["llama"]).logits(PROBE), logits(theirs)) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_experts_round_their_inputs_too(sources, tmp_path, kind):
    entry = {"method": "nvfp4", "activations": True, "keep": ["lm_head", "self_attn"]}
    _, weights_only = make(sources[kind], tmp_path / "made", entry)
    loaded = logits(loader.load(tmp_path / "made", dtype="float32"))
    assert 1.3 * weights_only < kld(StreamedModel(sources[kind]).logits(PROBE), loaded) < 5 * weights_only


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_fp8_in_blocks_has_a_scale_for_each_tile(sources, tmp_path, kind):
    record, found = make(sources[kind], tmp_path / "made", {"method": "fp8", "granularity": "block"})
    assert 0 < found < 0.02 and record.quantization.group_size == 128
    assert stored(tmp_path / "made")["model.layers.0.self_attn.k_proj.weight_scale"].shape == (1, 2)


def test_a_short_last_tile_has_its_own_scale():
    weights = torch.cat([torch.full((1, 128, 128), 448.0), torch.full((1, 64, 128), -896.0)], 1)
    scale = floats.TiledFloat8(8, 128, torch.bfloat16, floating=True).fit(weights).scale
    assert scale.flatten().tolist() == [1] * 128 + [2] * 64


def test_cache_scales_span_twice_the_keys_and_values_of_calibration(sources, tmp_path):
    make(sources["llama"], made := tmp_path / "made", {"method": "fp8", "cache_scales": True})
    module = transformers.AutoModelForCausalLM.from_pretrained(sources["llama"], dtype="float32")
    (layer,) = module(torch.tensor(WINDOWS), use_cache=True).cache.layers
    for name, cached in {"k_scale": layer.keys, "v_scale": layer.values}.items():
        scale = float(stored(made)[f"model.layers.0.self_attn.{name}"])
        assert 448 * scale == pytest.approx(2 * float(cached.detach().abs().max()), rel=0.03)
    scheme = json.loads((made / "config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    assert (scheme["type"], scheme["num_bits"], scheme["strategy"]) == ("float", 8, "tensor")


@pytest.mark.parametrize(("kind", "types"), [("llama", ["fp8", "nvfp4"]), ("qwen3_moe", ["mxfp4", "int8"])])
def test_adaptive_mixes_floats(sources, tmp_path, kind, types):
    entry = {"method": "adaptive", "types": types}
    given = builder_for(sources[kind], entry | {"kld": 1})
    measured = given.sensitivity()
    least_bytes = measured.other_tensor_bytes + sum(min(unit.bytes.values()) for unit in measured.layers)
    builder = builder_for(sources[kind], entry | {"bpw": (bpw := 8 * (least_bytes + 90_000) / measured.parameters)})
    built, record = quantize(builder, tmp_path / "made")
    assert record.type == " + ".join(sorted(map(str.upper, types))) and bpw - 0.5 < record.bpw <= bpw
    assert kld(built.logits, logits(loader.load(tmp_path / "made", dtype="float32"))) < 0.01


@pytest.mark.parametrize(
    ("config", "entry", "message"),
    [
        (LLAMA_8B | {"intermediate_size": 14352}, {"method": "mxfp4"}, "every 32 columns.*dimension of 14352"),
        (LLAMA_8B | {"intermediate_size": 14400}, {"method": "fp8", "granularity": "block"}, "every 128 columns"),
        (LLAMA_8B, {"method": ["int8", "fp8"], "granularity": "block"}, "only to fp8"),
        (LLAMA_8B, {"method": "nvfp4", "group_size": 32}, "group_size applies only to"),
        (LLAMA_8B, {"method": "adaptive", "bpw": 6, "types": ["nvfp4", "mxfp4"]}, "one type of 4 bits and one of 8"),
        (DEEPSEEK_671B, {"method": "fp8", "cache_scales": True}, "keys and values of its own"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_the_plan(here, config, entry, message):
    (here / "model.json").write_text(json.dumps(config | {"architectures": ["SomeForCausalLM"]}))
    with pytest.raises(QuantmillError, match=message):
        lifecycle.make_plan([], {"models": ["model.json"], "variants": [entry]}, planning=True)
