"""Safetensors variants of tiny models, made and loaded in this process."""

import json
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.utils.match import match_name

from quantmill import loader, registry
from quantmill.calibration import allocation
from quantmill.calibration.hessians import ActivationStatistics
from quantmill.calibration.walk import GRADIENTS, CalibrationWalk, batched
from quantmill.config import expansion, models
from quantmill.config.methods import known_methods
from quantmill.errors import QuantmillError
from quantmill.evaluate import parity, reload_check
from quantmill.model import matrices, shapes, shards
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.streamed import StreamedModel
from quantmill.model.tokenizer import Tokenizer
from quantmill.quant import uniform
from quantmill.workflow import lifecycle
from support import quantized, strict_device, tiny
from support.checkpoints import PROBE, WINDOWS, builder_for, calibrate, kld, make, stored
from support.marks import slow_except

KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gemma3_text": {"num_hidden_layers": 2},
    "qwen3_moe": tiny.EXPERTS,
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


@pytest.fixture(scope="module")
def sources(spm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    made = {kind: tiny.model(folder / kind, spm, kind, **changes) for kind, changes in KINDS.items()}
    for source in made.values():
        tiny.roughen(source)
    return made | {"gpt_oss": quantized.gpt_oss(folder / "gpt_oss", spm)}


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("kind", slow_except(["llama", "qwen3_moe"], "llama"))
@pytest.mark.parametrize(
    ("entry", "most_kld"),
    [
        ({"method": "int8"}, 0.002),
        ({"method": "int8", "granularity": "tensor", "symmetric": False, "range": "mse"}, 0.03),
        ({"method": "int8", "range": "percentile", "activations": True, "fold": True}, 0.01),
        ({"method": "fp8"}, 0.02),
        ({"method": "fp8", "granularity": "tensor", "activations": False}, 0.02),
        ({"method": "gptq", "bits": 8, "symmetric": False, "keep": []}, 0.002),
        ({"method": "awq", "bits": 8, "group_size": 32}, 0.002),
        ({"method": "asinq", "bits": 8, "tiling": "2D"}, 0.002),
    ],
    ids=str,
)
def test_a_variant_loads_as_it_was_made(sources, tmp_path, kind, entry, most_kld, device):
    record, found = make(sources[kind], tmp_path / "made", entry, device)
    assert 0 < found < most_kld
    assert not [
        name for name, kind in record.tensor_types.items() if "proj" in name and "bias" not in name and kind == "BF16"
    ]
    assert (record.tensor_types["lm_head.weight"] == "BF16") == ("keep" not in entry)


def test_experts_run_in_float32_with_the_kernel_that_a_gpu_would_choose(sources, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.moe.get_best_experts_implementation", lambda *_: "batched_mm")
    assert 0 < make(sources["qwen3_moe"], tmp_path / "made", {"method": "int8"})[1] < 0.002


def test_int8_halves_its_layers_and_copies_the_rest(sources, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 300_000)
    make(sources["llama"], made := tmp_path / "made", {"method": "int8", "keep": ["lm_head", "layers.1.mlp"]})
    before, after = stored(sources["llama"]), stored(made)
    for key, tensor in before.items():
        if key.endswith("proj.weight") and "layers.1.mlp" not in key:
            assert 2 * after[f"{key}_packed"].nbytes == tensor.nbytes
        else:
            assert torch.equal(after[key], tensor)
    assert len(list(made.glob("*.safetensors"))) > 3 and (made / "generation_config.json").exists()
    assert transformers.AutoModelForCausalLM.from_pretrained(made)(torch.tensor([PROBE])).logits.isfinite().all()


def test_gptq_rounds_experts_that_pool_their_hessian(sources, tmp_path, monkeypatch):
    """Those of real models do, as they are many and wide."""
    monkeypatch.setattr(shapes, "_MOST_EXPERT_ELEMENTS", 0)
    pooled = calibrate(sources["qwen3_moe"], tmp_path / "statistics")
    assert len(pooled.inputs("model.layers.0.mlp.experts.gate_up_proj", slice(None), "cpu").order) == 1
    klds = [
        make(sources["qwen3_moe"], tmp_path / name, {"method": name}, statistics=pooled)[1] for name in ("gptq", "rtn")
    ]
    assert klds[0] < klds[1]


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("entry", [{"method": "gptq", "bits": 8}, {"method": "fp8"}], ids=str)
def test_experts_that_are_stored_as_one_tensor_are_written_one_by_one(sources, tmp_path, entry, device):
    record, found = make(sources["granitemoe"], made := tmp_path / "made", entry, device)
    assert 0 < found < 0.04 and record.quantization.needs_loader
    layers = {key.rpartition(".")[0] for key in stored(made) if "layers.1.block_sparse_moe.experts" in key}
    assert len(layers) == 4 * 3 and not [key for key in stored(made) if "input_linear" in key]
    # Each layer holds the half of the source's tensor that vLLM takes it for.
    settings = json.loads((made / "config.json").read_text())["quantization_config"]
    tiny.edit_json(made / "config.json", quantization_config=settings | {"quantmill": {}})
    source = stored(sources["granitemoe"])["model.layers.1.block_sparse_moe.input_linear.weight"].float()
    up = Checkpoint(made).read("model.layers.1.block_sparse_moe.experts.2.up_proj.weight")
    assert (up - source[2, 256:]).norm() < 0.05 * up.norm()
    tiny.edit_json(made / "config.json", quantization_config=settings | {"quantmill": {"format_version": 2}})
    with pytest.raises(QuantmillError, match="newer quantmill"):
        loader.load(made)


def test_llama_4s_transposed_experts_load_in_plain_transformers(spm, tmp_path):
    shape = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 128, "intermediate_size_mlp": 128}
    source = tiny.model(tmp_path / "source", spm, "llama4_text", num_hidden_layers=1, **shape)
    make(source, made := tmp_path / "made", {"method": "int8"})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(made, dtype="float32")(torch.tensor([PROBE])).logits[0]
    assert kld(StreamedModel(source).logits(PROBE), theirs.detach().numpy()) < 0.002


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_the_experts_of_some_layers_can_be_kept(sources, tmp_path, kind):
    record, _ = make(sources[kind], made := tmp_path / "made", {"method": "rtn", "keep": ["lm_head", "layers.0"]})
    types = [kind for name, kind in record.tensor_types.items() if name.endswith("experts.down_proj")]
    ignored = json.loads((made / "config.json").read_text())["quantization_config"]["ignore"]
    layers = [f"model.layers.{index}.mlp.experts.0.up_proj" for index in (0, 1, 10)]
    assert types == ["BF16", "INT4"]
    assert [any(match_name(layer, target) for target in ignored) for layer in layers] == [True, False, False]


@pytest.fixture
def clipping(monkeypatch):
    """Register a method from outside the package, as one more line in `registry.MODULES` would."""
    caches = [registry.registered, known_methods, models.config_model]
    monkeypatch.setattr(registry, "MODULES", [*registry.MODULES, "support.clipping"])
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def test_a_new_method_is_one_module_and_one_line(sources, tmp_path, here, clipping):
    entries = [{"method": "clipped", "bits": 8}, {"method": "clipped", "bits": 8, "clip": 1}]
    manifest = lifecycle.make_plan([], {"models": [str(sources["llama"])], "variants": entries})
    jobs = {job.key["variant"]: job.settings["clip"] for job in manifest.jobs if job.step == "checkpoint"}
    assert jobs == {"clipped-8bit": 3, "clipped-8bit-clip1.0": 1}
    key = "model.layers.0.mlp.up_proj.weight"
    for entry, clip in zip(entries, jobs.values(), strict=True):
        record, _ = make(sources["llama"], made := tmp_path / str(clip), entry)
        largest = Checkpoint(made).read(key).abs().max() / stored(sources["llama"])[key].float().std()
        assert record.type == "INT8" and largest == pytest.approx(clip, rel=0.03)
    with pytest.raises(QuantmillError, match="clip applies only to the clipped method"):
        builder_for(sources["llama"], {"method": "rtn", "clip": 2})


def test_a_walk_can_be_cut_into_ranges_of_blocks(spm, tmp_path):
    source, found = tiny.model(tmp_path / "deep", spm, num_hidden_layers=3), []

    def walk(scratch):
        scratch.mkdir(exist_ok=True)
        return CalibrationWalk(StreamedModel(source, device="cpu"), WINDOWS[:3], batched(range(3), 2), scratch)

    for name, ranges in {"whole": [range(3)], "cut": [range(1), range(1, 3)]}.items():
        (first := walk(tmp_path / name)).embed()
        inputs = ActivationStatistics()
        for blocks in ranges:
            walk(tmp_path / name).forward(blocks, inputs.watcher(matrices.find(first.model, [])))
        first.backward_from_logits(lambda logits: logits.softmax(-1), lambda *_: None, first.batches)
        for blocks in reversed(ranges):
            walk(tmp_path / name).backward(blocks, lambda *_: None, first.batches)
        found.append([first.read(GRADIENTS, 0, range(3)), *(moments.diagonal for moments in inputs.moments.values())])
    assert len(found[0]) == len(found[1]) == 1 + 3 * 4 and all(map(torch.equal, *found)) and found[0][0].any()


def test_each_method_beats_plain_rounding(sources, tmp_path):
    entries = {name: {"method": name, "group_size": 64} for name in ("rtn", "gptq", "awq", "sinq", "asinq")}
    klds = {name: make(sources["llama"], tmp_path / name, entry)[1] for name, entry in entries.items()}
    assert max(klds["gptq"], klds["awq"], klds["sinq"]) < 0.8 * klds["rtn"] and klds["asinq"] < klds["sinq"], klds


@pytest.mark.parametrize("tiling", ["1d", "2d"])
def test_sinq_is_closer_with_each_bit(sources, tmp_path, tiling):
    entries = [{"method": "sinq", "bits": bits, "tiling": tiling} for bits in (2, 3, 4, 5, 6, 8)]
    records, klds = zip(*(make(sources["granitemoe"], tmp_path / str(e["bits"]), e) for e in entries), strict=True)
    assert list(klds) == sorted(klds, reverse=True) and klds[-1] < klds[0] / 100
    assert [record.bytes for record in records] == sorted({record.bytes for record in records})


def test_gpt_oss_goes_from_mxfp4_to_three_and_two_bits(sources, tmp_path):
    source = sources["gpt_oss"]
    sizes = [sum(tensor.nbytes for key, tensor in stored(source).items() if "experts" in key)]
    for bits in (3, 2):
        record, _ = make(source, made := tmp_path / str(bits), {"method": "sinq", "bits": bits})
        sizes.append(sum(tensor.nbytes for key, tensor in stored(made).items() if "experts" in key))
        assert record.quantization.group_size == 64
        sinks = "model.layers.1.self_attn.sinks"
        assert torch.equal(loader.load(made).get_parameter(sinks).cpu(), stored(source)[sinks])
    assert sizes[0] > sizes[1] > sizes[2]
    assert "model.rotary_emb.inv_freq" in stored(made), "the sinq package refuses a folder without it"


def test_quantized_sources_are_read_as_transformers_reads_them(sources, spm, tmp_path):
    make(sources["qwen3_moe"], compressed := tmp_path / "compressed", {"method": "rtn"})
    for source in (sources["gpt_oss"], compressed, quantized.to_fp8(tiny.model(tmp_path / "fp8", spm))):
        theirs = loader.load(source, dtype="bfloat16")
        expected = theirs(torch.tensor([PROBE], device=theirs.device)).logits[0].detach().float().cpu().numpy()
        assert parity.typical(parity.logit_errors(expected, StreamedModel(source).logits(PROBE))) < 0.04, source


@pytest.mark.parametrize("method", ["sinq", "asinq", "awq"])
@pytest.mark.parametrize("kind", [*KINDS, "gpt_oss"])
def test_folding_changes_the_weights_and_not_the_logits(sources, tmp_path, kind, method):
    builder = builder_for(sources[kind], {"method": method, "format": "gguf"})
    builder.fold(tmp_path / "folded")
    before, after = Checkpoint(sources[kind]), Checkpoint(tmp_path / "folded")
    assert before.keys == after.keys
    changed = [key for key in before.keys if not torch.equal(before.plain(key), after.plain(key))]
    assert any("norm" in key for key in changed) or (kind, method) == ("gpt_oss", "awq")
    errors = parity.logit_errors(builder.model.logits(PROBE), StreamedModel(tmp_path / "folded").logits(PROBE))
    assert parity.typical(errors) < 0.02


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "granitemoe"])
def test_adaptive_keeps_to_its_budget(sources, tmp_path, kind):
    given = builder_for(sources[kind], {"method": "adaptive", "kld": 1})
    measured = given.sensitivity()
    lowest = sum(unit.klds["INT4"] for unit in measured.layers)
    found = {}
    for name, budget in {"bpw": 10, "size": "2.6MB", "kld": lowest / 4}.items():
        builder = builder_for(sources[kind], {"method": "adaptive", name: budget})
        types, predicted = allocation.allocate(measured, builder.scheme)
        built = builder.quantize(tmp_path / name, types)
        logits = loader.load(tmp_path / name, dtype="float32").cpu()(torch.tensor([PROBE])).logits[0].detach().numpy()
        assert predicted / 2.5 < kld(builder.model.logits(PROBE), logits) < 2.5 * predicted
        found[name] = builder.describe(built, predicted)
    assert any("+" in record.type for record in found.values())
    assert found["bpw"].bpw <= 10 and found["size"].bytes <= 2_600_000
    assert found["kld"].quantization.predicted_kld <= lowest / 4
    with pytest.raises(QuantmillError, match=r"too small.*ask for at least"):
        allocation.allocate(measured, expansion.Scheme(method="adaptive", bpw=4))


