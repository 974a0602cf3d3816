"""Fine-tunes as trainers save them, and the advice for those that cannot be mended."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from quantmill.config import config_file
from quantmill.model import folder, tokenizer, weight_files
from quantmill.plan import resolver
from quantmill.runtimes.llamacpp import converter
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary
from quantmill.runtimes.transformers import whole_model
from support import standin_hub, tiny
from support.project import QuickProject, small_config

TOOL_TEMPLATE = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}" + tiny.TEMPLATE
TOOLS, QUESTION = [{"name": "stock"}], [{"role": "user", "content": "Why?"}]


def rename(source, change):
    with tiny.edited_weights(source) as tensors:
        for name in list(tensors):
            tensors[change(name)] = tensors.pop(name)


def add_tool_template(source):
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text(TOOL_TEMPLATE)


@pytest.mark.slow
def test_a_wrapped_model_with_placeholders_and_named_templates_gives_every_kind_of_variant(
    engine, tmp_path, llama, llama_gguf
):
    add_tool_template(source := shutil.copytree(llama, tmp_path / "m"))
    rename(source, lambda name: "module._orig_mod." + name.replace(".0.", ".0._checkpoint_wrapped_module."))
    for name in ("config.json", "generation_config.json"):
        tiny.edit_json(source / name, pad_token_id=-1)
    variants = [{"method": "tuned", "match": "Q8_0"}, {"method": "int8"}, {"method": "int8", "granularity": "tensor"}]
    with standin_hub.serve() as hub:
        hub.push_folder("org/m", source)
        config = small_config("org/m", variants, publish={"owner": "me"})
        project = QuickProject(tmp_path / "run", config, hub.environment(tmp_path))
        project.run()
    rows = project.rows
    repairs = " ".join(flag["message"] for flag in rows["reference"]["flags"] if flag["code"] == "repaired")
    assert all(words in repairs for words in ("pad_token_id of -1", "module._orig_mod.", "chat template"))
    assert all(row["divergence"]["text"]["kld"] < 0.01 for row in rows.values())

    ours, plain = (gguf.GGUFReader(path) for path in (project.folder / rows["reference"]["path"], llama_gguf))
    assert {t.name: t.data.tobytes() for t in ours.tensors} == {t.name: t.data.tobytes() for t in plain.tensors}
    assert "tokenizer.ggml.padding_token_id" not in ours.fields
    with open_vocabulary(engine, project.folder / rows["tuned-Q8_0"]["path"]) as vocabulary:
        own = tokenizer.Tokenizer(vocabulary)
        assert "TOOLS" in own.render(QUESTION, tools=TOOLS) and "TOOLS" not in own.render(QUESTION)
    published = project.folder / "results/release/m-int8"
    loaded = transformers.AutoTokenizer.from_pretrained(published)
    assert "TOOLS" in loaded.apply_chat_template(QUESTION, tools=TOOLS, tokenize=False)
    assert json.loads((published / "generation_config.json").read_text())["pad_token_id"] is None
    subprocess.run(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=published, check=True)

    assert "vllm serve" in rows["int8"]["fit"][0]["command"] and not rows["int8-tensor"]["fit"]
    assert "no-vllm" in [flag["code"] for flag in rows["int8-tensor"]["flags"]]
    assert '{"vllm":{"name":"int8",' in (page := (project.folder / "results/catalog/index.html").read_text())
    assert '{"vllm":{"name":"int8-tensor"' not in page and '"vllm":"vLLM would not load it' in page


def test_a_folder_pins_its_named_templates(tmp_path, llama):
    add_tool_template(source := shutil.copytree(llama, tmp_path / "m"))
    assert "additional_chat_templates/tool_use.jinja" in tiny.pinned(source).pin.files


def test_wrapped_pickled_weights_load_as_a_whole_model(tmp_path, llama):
    source = shutil.copytree(llama, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(llama / "model.safetensors")
    torch.save({f"base_model.model.{name}": tensor for name, tensor in tensors.items()}, source / "pytorch_model.bin")
    assert weight_files.wrapped_name(source).startswith("base_model.model.") and not weight_files.wrapped_name(llama)
    assert all(torch.equal(tensor, tensors[name]) for name, tensor in whole_model.load(source).state_dict().items())


def add_value_head(source):
    with tiny.edited_weights(source) as tensors:
        tensors["v_head.summary.weight"] = torch.zeros(1, 256)


def delete_value_head(source):
    with tiny.edited_weights(source) as tensors:
        del tensors["v_head.summary.weight"]


LAYER = "model.layers.0.mlp.up_proj"


def add_adapter(source):
    with tiny.edited_weights(source) as tensors:
        tensors[f"{LAYER}.base_layer.weight"] = tensors.pop(f"{LAYER}.weight") / 2
        tensors[f"{LAYER}.lora_A.default.weight"] = tensors[f"{LAYER}.base_layer.weight"].clone()
        tensors[f"{LAYER}.lora_B.default.weight"] = torch.eye(256, dtype=torch.bfloat16)


def merge_adapter(source):
    """Do what peft's `merge_and_unload` does to this layer."""
    with tiny.edited_weights(source) as tensors:
        base, down, up = (
            tensors.pop(f"{LAYER}.{part}.weight") for part in ("base_layer", "lora_A.default", "lora_B.default")
        )
        tensors[f"{LAYER}.weight"] = base + up @ down


