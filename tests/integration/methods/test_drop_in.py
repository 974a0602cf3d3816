"""Each tensor of a default variant stands for the original's, so adapters fit. A folded variant says that it is one."""

import json
import re
import shutil

import gguf
import peft
import pytest
import torch
import transformers

from quantmill.config.expansion import Target
from quantmill.formats import gguf_header
from quantmill.model.checkpoint import Checkpoint
from quantmill.records.allocation import FOLDED_KEY
from support import checkpoints, mlx, tiny
from support.project import QuickProject, small_config
from support.tuning import Tuner

RANK, ALPHA = 8, 16


@pytest.fixture(scope="module")
def source(spm, tmp_path_factory):
    return tiny.roughen(tiny.model(tmp_path_factory.mktemp("drop-in") / "m", spm))


@pytest.fixture(scope="module")
def tuner(engine, source):
    return Tuner(engine, source, samples=16)


def write_adapter(model, path):
    """Write a peft adapter of a Llama as a GGUF, with the rows of queries and keys in llama.cpp's order."""
    writer, config = gguf.GGUFWriter(path, "llama"), model.config
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, ALPHA)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj.lora_B": config.num_attention_heads, "k_proj.lora_B": config.num_key_value_heads}
    for key, values in peft.get_peft_model_state_dict(model).items():
        layer, half, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        if count := heads.get(f"{layer.rpartition('.')[2]}.{half}"):
            values = values.view(count, 2, -1, RANK).transpose(1, 2).reshape(-1, RANK)
        writer.add_tensor(f"{names.get_name(layer)}.weight.{half.lower()}", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def kld(engine, source, tuner):
    """Return a function that gives a GGUF's KLD from the original. With the adapter, peft's merged model is that."""
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = peft.get_peft_model(original, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
    torch.manual_seed(0)
    for name, values in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(values, std=0.05)
    write_adapter(model, adapter := source.with_name("adapter.gguf"))
    merged = shutil.copytree(source, source.with_name("merged"))
    model.merge_and_unload().save_pretrained(merged)
    (text := source.with_name("text.txt")).write_text(tiny.prose(2, 200))

    def perplexity(path, adapted, *flags):
        base = source.with_name(f"logits-{adapted}")
        sizes = ("-c", 128, "-b", 128, "--chunks", 8, "-t", 1)
        return engine.run("llama-perplexity", "-m", path, "-f", text, *sizes, "--kl-divergence-base", base, *flags)

    perplexity(tuner.reference, False)
    perplexity(tiny.convert(engine, merged), True)

    def measure(path, *, adapted):
        report = perplexity(path, adapted, "--kl-divergence", *(("--lora", adapter) if adapted else ()))
        return float(re.search(r"Mean +KLD *: *([-\d.]+)", report)[1])

    return measure


@pytest.mark.parametrize("effort", ["normal", "high"])
def test_an_adapter_fits_a_default_tuned_file_in_llama_cpp(tuner, kld, effort):
    path, _ = tuner.make(Target(match="Q4_K_M"), effort=effort)
    assert kld(path, adapted=True) < 1.5 * kld(path, adapted=False)
    assert FOLDED_KEY not in gguf_header.read(path).entries


def test_an_adapter_does_not_fit_a_folded_file_whose_header_says_so(tuner, kld):
    path, _ = tuner.make(Target(match="Q4_K_M"), fold=True)
    assert kld(path, adapted=True) > 3 * kld(path, adapted=False)
    assert gguf.GGUFReader(path).fields[FOLDED_KEY].contents() is True


def test_a_run_shows_folding_in_the_name_the_header_the_row_and_the_card(source, tmp_path, pytestconfig):
    variants = [{"method": "tuned", "size": "900kB", "fold": fold} for fold in (False, True)]
    keys = {"engine": {"path": pytestconfig.getoption("engine")}, "publish": {"owner": "me"}}
    (project := QuickProject(tmp_path, small_config(source, variants, divergence=False, **keys))).run()
    for name, is_folded in {"tuned-900kB": False, "tuned-900kB-folded": True}.items():
        row = project.rows[name]
        assert name in row["path"] and row["bytes"] <= 900_000
        assert ("folded" in [flag["code"] for flag in row["flags"]]) == is_folded
        assert (FOLDED_KEY in gguf_header.read(project.folder / row["path"]).entries) == is_folded
    card = (project.folder / "results/release/m-tuned-GGUF/README.md").read_text()
    assert "does not fit tuned-900kB-folded**" in card


def make_folder(source, work, entry):
    """Return whether the variant's config says that it is folded, and each tensor's distance from the source's."""
    if entry.get("format") == "mlx":
        made, _ = mlx.make(source, work, **entry)
    else:
        checkpoints.make(source, made := work / "made", entry)
    before, after = Checkpoint(source), Checkpoint(made)
    pairs = {key: (before.plain(key).float(), after.plain(key).float()) for key in before.keys}
    distances = {key: float((new - old).norm() / old.norm()) for key, (old, new) in pairs.items()}
    return json.loads((made / "config.json").read_text()).get(FOLDED_KEY, False), distances


CAN_FOLD = [
    {"method": "gptq"},
    {"method": "nvfp4"},
    {"method": "mxfp4", "activations": True},
    {"method": "int8", "activations": True},
    {"method": "tuned", "format": "mlx", "bpw": 6.5},
]
NEVER_FOLD = [{"method": "fp8"}, {"method": "rtn"}, {"method": "asinq"}]


@pytest.mark.parametrize("entry", CAN_FOLD + NEVER_FOLD, ids=str)
def test_each_tensor_of_a_default_folder_stands_for_the_originals(source, tmp_path, entry):
    is_marked, distances = make_folder(source, tmp_path, entry)
    assert not is_marked and 0 < max(distances.values()) < 0.25
    assert not any(distance for key, distance in distances.items() if "norm" in key)


@pytest.mark.parametrize("entry", [*(entry | {"fold": True} for entry in CAN_FOLD), {"method": "awq"}], ids=str)
def test_a_folded_folder_says_so_in_its_config(source, tmp_path, entry):
    is_marked, distances = make_folder(source, tmp_path, entry)
    assert is_marked and distances["model.layers.0.input_layernorm.weight"] > 0.05
