"""Adapters that peft made are merged to the model that peft runs."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quantmill.errors import QuantmillError
from quantmill.evaluate import parity
from quantmill.model import adapters as adapter_files
from quantmill.model.checkpoint import Checkpoint
from quantmill.runtimes.llamacpp.runtime import open_runtime
from quantmill.sources.transforms import lora
from quantmill.workflow import lifecycle
from support import adapters, standin_hub, tiny
from support.project import QuickProject, engine_for, small_config

NEW = ["<tool>", "</tool>"]
BOTH = ["embed_tokens", "lm_head"]
BASES = {
    "untied": ("llama", {"attention_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "experts": ("qwen3_moe", tiny.EXPERTS | {"moe_intermediate_size": 128}),
    "transposed experts": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
}
STACKS = {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
CASES = [
    ("untied", {"target_modules": "all-linear"}),
    ("untied", {"use_rslora": True, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 30}}),
    ("untied", {"use_dora": True, "target_modules": ["q_proj", "down_proj", *BOTH]}),
    ("untied", {"lora_bias": True, "target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}),
    ("untied", {"bias": "all"}),
    ("untied", {"added": NEW, "modules_to_save": BOTH}),
    ("untied", {"added": NEW, "trainable_token_indices": [5, 1024]}),
    ("tied", {"added": NEW}),
    ("tied", {"added": NEW, "trainable_token_indices": {"embed_tokens": [5, 1025]}}),
    ("tied", {"added": NEW, "modules_to_save": ["embed_tokens"]}),
    ("tied", {"modules_to_save": ["embed_tokens"]}),
    ("tied", {"modules_to_save": ["lm_head"]}),
    ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("tied", {"target_modules": ["embed_tokens"]}),
    ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ("tied", {"target_modules": BOTH, "added": NEW}),
    ("experts", STACKS),
    ("experts", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj", "gate"]}),
    ("transposed experts", STACKS),
]


@pytest.fixture(scope="module")
def bases(spm, tmp_path_factory):
    top = tmp_path_factory.mktemp("bases")
    return {name: tiny.model(top / name, spm, kind, torch.float32, **keys) for name, (kind, keys) in BASES.items()}


def merged_logits(base, adapter, target):
    names = adapter_files.choose_files(str(adapter), [path.name for path in adapter.iterdir()])
    lora.merge(base, adapter, names, target)
    module, report = transformers.AutoModelForCausalLM.from_pretrained(target, output_loading_info=True)
    assert not any(report.values())
    return module(torch.tensor([adapters.TOKENS])).logits[0].detach().numpy()


@pytest.mark.parametrize(("base", "settings"), CASES, ids=str)
def test_the_merged_model_has_peft_s_logits(bases, tmp_path, base, settings):
    expected = adapters.train(bases[base], tmp_path / "adapter", **settings)
    found = merged_logits(bases[base], tmp_path / "adapter", tmp_path / "merged")
    assert parity.logit_errors(expected, found).max() < 1e-4
    untrained = transformers.AutoModelForCausalLM.from_pretrained(bases[base])(torch.tensor([adapters.TOKENS])).logits
    assert parity.logit_errors(expected[:, :1024], untrained[0].detach().numpy()).max() > 0.01
    is_tied = json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"]
    untying = {*settings.get("modules_to_save", ()), *settings.get("target_modules", ())} & {*BOTH}
    assert is_tied == (base == "tied" and ("ensure_weight_tying" in settings or not untying))


def test_an_adapter_with_the_names_of_the_base_s_files_is_merged(bases, tmp_path):
    """Before transformers 5, each expert was a layer of its own."""
    adapters.train(bases["experts"], adapter := tmp_path / "adapter", target_modules=["q_proj"])
    layer, down, up = "model.layers.1.mlp.experts.2.up_proj", torch.randn(2, 256), torch.randn(128, 2)
    (adapter / "adapter_model.safetensors").unlink()
    pair = {f"base_model.model.{layer}.lora_{part}.weight": matrix for part, matrix in {"A": down, "B": up}.items()}
    torch.save(pair, adapter / "adapter_model.bin")
    merged_logits(bases["experts"], adapter, tmp_path / "merged")
    before, after = Checkpoint(bases["experts"]), Checkpoint(tmp_path / "merged")
    assert [key for key in before.keys if not torch.equal(before.read(key), after.read(key))] == [f"{layer}.weight"]
    assert torch.allclose(after.read(f"{layer}.weight") - before.read(f"{layer}.weight"), 3 * up @ down, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"no place for .*layers\.1\."),
        ({"intermediate_size": 128}, r"shape .* for .*down_proj"),
    ],
)
def test_another_base_is_refused_by_the_tensor(bases, spm, tmp_path, changes, message):
    adapters.train(bases["untied"], tmp_path / "adapter")
    with pytest.raises(QuantmillError, match=f"{message}.*name the model that it was trained on"):
        merged_logits(tiny.model(tmp_path / "other", spm, **changes), tmp_path / "adapter", tmp_path / "merged")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"peft_type": "IA3"}, "of the type IA3.*merge_and_unload"),
        ({"peft_type": "lora"}, "peft_type in .* is 'lora'; give it as peft does"),
        ({"lora_alpha": float("nan")}, "lora_alpha in .*finite"),
        ({"task_type": "SEQ_CLS"}, "an adapter for the task SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "initialized by pissa_niter_4"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "has layer_replication"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern in .*adapter_config.json"),
        ({"base_model_name_or_path": None}, "names no base.*source: BASE"),
        ({"base_model_name_or_path": "/nowhere/base"}, "adapter of /nowhere/base: .*not a folder.*source: BASE"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused_by_the_plan(here, llama, keys, message):
    adapters.described(here / "lora", llama, **keys)
    with pytest.raises(QuantmillError, match=message):
        lifecycle.make_plan([], {"models": ["./lora"]})


def test_both_forms_make_one_model_and_a_new_adapter_makes_another(here, llama):
    def reference(model):
        manifest = lifecycle.make_plan([], {"models": [model]})
        assert list(manifest.pins) == ["lora"] and set(manifest.lock.models) == {"./lora", str(llama)}
        return manifest.rows[0].file.fingerprint

    adapters.described(here / "lora", llama)
    first = reference("./lora")
    assert reference({"source": str(llama), "adapter": "./lora"}) == first
    adapters.described(here / "lora", llama, lora_alpha=99)
    assert reference("./lora") != first
    with pytest.raises(QuantmillError, match="a local path, which the config has to name"):
        lifecycle.make_plan([], {"models": ["./lora"], "publish": {"owner": "me"}})


def test_an_adapter_on_the_hub_is_quantized_with_its_tokens_and_credited(llama, tmp_path, pytestconfig):
    expected = adapters.train(llama, lora_folder := tmp_path / "lora", added=NEW, modules_to_save=BOTH)
    settings = json.loads((lora_folder / "adapter_config.json").read_text())
    (lora_folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "org/base"}))
    (lora_folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (lora_folder / "LICENSE").write_text("The adapter's terms")
    (base := shutil.copytree(llama, tmp_path / "base")).joinpath("LICENSE").write_text("The base's terms")
    (lora_folder / "chat_template.jinja").write_text(tiny.TEMPLATE + "<tool>")
    variants = [{"method": "stock", "type": "Q8_0", "calibration": False}]
    engine, publish = {"path": pytestconfig.getoption("engine")}, {"owner": "me"}
    with standin_hub.serve() as hub:
        hub.push_folder("org/base", base)
        commit = hub.push_folder("org/tuned", lora_folder)
        config = small_config("org/tuned", variants, divergence=False, engine=engine, publish=publish)
        project = QuickProject(tmp_path / "run", config, hub.environment(tmp_path))
        project.run()
        assert "Q4_K_M" in project.command("quantmill", "fit", "org/tuned", "--gpu", "RTX 4090", "--quant", "Q4_K_M")
        assert "results/models/tuned/merged" in project.command("quantmill", "prune", "--yes")
        assert not project.run()
    (model,) = project.catalog["models"]
    assert (model["name"], model["source"]) == ("tuned", "org/base")
    assert model["adapter"] == {"source": "org/tuned", "commit": commit} and model["parity"]["mismatch"] is None
    path = project.folder / project.rows["Q8_0"]["path"]
    with open_runtime(engine_for(**engine), path, length=len(adapters.TOKENS)) as runtime:
        assert runtime.tokenize("</tool>", add_special=False) == [1025]
        found = np.concatenate(list(runtime.logits(adapters.TOKENS)))
    assert parity.typical(parity.logit_errors(expected, found)) < 0.05
    assert gguf.GGUFReader(path).fields["tokenizer.chat_template"].contents().endswith("<tool>")
    card = next(project.folder.glob("results/release/*GGUF/README.md")).read_text()
    assert "base_model: org/tuned" in card and "license: cc-by-nc-4.0" in card and "[org/base](" in card
    assert "[assistant] <tool>\n```" in card
    assert gguf.GGUFReader(path).fields["general.source.url"].contents().endswith(f"org/tuned/tree/{commit}")
    terms = {path.name: path.read_text() for path in project.folder.glob("results/release/*GGUF/*LICENSE")}
    assert terms == {"LICENSE": "The adapter's terms", "BASE-LICENSE": "The base's terms"}


def test_an_adapter_of_the_text_model_is_merged_into_a_multimodal_base(spm, tmp_path):
    """peft saves `model.layers`, which are the base's `model.language_model.layers`."""
    rope = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    text = tiny.SHAPE | {"vocab_size": 1024, "layer_types": ["full_attention"] * 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    base = shutil.copytree(spm, tmp_path / "base")
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(base)
    settings = {"alpha_pattern": {"model.layers.1.mlp.down_proj": 20}, "modules_to_save": BOTH}
    expected = adapters.train(base, tmp_path / "adapter", **settings)
    found = merged_logits(base, tmp_path / "adapter", tmp_path / "merged")
    assert parity.logit_errors(expected, found).max() < 1e-4


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.layers.", "model.language_model.layers."),
        ("model.layers.", "language_model.model.layers."),
        ("model.layers.", "layers."),
        ("base_model.model.", "_orig_mod.base_model.model."),
        (".mlp.", "._checkpoint_wrapped_module.mlp."),
        (".weight", ".default.weight"),
    ],
)
def test_an_adapter_is_merged_under_the_names_of_any_class_or_trainer(bases, tmp_path, old, new):
    expected = adapters.train(bases["untied"], adapter := tmp_path / "adapter")
    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file(
        {key.replace(old, new): own.clone() for key, own in tensors.items()}, adapter / "adapter_model.safetensors"
    )
    (adapter / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    assert parity.logit_errors(expected, merged_logits(bases["untied"], adapter, tmp_path / "merged")).max() < 1e-4
    assert json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"] == [2, 7]