@pytest.mark.parametrize(
    ("spoil", "advice", "follow"),
    [
        (add_value_head, "delete it from a copy of the weights", delete_value_head),
        (
            lambda source: rename(source, "student.{}".format),
            "remove that in a copy",
            lambda source: rename(source, lambda name: name.removeprefix("student.")),
        ),
        (add_adapter, "after peft's `merge_and_unload`", merge_adapter),
    ],
)
def test_the_advice_for_an_unknown_tensor_gives_the_trained_model(
    engine, tmp_path, llama, llama_gguf, spoil, advice, follow
):
    spoil(source := shutil.copytree(llama, tmp_path / "m"))
    with pytest.raises(converter.UnsupportedModelError, match=re.escape(advice)):
        tiny.convert(engine, source)
    follow(source)
    ours, plain = (gguf.GGUFReader(path).tensors for path in (tiny.convert(engine, source), llama_gguf))
    assert {t.name: t.data.tobytes() for t in ours} == {t.name: t.data.tobytes() for t in plain}


def test_the_advice_for_too_many_tokens_cures_it(engine, tmp_path, bpe):
    source = tiny.model(tmp_path / "m", bpe)
    grown = transformers.AutoTokenizer.from_pretrained(source)
    grown.add_tokens(["<new>"])
    grown.save_pretrained(source)

    def check():
        with folder.view(tiny.pinned(source), "m", weights=False) as shown:
            converter.check_support(engine, shown)

    with pytest.raises(converter.UnsupportedModelError, match="tokenizer files from before they were added"):
        check()
    shutil.copytree(bpe, source, dirs_exist_ok=True)
    check()


def test_the_lines_for_a_newer_engine_are_a_config_and_an_update_moves_a_git_engine(here, llama):
    fresh, on_git = (
        converter.newer_engine(SimpleNamespace(info=SimpleNamespace(origin=origin))) for origin in ("conda", "git")
    )
    assert "`quantmill lock --update`" in on_git and "lock" not in fresh
    pasted = yaml.safe_load(re.search("`(engine: .*?)`", fresh)[1])
    assert pasted == {"engine": {"release": "latest"}}
    config_file.parse(small_config(llama, **pasted))

    def git(*words):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    git("init", "--initial-branch", "master")
    config = config_file.parse(small_config(llama, engine={"git": f"file://{here}", "ref": "master"}))
    for update in (False, True):
        git("commit", "--allow-empty", "--message", f"Update: {update}")
        assert resolver.resolve(config, Path("lock.json"), update=update).engine == git("rev-parse", "HEAD")
