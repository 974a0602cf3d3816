"""This module knows the faults that trainers leave in a model's small files, and how to mend each.

Nothing here changes the user's files. Each repair is described by a sentence for the catalog's `repaired` flag.
"""

from collections.abc import Mapping
from typing import Any

from quantmill.errors import QuantmillError

Settings = dict[str, Any]

WRAPPED = "its tensors are named after a trainer's wrappers"

_MERGED_ROPE = "its rope_scaling would hide its rope_parameters, or be ignored beside them, so the two are merged"
_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask", "eot", "eom")
_USUAL_TRAINED_CONTEXT = 8192  # Converters assume this for Llama 3's rope scaling.
# transformers always routes these models' experts by a sigmoid, and so saves no key for it. Engines assume softmax.
_SIGMOID_ROUTERS = ("deepseek_v3", "dots1", "minimax_m2", "glm4_moe_lite", "glm_moe_dsa", "deepseek_v32", "exaone_moe")
# Converters need the share of a head that is rotated under these keys, and otherwise assume these values, if any.
_SHARE = "partial_rotary_factor"
_ROTATED_SHARES: dict[str, tuple[str, float | None]] = {
    **dict.fromkeys(("phi", "stablelm", "nemotron"), (_SHARE, None)),
    **dict.fromkeys(("gpt_neox", "cohere2"), ("rotary_pct", None)),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), (_SHARE, 0.25)),
    "glm4_moe": (_SHARE, 0.5),
    "phi3": (_SHARE, 1.0),
    "minimax_m2": ("rotary_dim", None),
}
_KEEP_THEIR_KEY = ("phi3", "cohere2", "minimax_m2")  # transformers leaves that key in these models' configs.


def mend_config(config: Settings, vocab_size: int | None) -> list[str]:
    """Mend the content of a config.json or generation_config.json in place, and return the repairs."""
    repairs = [_MERGED_ROPE] if merge_rope_blocks(config) else []
    for part in filter(None, (config, config.get("text_config"))):
        for key in (f"{token}_token_id" for token in _SPECIAL_TOKENS):
            ids = part[key] if isinstance(part.get(key), list) else [part.get(key)]
            # Only the padding token is looked up in the embeddings, so only it must lie within them.
            limit = vocab_size if key == "pad_token_id" else None
            if wrong := [n for n in ids if isinstance(n, int) and (n < 0 or (limit and n >= limit))]:
                part[key] = [n for n in ids if n not in wrong] or None
                repairs.append(f"its {key} of {wrong[0]} is no token of the model, and is left out")
        if part.get("model_type") in _SIGMOID_ROUTERS and "scoring_func" not in part:
            part["scoring_func"] = "sigmoid"
            repairs.append("its config.json does not say that experts are routed by a sigmoid, which is added")
    return repairs


def merge_rope_blocks(config: Settings) -> bool:
    """Merge a `rope_scaling` block into `rope_parameters` in place, and say whether that saves a setting.

    Model cards give such a block to paste in. transformers 5 reads it in place of the other, which has `rope_theta`,
    and ignores it above a multimodal model's `text_config`.
    """
    text = config.get("text_config") or config
    parameters = text.get("rope_parameters") or {}
    theta = text.get("rope_theta")
    if theta and parameters.get("rope_theta", theta) != theta:
        raise QuantmillError(
            f"config.json has a rope_theta of {theta}, and one of {parameters['rope_theta']} in rope_parameters; "
            "give both the value that the model was trained with, in a local copy if it is from the Hub"
        )
    own, block = parameters.get("full_attention") or parameters, text.get("rope_scaling") or {}
    is_ignored = "factor" in (config.get("rope_scaling") or {}) and "factor" not in own | block
    if is_ignored:
        block = _untyped(block) | config["rope_scaling"]
    is_by_layer = any(isinstance(value, dict) for value in (own | block).values())
    if is_by_layer or not (is_ignored or (own and block)):
        return False
    kind = block.get("rope_type") or block.get("type") or own.get("rope_type", "default")
    merged = _untyped(own) | block | {"rope_type": kind}
    if "full_attention" in parameters:
        parameters["full_attention"] = merged
        text.pop("rope_scaling", None)
        return merged != own
    text["rope_parameters"] = text["rope_scaling"] = merged  # transformers 4 reads only the second.
    return is_ignored or any(key not in block and value != text.get(key) for key, value in _untyped(own).items())


def _untyped(rope: Settings) -> Settings:
    return {key: value for key, value in rope.items() if key not in ("rope_type", "type")}


def drop_quantization(config: Settings) -> None:
    """Remove from a config.json's content the keys which say that its weights are quantized."""
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
        part.pop("quantization", None)  # This is MLX's.


def mend_tokenizer_config(config: Settings) -> list[str]:
    """Mend the tokenizer_config.json of a SentencePiece model in place, and return the repairs."""
    if config.get("add_prefix_space", True) is not None or not str(config.get("tokenizer_class")).startswith("Llama"):
        return []
    config["add_prefix_space"] = True
    return ["its add_prefix_space is null, which converters take for false and transformers for true; it is made true"]


def moved_rope_keys(config: Mapping[str, Any]) -> Settings:
    """Return the settings of the rotary embedding that a converter needs, under the keys of transformers 4.

    Converters read a config through transformers 5, which moves these into `rope_parameters` however they were saved.
    """
    rope, trained = (
        config.get("rope_parameters") or config.get("rope_scaling") or {},
        "original_max_position_embeddings",
    )
    kind, moved = rope.get("rope_type") or rope.get("type"), Settings()
    if "long_factor" in rope:
        moved["rope_scaling"] = {"rope_type": "longrope" if kind in ("su", "yarn") else kind} | {
            key: rope[key] for key in ("long_factor", "short_factor") if key in rope
        }
    is_missed = "long_factor" in rope or (kind == "llama3" and rope.get(trained) != _USUAL_TRAINED_CONTEXT)
    if is_missed and trained in rope and trained not in config:
        moved[trained] = rope[trained]
    family = str(config.get("model_type"))
    key, assumed = _ROTATED_SHARES.get(family, ("", None))
    if key and not (key in config and family in _KEEP_THEIR_KEY):
        share = rope.get(_SHARE, config.get(key, assumed or 1.0))
        if share != assumed:
            moved[key] = int(share * config.get("head_dim", 128)) if key == "rotary_dim" else share
    return moved


def named_templates(stored: Any) -> dict[str, str]:
    """Return the chat templates in a `chat_template` key by name. It may hold a text, a mapping or a list."""
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return dict(stored) if isinstance(stored, dict) else {"default": stored} if stored else {}


def template_key(templates: Mapping[str, str]) -> Any:
    """Return the `chat_template` key for these templates, in a form that converters and transformers both read."""
    if list(templates) == ["default"]:
        return templates["default"]
    return [{"name": name, "template": template} for name, template in templates.items()]
