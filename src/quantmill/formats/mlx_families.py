"""This module lists the architectures that can be written for mlx-lm, with the names and the config that it reads.

A folder holds the language model alone. Its tensors are named here as transformers names those of such a model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from quantmill.errors import QuantmillError

KEY = "quantization"  # mlx-lm reads the bits and the groups under this key of config.json.
GROUPS = (32, 64, 128)
LEAST_BPW, MOST_BPW = 2.25, 9.0  # These are 2 bits in groups of 128, and 8 bits in groups of 32.

_ROPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_WRAPPED = "language_model."
_SHARED_KEYS = ("architectures", "tie_word_embeddings", "eos_token_id")  # A wrapper repeats these.


@dataclass(frozen=True)
class Family:
    renames: Mapping[str, str] = field(default_factory=dict)  # mlx-lm has other words for these parts of a name.
    # A tensor whose name ends like this is stored as one or more layers, which divide its rows evenly.
    layers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    shifted: tuple[str, ...] = ()  # mlx-lm stores these norms with the 1 that transformers adds to them.
    unquantized: tuple[str, ...] = ()  # mlx-lm would round these layers again as it loads them.
    ropes: tuple[str, ...] = _ROPES  # mlx-lm ignores or refuses any other kind of rotary scaling.
    old_rope: bool = True  # mlx-lm reads the rotary settings under their keys from before transformers 5.
    wrapper: str = ""  # mlx-lm knows the language model only as a part of a model of this type.
    # Given the config, this returns the keys that mlx-lm needs otherwise than transformers has them.
    settings: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda _config: {}

    def keys(self, name: str) -> list[str]:
        """Return the keys under which a tensor is stored. A quantized one has scales and biases beside each."""
        end = next((end for end in self.layers if name.endswith(end)), None)
        keys = [f"{name.removesuffix(end)}{layer}.weight" for layer in self.layers[end]] if end else [name]
        for ours, theirs in self.renames.items():
            keys = [key.replace(ours, theirs) for key in keys]
        return [_WRAPPED * bool(self.wrapper) + key for key in keys]

    def name(self, key: str) -> str:
        """Return the name of the tensor that is stored under this key, or of which this is a part."""
        key = key.removeprefix(_WRAPPED)
        for ours, theirs in self.renames.items():
            key = key.replace(theirs, ours)
        ends = ((end, f"{layer}.weight") for end, layers in self.layers.items() for layer in layers)
        return next((key.removesuffix(stored) + end for end, stored in ends if key.endswith(stored)), key)


def _experts(parent: str) -> dict[str, list[str]]:
    return {
        "experts.gate_up_proj": [f"{parent}.gate_proj", f"{parent}.up_proj"],
        "experts.down_proj": [f"{parent}.down_proj"],
    }


def _granite_hybrid(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "layer_types": ["mamba" if kind == "linear_attention" else "attention" for kind in config["layer_types"]],
        "position_embedding_type": config.get("position_embedding_type") or "nope",
        "intermediate_size": config["intermediate_size" if config["num_local_experts"] else "shared_intermediate_size"],
    }


_UNSCALED = ("default",)
_SWITCH = Family(layers=_experts("switch_mlp"))
_SPARSE = replace(_SWITCH, renames={".mlp.": ".block_sparse_moe."}, ropes=_UNSCALED)
_GRANITE = replace(_SWITCH, renames={".router.weight": ".router.layer.weight"})
_LATENT = replace(_SWITCH, unquantized=("kv_b_proj",))
_QWEN_NORMS = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")
_QWEN_HYBRID = replace(_SWITCH, shifted=_QWEN_NORMS)
_DENSE_GRANITE = Family(
    renames={".shared_mlp.": ".mlp."},
    layers={"input_linear.weight": ["gate_proj", "up_proj"], "output_linear.weight": ["down_proj"]},
    ropes=_UNSCALED,
    settings=_granite_hybrid,
)

# The keys are the `model_type` of the language model.
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "ministral3", "qwen2", "qwen3", "smollm3", "phi3", "granite"], Family()),
    **dict.fromkeys(["olmo2", "olmo3", "seed_oss", "gemma3_text"], Family()),
    **dict.fromkeys(["gemma", "gemma2", "glm4", "cohere", "cohere2"], Family(ropes=_UNSCALED)),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe", "glm4_moe"], replace(_SWITCH, ropes=_UNSCALED)),
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite"], _LATENT),
    "olmoe": _SWITCH,
    "granitemoe": _GRANITE,
    "granitemoehybrid": replace(_GRANITE, ropes=_UNSCALED, settings=_granite_hybrid),
    "mixtral": _SPARSE,
    "minimax_m2": replace(_SPARSE, settings=lambda _config: {"shared_intermediate_size": 0}),
    "gemma4_text": Family(layers=_experts("experts.switch_glu"), old_rope=False),
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_text": replace(_QWEN_HYBRID, wrapper="qwen3_5"),
    "qwen3_5_moe_text": replace(_QWEN_HYBRID, wrapper="qwen3_5_moe"),
}


def is_quantized(config: Mapping[str, Any]) -> bool:
    """Say whether this is the config.json of a quantized folder for mlx-lm."""
    return isinstance(settings := config.get(KEY), dict) and {"bits", "group_size"} <= settings.keys()


def layer_settings(settings: Mapping[str, Any], layer: str) -> Mapping[str, Any]:
    """Return the bits and the group of a quantized layer. mlx-lm may write `true` for one that has the usual ones."""
    return own if isinstance(own := settings.get(layer), dict) else settings


def language_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a config.json that describe the language model."""
    return dict(config.get("text_config") or config)


