"""This module makes tiny random models with a multi-token prediction layer, stored as their publishers store it."""

import json
import shutil

import torch

from support import tiny
from support.architectures import CONFIGS

DEPTH = 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}


def _deeper(target, tokenizer, kind, **changes):
    """Write a model with one block more, and a config.json that leaves that block out."""
    fields = {key: value for key, value in CONFIGS[kind].items() if key != "model_type"} | changes
    tiny.roughen(tiny.model(target, tokenizer, kind, **fields | {"num_hidden_layers": DEPTH + 1}))
    shutil.copytree(target, f"{target}.deeper")
    kinds = json.loads((target / "config.json").read_text()).get("layer_types")
    fields |= {"num_hidden_layers": DEPTH} | ({"layer_types": kinds[:DEPTH]} if kinds else {})
    tiny.edit_json(target / "config.json", **fields)
    return tiny.edited_weights(target)


def _drawn(*shape, around=0.0):
    return (around + (0.06 if shape[1:] else 0.2) * torch.randn(shape)).bfloat16()


def glm(target, tokenizer):
    """The layer follows the blocks, and has embeddings and a head of its own. DeepSeek's is stored alike."""
    with _deeper(target, tokenizer, "glm4_moe", initializer_range=0.03) as tensors:
        own = {f"{name}.weight": _drawn(256, around=1) for name in ("enorm", "hnorm", "shared_head.norm")}
        own |= {f"{name}.weight": _drawn(1024, 256) for name in ("embed_tokens", "shared_head.head")}
        own["eh_proj.weight"] = _drawn(256, 512)
        tensors |= {f"model.layers.{DEPTH}.{name}": tensor for name, tensor in own.items()}
    return target


def qwen(target, tokenizer):
    """The layer is stored under `mtp`, and shares the model's embeddings and head. It needs the `bpe` tokenizer."""
    kinds = ["linear_attention", "full_attention", "full_attention"]
    keys = {"layer_types": kinds, "full_attention_interval": 2, "rope_parameters": _ROPE, "mtp_num_hidden_layers": 1}
    keys |= {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    with _deeper(target, tokenizer, "qwen3_5_text", **keys) as tensors:
        for name in [name for name in tensors if f"layers.{DEPTH}." in name]:
            tensors["mtp.layers.0." + name.partition(f"layers.{DEPTH}.")[2]] = tensors.pop(name)
        tensors |= {
            f"mtp.{name}.weight": _drawn(64) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        tensors["mtp.fc.weight"] = _drawn(64, 128)
    return target