def test_sensitivities_and_folds_on_a_gpu_are_those_of_the_cpu(sources, tmp_path):
    found = []
    for device in tiny.DEVICES:
        with strict_device.attached() if device == strict_device.NAME else nullcontext():
            statistics = calibrate(sources["qwen3_moe"], tmp_path / f"statistics-{device}", WINDOWS[:4], device)
            given = builder_for(sources["qwen3_moe"], {"method": "adaptive", "kld": 1}, device, statistics=statistics)
            measured = given.sensitivity()
            folder = builder_for(sources["llama"], {"method": "awq", "format": "gguf"}, device)
            found.append(([unit.klds["INT4"] for unit in measured.layers], folder.fold(tmp_path / device).logits))
    (klds, logits), (gpu_klds, gpu_logits) = found
    assert gpu_klds == pytest.approx(klds, rel=0.3) and parity.typical(parity.logit_errors(logits, gpu_logits)) < 0.02


@strict_device.WITHOUT_GPU
def test_a_fault_that_only_a_gpu_would_show_is_caught(sources, tmp_path, monkeypatch):
    """The scales are left on the host."""
    fit = uniform.Uniform.fit
    monkeypatch.setattr(uniform.Uniform, "fit", lambda *given: uniform.Scales(*(part.cpu() for part in fit(*given))))
    builder_for(sources["llama"], {"method": "rtn"}).quantize(tmp_path / "cpu")
    with strict_device.attached(), pytest.raises(RuntimeError, match="same device"):
        builder_for(sources["llama"], {"method": "rtn"}, strict_device.NAME).quantize(tmp_path / "strict")


