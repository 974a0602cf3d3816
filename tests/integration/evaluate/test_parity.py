import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quantmill.errors import QuantmillError
from quantmill.evaluate import parity
from quantmill.model import folder, tokenizer
from quantmill.model.streamed import StreamedModel
from quantmill.runtimes.llamacpp import converter
from support import tiny

TOKENS = list(range(3, 60))
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": tiny.EXPERTS,
    "gemma3_text": {"sliding_window": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "qwen3_next": {**tiny.EXPERTS, "layer_types": ["linear_attention", "full_attention"]},
}


def check(engine, source, converted=None):
    return parity.check(engine, converted or tiny.convert(engine, source), tiny.pinned(source), "tiny")


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_streaming_gives_the_logits_of_from_pretrained(tmp_path, spm, kind, device):
    source = tiny.model(tmp_path / kind, spm, kind, **ARCHITECTURES[kind])
    whole = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = whole(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert np.allclose(StreamedModel(source, device=device).logits(TOKENS), expected, atol=2e-3)


def test_streaming_holds_one_block_at_a_time(tmp_path, spm):
    streamed = StreamedModel(tiny.model(tmp_path / "deep", spm, num_hidden_layers=6))
    blocks, loaded = streamed.module.model.layers, []

    def note(*_):
        loaded.append([index for index, block in enumerate(blocks) if not next(block.parameters()).is_meta])

    for block in blocks:
        block.mlp.register_forward_hook(note)
    streamed.logits(TOKENS)
    note()
    assert loaded == [[0], [1], [2], [3], [4], [5], []]


def test_pickled_weights_load_and_a_missing_tensor_is_named(tmp_path, llama):
    source = shutil.copytree(llama, tmp_path / "m")
    tensors = load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    torch.save(tensors, source / "pytorch_model.bin")
    assert np.array_equal(StreamedModel(source).logits(TOKENS), StreamedModel(llama).logits(TOKENS))
    del tensors["model.layers.1.mlp.up_proj.weight"]
    torch.save(tensors, source / "pytorch_model.bin")
    with pytest.raises(QuantmillError, match=r"model\.layers\.1\.mlp\.up_proj\.weight"):
        StreamedModel(source).logits(TOKENS)


def test_a_true_conversion_of_experts_passes(engine, tmp_path, bpe):
    result = check(engine, tiny.model(tmp_path / "m", bpe, "qwen3_moe", **tiny.EXPERTS))
    assert result.mismatch is None and result.kld < 1e-3 and result.tokens == parity.PROBE_TOKENS


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 24, "long_factor": [2.0] * 24}


@pytest.mark.parametrize(
    ("kind", "rope", "shape"),
    [
        ("llama", LLAMA3 | {"original_max_position_embeddings": 64}, {}),
        (
            "phi3",
            LONGROPE | {"partial_rotary_factor": 0.75},
            {"original_max_position_embeddings": 512, "sliding_window": 262144, "pad_token_id": 2},
        ),
        ("gpt_neox", {"partial_rotary_factor": 0.5}, {"num_key_value_heads": 4}),
        ("phi", {"partial_rotary_factor": 0.25}, {"num_key_value_heads": 4, "intermediate_size": 1024}),
    ],
)
def test_rope_settings_that_transformers_5_moves_reach_the_converter(engine, tmp_path, bpe, kind, rope, shape):
    source = tiny.model(tmp_path / "m", bpe, kind, rope_parameters={"rope_theta": 10000.0, **rope}, **shape)
    assert converter.rope_repairs(source) and check(engine, source).mismatch is None


def test_a_small_change_of_routing_is_caught_and_a_missing_key_for_it_is_mended(engine, tmp_path, bpe):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "n_group": 1}
    latent = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
    shape = {"topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4, "head_dim": 32}
    source = tiny.model(tmp_path / "m", bpe, "deepseek_v3", initializer_range=0.02, **experts, **latent, **shape)
    assert check(engine, source).mismatch is None
    tiny.edit_json(source / "config.json", scoring_func="softmax")
    wrong = check(engine, source)
    assert wrong.kld < 1e-3 and wrong.mismatch


def test_a_model_that_magnifies_rounding_is_not_taken_for_a_wrong_one(engine, tmp_path, spm):
    # The engine rounds activations for matrices this narrow even where it has BLAS.
    narrow = {"hidden_size": 16, "head_dim": 16, "intermediate_size": 16, "num_hidden_layers": 8}
    result = check(engine, tiny.model(tmp_path / "m", spm, initializer_range=0.5, **narrow))
    assert result.logit_error > parity.LEAST_LIMIT and result.mismatch is None


def test_a_fine_tune_that_lost_its_prediction_layers_is_noticed(tmp_path, spm, llama):
    source = tiny.model(tmp_path / "m", spm, "qwen3_next", **ARCHITECTURES["qwen3_next"])
    assert folder.lost_prediction_layers(source) and not folder.lost_prediction_layers(llama)
    save_file({"mtp.fc.weight": torch.zeros(1)}, source / "model-2.safetensors")
    assert not folder.lost_prediction_layers(source)


def test_other_weights_are_caught(engine, tmp_path, llama, llama_gguf):
    assert check(engine, llama, llama_gguf).mismatch is None
    source = shutil.copytree(llama, tmp_path / "m")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] *= 1.2
    save_file(tensors, source / "model.safetensors")
    assert "differ from the first token on" in check(engine, source, llama_gguf).mismatch


def test_other_token_ids_are_caught(engine, tmp_path, llama, llama_gguf, bpe):
    source = shutil.copytree(llama, tmp_path / "m")
    tiny.edit_json(source / "tokenizer_config.json", add_bos_token=False)
    assert "only llama.cpp starts a text with BOS" in check(engine, source, llama_gguf).mismatch
    assert "token ids differ at 'The ferry" in check(engine, tiny.model(tmp_path / "n", bpe), llama_gguf).mismatch


def test_remote_code_runs_only_when_allowed(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    source, marker = shutil.copytree(llama, tmp_path / "m"), tmp_path / "it ran"
    (source / "own.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from transformers import LlamaTokenizer\n"
        "class Own(LlamaTokenizer): pass\n"
    )
    tiny.edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    with folder.view(tiny.pinned(source), "m", weights=True) as files:
        transformers.AutoTokenizer.from_pretrained(files, trust_remote_code=True)  # as converters do
        assert "auto_map" not in json.loads((files / "tokenizer_config.json").read_text())
    assert not marker.exists()
    tokenizer.load(tiny.pinned(source, trust_remote_code=True), "m")
    assert marker.exists()