def family(config: Mapping[str, Any]) -> Family:
    """Return the family of a model with this config.json, or say why mlx-lm would not run it as transformers does."""
    own = language_model(config)
    if (kind := own.get("model_type")) == "gpt_oss":
        raise QuantmillError("the experts of gpt-oss have 4 bits already, and mlx-lm loads them so; run the source")
    if (found := FAMILIES.get(str(kind))) is None:
        raise QuantmillError(
            f"quantmill cannot write a {kind} model for mlx-lm; use a GGUF, which a Mac runs too, "
            f"or a model of one of these types: {', '.join(sorted(FAMILIES))}"
        )
    rope = own.get("rope_scaling") or own.get("rope_parameters") or {}
    if (scaling := rope.get("rope_type") or rope.get("type") or "default") not in found.ropes:
        raise QuantmillError(
            f"mlx-lm does not apply {scaling} rope scaling to a {kind} model, and so would run another model; "
            "use a GGUF, or a release without that scaling"
        )
    return _DENSE_GRANITE if kind == "granitemoehybrid" and not own.get("num_local_experts") else found


def _old_rope(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Return rotary settings under their older keys. Without these, mlx-lm would silently take its defaults."""
    local = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]} if "sliding_attention" in rope else {}
    rope = rope.get("full_attention", rope)
    scaling = None if (kind := rope.get("rope_type", "default")) == "default" else {**rope, "type": kind}
    return (
        local | {"rope_scaling": scaling} | {k: rope[k] for k in ("rope_theta", "partial_rotary_factor") if k in rope}
    )


def config_for(own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config.json of a language model, given all its settings as transformers has them."""
    found = family(own)
    config = {**own, **found.settings(own), **(_old_rope(own.get("rope_parameters") or {}) if found.old_rope else {})}
    if "full_attention" in (kinds := own.get("layer_types") or ()):
        every = kinds.index("full_attention") + 1
        config["full_attention_interval" if "linear_attention" in kinds else "sliding_window_pattern"] = every
    if not found.wrapper:
        return config
    shared = {key: value for key, value in config.items() if key in _SHARED_KEYS}
    return dict(model_type=found.wrapper, text_config=config, **shared)