@pytest.mark.parametrize(
    ("kind", "entry", "message"),
    [
        ("gpt_oss", {"method": "gptq"}, "experts have biases.*use sinq"),
        ("qwen3_moe", {"method": "int8", "keep": ["experts"]}, "not those of every layer"),
        ("granitemoe", {"method": "int8", "keep": ["layers.0.*.down_proj"]}, "all of a layer's experts or none"),
        ("llama", {"method": "rtn", "keep": ["down_porj"]}, "did you mean down_proj"),
        ("gpt_oss", {"method": "sinq", "group_size": 128}, "dimension of 192; choose from 64, 32, 16"),
    ],
)
def test_what_cannot_be_made_is_refused(sources, tmp_path, kind, entry, message):
    with pytest.raises(QuantmillError, match=message):
        builder_for(sources[kind], entry).quantize(tmp_path / "made")


def test_a_memory_cap_is_refused_if_one_block_exceeds_it(sources, tmp_path):
    with pytest.raises(QuantmillError, match=r"max_memory.*needs about"):
        builder_for(sources["llama"], {"method": "gptq"}, max_memory_bytes=10**8).quantize(tmp_path / "made")


def test_the_check_finds_a_lost_or_changed_tensor(sources, tmp_path):
    built = builder_for(sources["gpt_oss"], {"method": "sinq"}).quantize(made := tmp_path / "made")
    (shard,), tokenizer = made.glob("*.safetensors"), Tokenizer(transformers.AutoTokenizer.from_pretrained(made))
    tensors = {key: tensor.clone() for key, tensor in stored(made).items()}
    tensors["model.layers.0.mlp.experts.down_proj.W_q"].zero_()
    safetensors.torch.save_file(tensors, shard)
    with pytest.raises(QuantmillError, match="logits differ"):
        reload_check.check(loader.load(made, dtype="float32"), tokenizer, reload_check.probe(PROBE, built.logits))
    del tensors["model.layers.0.self_attn.sinks"]
    safetensors.torch.save_file(tensors, shard)
    with pytest.raises(QuantmillError, match=r"no values for model.layers.0.self_attn.sinks"):
        loader.load(made)
    assert json.loads((made / "config.json").read_text())["quantization_config"]["quant_method"] == "sinq"
