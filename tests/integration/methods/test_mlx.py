"""These tests make MLX variants of tiny models, and load them in the real mlx-lm."""

import json
import shlex
import subprocess
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard

from quantmill import loader
from quantmill.calibration import allocation, rounding
from quantmill.config import config_file, expansion, hardware
from quantmill.errors import QuantmillError
from quantmill.evaluate import mlx_check
from quantmill.fit import anatomy, architectures, memory
from quantmill.fit.servers import MLX_LM
from quantmill.fit.setup import Setup
from quantmill.formats import mlx as packing
from quantmill.formats import mlx_families
from quantmill.jobs.method import method_of
from quantmill.methods.mlx.method import BITS
from quantmill.methods.mlx.writer import Contents, MlxWriter
from quantmill.model.streamed import StreamedModel
from quantmill.plan import resolver
from quantmill.plan.graph import Plan
from quantmill.quant.affine import Affine
from quantmill.records.results import FileResult
from quantmill.runtimes import mlx_runner
from support import checkpoints, families, mlx, tiny
from support.architectures import CONFIGS
from support.project import BIN, QuickProject, small_config
from support.publishing import reproduce

ENTRY = {"method": "tuned", "format": "mlx"}
SMALL = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
# These add to the families of the manual every other one that can be written.
RECIPES = families.FAMILIES | {"granitemoehybrid/dense": ("granitemoehybrid/dense", {"layer_types": ["attention"] * 2})}
RECIPES = {name: own for name, own in RECIPES.items() if own[0].partition("/")[0] in mlx_families.FAMILIES}
RECIPES |= {kind: (kind, {}) for kind in mlx_families.FAMILIES if kind not in {own[0] for own in RECIPES.values()}}
del RECIPES["GLM-5.2"], RECIPES["Gemma 4, with shared caches"]  # Their blocks cannot be run one at a time.
_SHORT = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 30.0}}
_LINEAR = {"full_attention": {"rope_type": "linear", "rope_theta": 100.0, "factor": 8.0}}
RECIPES |= {kind: (kind, {"num_hidden_layers": 4, "sliding_window": 8}) for kind in ("olmo3", "cohere2")}
RECIPES |= {
    "llama3 rope": ("llama", {"rope_parameters": _SHORT | _LLAMA3, "initializer_range": 0.06}),
    "yarn": ("deepseek_v3", {"rope_parameters": _SHORT | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}}),
    "two ropes": (
        "gemma3_text",
        {"rope_parameters": _LOCAL | _LINEAR, "sliding_window": 8, "sliding_window_pattern": 2},
    ),
}


def in_transformers(folder):
    module = loader.load(folder, dtype="float32")
    with torch.no_grad():
        return module(input_ids=torch.tensor([mlx.PROBE], device=module.device)).logits[0].cpu().numpy()


@pytest.mark.parametrize("bits", BITS)
def test_mlx_decodes_the_packed_levels_to_the_values_that_were_rounded(bits):
    weights = torch.randn(2, 6, 256, generator=torch.Generator().manual_seed(bits))
    weights[0, 0], weights[0, 1], weights[0, 2] = 0, 0.25, weights[0, 2] + 9
    for group, dtype in zip(mlx_families.GROUPS, (torch.float16, torch.bfloat16, torch.bfloat16), strict=True):
        rounded = rounding.nearest(weights, grid := Affine(bits, group, dtype))
        codes, scales, biases = grid.stored(rounded.levels, rounded.scales)
        arrays = (mx.array(part.numpy()) for part in (packing.pack(codes, bits), scales.float(), biases.float()))
        theirs = torch.from_numpy(np.array(mx.dequantize(*arrays, group_size=group, bits=bits)))
        torch.testing.assert_close(theirs, rounded.values(), atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(theirs, packing.unpack(bits, packing.pack(codes, bits), scales, biases))
        assert torch.equal(theirs[0, :2], weights[0, :2])
        plain = mx.dequantize(*mx.quantize(mx.array(weights[1].numpy()), group, bits), group_size=group, bits=bits)
        assert (theirs[1] - weights[1]).square().sum() < 1.1 * np.square(np.array(plain) - weights[1].numpy()).sum()


@pytest.mark.parametrize("family", RECIPES)
def test_each_family_is_the_same_model_in_mlx_lm(family, spm, tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, family, RECIPES[family])
    model = StreamedModel(tiny.roughen(families.write_model(family, tmp_path / "source", spm)), device="cpu")
    contents = Contents(model)
    writer, found = MlxWriter(model, tmp_path / "made", expansion.Scheme(method="tuned"), {}, ()), contents.matrices([])
    for part in ["", *model.decoder_blocks]:
        with model.holding(part):
            for matrix in (matrix for matrix in found if matrix.name in model.parameters(part)):
                weights = matrix.view(model.parameters(part))
                writer.quantized(matrix, rounding.nearest(weights, Affine(8, 32, contents.dtype)))
            writer.unquantized(part, ())
    writer.finish()
    ours = in_transformers(tmp_path / "made")
    assert mlx.error(ours, mlx_runner.logits(tmp_path / "made", mlx.PROBE)[0]) < 1e-3
    assert mlx.error(model.logits(mlx.PROBE), ours) < 0.1


@pytest.mark.parametrize(
    ("kind", "tied", "device"), [("llama", True, "cpu"), ("qwen3_moe", False, "cpu"), ("llama", True, tiny.DEVICES[1])]
)
def test_a_variant_keeps_its_budget_and_is_closer_than_mlx_lms_own(kind, tied, device, spm, tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "SLAB_ELEMENTS", 2**16)  # The embeddings are then rounded in two pieces.
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    more = {"num_hidden_layers": 2 if device == "cpu" else 1}
    more |= {} if kind == "llama" else tiny.EXPERTS | {"moe_intermediate_size": 64}
    source = tiny.roughen(tiny.model(tmp_path / "source", spm, kind, tie_word_embeddings=tied, **SMALL, **rope, **more))
    folder, made = mlx.make(source, tmp_path, device, bpw=4.5, fold=True)
    assert 4.47 < made.bpw <= 4.5 and len({kind for kind in made.tensor_types.values() if "INT" in kind}) > 1
    assert "INT" in made.tensor_types["model.embed_tokens.weight"] and ("lm_head.weight" in made.tensor_types) != tied
    theirs, _ = mlx_runner.logits(folder, mlx.PROBE)
    assert mlx.error(np.array(made.probe.logits), theirs[:, :: made.probe.stride]) < 1e-3
    assert mlx.error(theirs, in_transformers(folder)) < 1e-3
    if device == "cpu":
        model, tokenizer = mlx_lm.load(str(folder))
        assert mlx_lm.utils.compute_bits_per_weight(model) == pytest.approx(made.bpw, abs=0.01)
        assert model(mx.array([mlx.PROBE])).dtype == mx.bfloat16
        assert isinstance(mlx_lm.generate(model, tokenizer, "Hello", max_tokens=2), str)
        tiny.edit_json(source / "config.json", rope_theta=50.0, num_experts=4)
        mlx_lm.convert(str(source), str(tmp_path / "stock"), quantize=True)
        expected = StreamedModel(source, device="cpu").logits(mlx.PROBE)
        stock = checkpoints.kld(expected, mlx_runner.logits(tmp_path / "stock", mlx.PROBE)[0])
        assert checkpoints.kld(expected, theirs) < 0.8 * stock


@pytest.fixture(scope="module")
def small(spm, tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("models") / "small", spm, **SMALL)


def test_a_size_holds_with_all_files_and_kept_tensors_stay_as_they_are(small, tmp_path):
    builder = mlx.builder_for(small, size="750KB", keep=["lm_head", "layers.0"])
    _, made = checkpoints.quantize(builder, tmp_path / "made")
    assert 700_000 < made.bytes <= 750_000
    before, after = checkpoints.stored(small), checkpoints.stored(tmp_path / "made")
    kept = [key for key in before if "norm" in key or key.startswith(("lm_head", "model.layers.0."))]
    assert all(torch.equal(before[key], after[key]) for key in kept) and "model.layers.1.mlp.up_proj.scales" in after
    with pytest.raises(QuantmillError, match=r"too small: .* bpw, or \d+ bytes"):
        allocation.allocate(builder.sensitivity(), builder.scheme.model_copy(update={"size_bytes": 400_000}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "exactly one of bpw, size, fit and match"),
        ({"bpw": 2}, "take 2.25 bits"),
        ({"bpw": 4, "effort": "high"}, "effort applies only to the tuned method in gguf"),
        ({"bpw": 4, "keep": {"lm_head": "Q8_0"}}, "list of patterns"),
        ({"bpw": 4, "calibration": False}, "cannot be made without calibration"),
        ({"method": "gptq"}, "gptq has no MLX form; remove `format`, or choose from tuned"),
    ],
)
def test_an_entry_that_cannot_work_is_refused(keys, message):
    with pytest.raises(QuantmillError, match=message):
        expansion.variants(config_file.parse({"models": ["a/b"], "variants": [ENTRY | keys]}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIGS["gpt_oss"], "run the source"),
        (CONFIGS["nemotron_h"], "cannot write a nemotron_h model"),
        (CONFIGS["qwen3_moe"] | {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "does not apply yarn"),
        (CONFIGS["gemma4_text/shared"], "one block at a time"),
        ({"hidden_size": 144}, "groups of 32"),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_the_plan(config, message, spm, tmp_path):
    tiny.edit_json(tiny.model(tmp_path / "source", spm, **SMALL) / "config.json", **config)
    (variant,) = expansion.variants(config_file.parse({"models": ["a/b"], "variants": [ENTRY | {"bpw": 4}]}))
    with pytest.raises(QuantmillError, match=message):
        method_of(variant).check_model(variant, tiny.pinned(tmp_path / "source").pin)


def test_a_fit_becomes_the_size_that_the_mac_holds(here):
    def planned(gpu, **fit):
        entry = ENTRY | {"fit": {"gpu": gpu, "context": "16k", **fit}}
        config = config_file.parse({"models": [str(here / "config.json")], "variants": [entry]})
        manifest = Plan(config, resolver.resolve(config, here / "lock.json", planning=True)).manifest
        return next(spec for spec in manifest.jobs if spec.step == "mlx")

    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    shape |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **shape}
    (here / "config.json").write_text(json.dumps(config))
    spec, outline = planned("M4 Max 64GB"), architectures.outline(config)
    assert spec.key["variant"] == "tuned-mlx-M4Max64GB-16k"
    setup = Setup(hardware.resolve("M4 Max 64GB", hardware.table([])), 16384, engine=MLX_LM)
    for excess, fits in ((1, True), (1.01, False)):
        sizes = anatomy.mlx_sizes(outline, 0, int(excess * spec.settings["size_bytes"]))
        assert memory.fits(anatomy.anatomy(outline), sizes, setup) == fits
    with pytest.raises(QuantmillError, match=r"variants\[0\]\.fit, for .* too little for even 2\.25 bits"):
        planned("M4 Pro 24GB")
    with pytest.raises(QuantmillError, match="only on Apple silicon"):
        planned("RTX 4090")
    with pytest.raises(QuantmillError, match="a Mac has one memory"):
        planned("M4 Max 64GB", ram="64GB")


def test_a_match_takes_the_size_of_an_existing_row_only(small, here):
    def planned(match):
        variants = [{"method": "existing", "source": "their.gguf", "name": "theirs"}, ENTRY | {"match": match}]
        config = config_file.parse({"models": [str(small)], "variants": variants})
        return Plan(config, resolver.resolve(config, here / "lock.json")).manifest

    (here / "their.gguf").write_bytes(b"GGUF" + bytes(700_000))
    assert [spec.settings["size_bytes"] for spec in planned("theirs").jobs if spec.step == "mlx"] == [700_004]
    with pytest.raises(QuantmillError, match="matches only an `existing` row"):
        planned("Q4_K_M")


@pytest.fixture(scope="module")
def project(small, tmp_path_factory, pytestconfig):
    config = small_config(small, [ENTRY | {"bpw": [4.5, 7]}], engine={"path": pytestconfig.getoption("engine")})
    config["evaluate"] |= {"speed": {"prompt": 8, "generate": 2, "repetitions": 2}}
    config |= {"catalog": {"gpus": ["M4 Max", "4090"], "contexts": [512]}}
    config["publish"] = {"owner": "me", "repositories": {"tuned": "{model}-GGUF"}}
    top = tmp_path_factory.mktemp("runs")
    for seed, (name, corpus) in enumerate(config["corpora"].items()):
        (top / f"{name}.txt").write_text(tiny.prose(seed, 100))
        corpus["sources"] = [{"path": str(top / f"{name}.txt")}]
    (project := QuickProject(top / "my run", config)).run("--cores", "1")
    return project


def test_a_run_gives_rows_that_say_where_they_were_measured_and_loaded(project):
    reference, small, large = project.rows.values()
    assert (small["name"], small["format"], small["status"]) == ("tuned-mlx-4.5bpw", "mlx", "ok")
    ours, theirs = small["divergence"]["text"], reference["divergence"]["text"]
    assert (ours["corpus_sha256"], ours["tokens"]) == (theirs["corpus_sha256"], theirs["tokens"])
    assert 0 < 5 * large["divergence"]["text"]["kld"] < ours["kld"] and ours["engine"]["runtime"] == "transformers"
    assert small["mlx_lm"]["loaded"] and small["mlx_lm"]["logit_error"] < 1e-3 and reference["mlx_lm"] is None
    assert reference["speed"] and not small["speed"] and not small["flags"]
    assert len(list((project.folder / "results/records/sensitivity").rglob("*.json"))) == 1
    (fit,), (mac, card) = large["fit"], project.catalog["recommendations"]
    assert shlex.split(fit["command"])[:3] == ["mlx_lm.server", "--model", large["path"]] and not card["other_engines"]
    assert [(one["engine"], one["command"]) for one in mac["other_engines"]] == [("mlx-lm", fit["command"])]
    table = (project.folder / "results/catalog/README.md").read_text()
    assert "Loaded in mlx-lm" in table and "tuned-mlx-7bpw (mlx-lm)" in table
    assert not project.run()
    asked = project.command("quantmill", "fit", large["path"], "--gpu", "M4 Max", "--engine", "mlx-lm", "--json")
    assert json.loads(asked)["variants"][0]["file_bytes"] == large["bytes"]


def test_the_real_server_takes_the_flags_of_the_launch_command(project):
    program, *words = shlex.split(project.rows["tuned-mlx-7bpw"]["fit"][0]["command"])
    # The server parses its flags before it listens, and stops at the one that it does not know.
    done = subprocess.run([BIN / program, *words, "--last"], capture_output=True, text=True)
    assert done.stderr.strip().endswith("unrecognized arguments: --last")


def test_its_repository_loads_and_is_made_again_from_the_catalog(project, tmp_path):
    folder = project.folder / "results/release/small-tuned-mlx-4.5bpw"
    assert np.isfinite(mlx_runner.logits(folder, mlx.PROBE)[0]).all()
    card = ModelCard.load(folder / "README.md")
    assert (card.data.library_name, card.data.tags) == ("mlx", ["quantmill", "mlx"]) and "vllm" not in card.text.lower()
    assert "mlx_lm.server --model me/small-tuned-mlx-4.5bpw" in card.text and "loaded these weights" in card.text
    assert "LoRA adapter" not in card.text
    catalog = project.folder / "results/release/quantmill-catalog"
    listed = reproduce(tmp_path, {}, catalog, "--variant", "tuned-mlx-7bpw", "--trust", "--dry-run")
    assert listed.count("rule mlx:") == 1 and "tuned-mlx-4.5bpw" not in listed


def test_the_check_fails_for_a_folder_that_mlx_lm_reads_otherwise_and_says_when_it_did_not_run(
    project, tmp_path, monkeypatch
):
    copied = project.copy(tmp_path / "run").folder
    (record,) = (copied / "results/records/mlx").rglob("*4.5bpw.json")
    made = FileResult.model_validate_json(json.dumps(json.loads(record.read_text())["result"]))
    folder = copied / project.rows["tuned-mlx-4.5bpw"]["path"]
    job = SimpleNamespace(result=lambda *_: made, file=lambda _: folder)
    _, kind = mlx_check.REGISTERED
    tiny.edit_json(folder / "config.json", rope_theta=3.0)
    with pytest.raises(QuantmillError, match="so mlx-lm does not read this layout"):
        kind.run(job)
    tiny.edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(QuantmillError, match=r"mlx-lm \S+ cannot run it"):
        kind.run(job)
    with monkeypatch.context() as patched:
        patched.setattr(mlx_runner, "installed_version", lambda: None)
        skipped = kind.run(job)
        spec = SimpleNamespace(link=SimpleNamespace(load=lambda _: skipped))
        assert kind.holds(None, spec)
    (flag,) = mlx_check.MlxMeasurement().flags(SimpleNamespace(mlx_lm=skipped))
    assert flag.code == "not-loaded" and "pip install" in flag.message and not kind.holds(None, spec)
