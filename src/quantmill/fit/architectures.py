"""This module outlines the GGUF that a config.json converts to, without transformers, which is slow to import."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from quantmill.errors import QuantmillError
from quantmill.fit.blueprint import OutlineBuilder
from quantmill.records.outline import Outline

_NORMS_AROUND = ("attn", "post_attention", "ffn", "post_ffw")


def _llama(model: OutlineBuilder) -> None:
    """Lay out Llama, or one of the many models that differ from it in a bias, a norm or their experts."""
    config, name = model.config, model.architecture
    bias = bool(config.get("attention_bias", name in ("qwen2", "qwen2moe")))
    norms = {"seed_oss": ["attn", "post_attention"], "cohere2": ["attn"], "command-r": ["attn"]}
    norms |= {"olmo2": ["post_attention", "post_ffw"], "gemma2": [*_NORMS_AROUND], "gemma3": [*_NORMS_AROUND]}
    if name in ("gemma2", "gemma3", "cohere2", "olmo2") and config.get("sliding_window_pattern") != 1:
        model.metadata["attention.sliding_window"] = model.number("sliding_window", default=0)
    for layer in range(model.depth):
        model.norms(layer, *norms.get(name, ["attn", "ffn"]))
        model.attention(layer, bias=bias, output_bias=bias and name == "llama")
        if name in ("qwen3", "qwen3moe", "gemma3"):
            model.norms(layer, "attn_q", "attn_k", width=model.head)
        elif name in ("olmo2", "olmoe", "minimax-m2"):
            model.norms(layer, "attn_q", width=model.heads * model.head)
            model.norms(layer, "attn_k", width=model.kv_heads * model.head)
        _feed_forward(model, layer)
        if name == "minimax-m2":
            model.metadata["expert_gating_func"] = 2  # This number stands for a sigmoid.
            model.add(layer, "exp_probs_b.bias", model.expert_count)


def _feed_forward(model: OutlineBuilder, layer: int) -> None:
    if not model.expert_count:
        model.mlp(layer)
        return
    model.experts(layer)
    if width := model.number("shared_expert_intermediate_size", "shared_intermediate_size", default=0):
        model.mlp(layer, width, shared=True)
        if model.architecture.startswith("qwen"):
            model.add(layer, "ffn_gate_inp_shexp.weight", model.hidden)


def _phi3(model: OutlineBuilder) -> None:
    for layer in range(model.depth):
        model.norms(layer, "attn", "ffn")
        model.linear(layer, "attn_qkv", model.hidden, (model.heads + 2 * model.kv_heads) * model.head)
        model.linear(layer, "attn_output", model.heads * model.head, model.hidden)
        model.mlp(layer, gate="fused")


def _glm4(model: OutlineBuilder) -> None:
    for layer in range(model.depth):
        model.norms(layer, *_NORMS_AROUND)
        model.attention(layer, bias=bool(model.config.get("attention_bias")))
        model.mlp(layer, gate="fused")


def _llama4(model: OutlineBuilder) -> None:
    model.metadata["interleave_moe_layer_step"] = step = model.number("interleave_moe_layer_step", default=1)
    model.metadata["feed_forward_length"] = dense = model.number("intermediate_size_mlp")
    for layer in range(model.depth):
        model.norms(layer, "attn", "ffn")
        model.attention(layer)
        if (layer + 1) % step:
            model.mlp(layer, dense)
        else:
            model.experts(layer)
            model.mlp(layer, shared=True)


def _gpt_oss(model: OutlineBuilder) -> None:
    model.metadata["attention.sliding_window"] = model.number("sliding_window")
    for layer in range(model.depth):
        model.norms(layer, "attn", "post_attention")
        model.attention(layer, bias=True, output_bias=True)
        model.add(layer, "attn_sinks.weight", model.heads)
        model.experts(layer, kind="MXFP4" if model.config.get("quantization_config") else None)
        model.add(layer, "ffn_gate_inp.bias", model.expert_count)
        for name, width in {"gate": model.ffn, "up": model.ffn, "down": model.hidden}.items():
            model.add(layer, f"ffn_{name}_exps.bias", width, model.expert_count)


def _gemma4(model: OutlineBuilder) -> None:
    kinds = model.per_layer("layer_types")
    sliding = [kinds[i] == "sliding_attention" if kinds else (i + 1) % 6 > 0 for i in range(model.depth)]
    wide, few = model.number("global_head_dim"), model.number("num_global_key_value_heads", default=model.kv_heads)
    match list((model.config.get("per_layer_config") or {}).values()):  # transformers 5 saves those two here.
        case [{"head_dim": int(wide)} as first, *_]:
            few = first.get("num_key_value_heads", model.kv_heads)
    shared, extra = (model.number(key, default=0) for key in ("num_kv_shared_layers", "hidden_size_per_layer_input"))
    doubled = model.depth - shared * bool(model.config.get("use_double_wide_mlp"))
    widths = [model.ffn * (2 if layer >= doubled else 1) for layer in range(model.depth)]
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        model.metadata |= {key: wide, f"{key}_swa": model.head}
    model.metadata |= {
        "attention.head_count_kv": [model.kv_heads if local else few for local in sliding],
        "attention.sliding_window": model.number("sliding_window"),
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": extra,
        "feed_forward_length": widths,
    }
    model.add(None, "rope_freqs.weight", wide // 2)
    if extra:
        model.add(None, "per_layer_token_embd.weight", extra * model.depth, model.vocabulary)
        model.add(None, "per_layer_model_proj.weight", model.hidden, extra * model.depth)
        model.add(None, "per_layer_proj_norm.weight", extra)
    for layer, local in enumerate(sliding):
        head, kv_heads = (model.head, model.kv_heads) if local else (wide, few)
        model.norms(layer, *_NORMS_AROUND)
        model.norms(layer, "attn_q", "attn_k", width=head)
        model.linear(layer, "attn_q", model.hidden, model.heads * head)
        for name in ["attn_k", "attn_v"] if local or not model.config.get("attention_k_eq_v") else ["attn_k"]:
            model.linear(layer, name, model.hidden, kv_heads * head)
        model.linear(layer, "attn_output", model.heads * head, model.hidden)
        model.add(layer, "layer_output_scale.weight", 1)
        model.mlp(layer, widths[layer])
        if model.config.get("enable_moe_block"):
            model.experts(layer, gate="fused")
            model.add(layer, "ffn_down_exps.scale", model.expert_count)
            for name in ("ffn_gate_inp.scale", *(f"{norm}.weight" for norm in _GEMMA_EXPERT_NORMS)):
                model.add(layer, name, model.hidden)
        if extra:
            model.linear(layer, "inp_gate", model.hidden, extra)
            model.linear(layer, "proj", extra, model.hidden)
            model.norms(layer, "post")


_GEMMA_EXPERT_NORMS = ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")


def _deepseek(model: OutlineBuilder) -> None:
    """Lay out DeepSeek, or one of GLM's models with experts, of which the later ones share its attention."""
    config, name = model.config, model.architecture
    dense, shared = (model.number(key, default=0) for key in ("first_k_dense_replace", "n_shared_experts"))
    model.metadata |= {"leading_dense_block_count": dense, "expert_shared_count": shared}
    count = model.number("num_nextn_predict_layers", default=0) if name != "deepseek2" else 0
    indexed = [kind == "full" for kind in model.per_layer("indexer_types") or ["full"] * model.depth]
    for layer in [*range(model.depth), *model.prediction_layers(count, own_head=name == "glm4moe")]:
        model.norms(layer, "attn", "post_attention" if name == "glm4moe" else "ffn")
        if name == "glm4moe":
            model.attention(layer, bias=bool(config.get("attention_bias")))
            model.norms(layer, *(["attn_q", "attn_k"] if config.get("use_qk_norm") else []), width=model.head)
        else:
            model.latent_attention(layer)
        if name == "glm-dsa" and (layer >= model.depth or indexed[layer]):
            _indexer(model, layer)
            model.metadata["attention.indexer.types"] = indexed[: model.depth]
        if layer < dense:
            model.mlp(layer)
            continue
        model.experts(layer)
        if config["model_type"] != "deepseek_v2":
            model.add(layer, "exp_probs_b.bias", model.expert_count)
        if shared:
            model.mlp(layer, shared * model.expert_width, shared=True)


def _indexer(model: OutlineBuilder, layer: int) -> None:
    heads, head = model.number("index_n_heads"), model.number("index_head_dim")
    sizes = {"head_count": heads, "key_length": head, "top_k": model.number("index_topk")}
    model.metadata |= {f"attention.indexer.{key}": size for key, size in sizes.items()}
    for part in ("weight", "bias"):
        model.add(layer, f"indexer.k_norm.{part}", head)
    model.linear(layer, "indexer.proj", model.hidden, heads)
    model.linear(layer, "indexer.attn_k", model.hidden, head)
    model.linear(layer, "indexer.attn_q_b", model.number("q_lora_rank"), heads * head)


def _qwen_hybrid(model: OutlineBuilder) -> None:
    model.metadata["full_attention_interval"] = every = model.number("full_attention_interval", default=4)
    model.metadata["rope.dimension_sections"] = [model.head // 8, 0, 0, 0]
    model.metadata["rope.dimension_count"] = model.head // 4
    heads, head = model.number("linear_num_value_heads"), model.number("linear_value_head_dim")
    sizes = {"kernel": "linear_conv_kernel_dim", "groups": "linear_num_key_heads", "state": "linear_key_head_dim"}
    count = model.number("mtp_num_hidden_layers", default=1) if model.keeps_prediction else 0
    for layer in [*range(model.depth), *model.prediction_layers(count)]:
        model.norms(layer, "attn", "post_attention")
        if (layer + 1) % every == 0 or layer >= model.depth:
            model.attention(layer, gated=True)
            model.norms(layer, "attn_q", "attn_k", width=model.head)
        else:
            numbers = {size: model.number(key) for size, key in sizes.items()}
            channels = model.state_space(layer, heads=heads, inner=heads * head, **numbers)
            model.linear(layer, "attn_qkv", model.hidden, channels)
            model.linear(layer, "attn_gate", model.hidden, heads * head)
            model.add(layer, "ssm_a", heads)
            model.norms(layer, "ssm", width=head)
            fused = model.architecture == "qwen3next"
            for name in ["ssm_ba"] if fused else ["ssm_beta", "ssm_alpha"]:
                model.linear(layer, name, model.hidden, heads * (1 + fused))
        _feed_forward(model, layer)


def _granite_hybrid(model: OutlineBuilder) -> None:
    """Lay out a hybrid Granite. One with no Mamba layers converts to plain Granite."""
    recurrent = [
        "mamba" in kind or "linear" in kind for kind in model.per_layer("layer_types") or ["mamba"] * model.depth
    ]
    if any(recurrent):
        model.metadata["attention.head_count_kv"] = [0 if kind else model.kv_heads for kind in recurrent]
    else:
        model.architecture = "granitemoe" if model.expert_count else "granite"
    sizes = {"kernel": "d_conv", "heads": "n_heads", "groups": "n_groups", "state": "d_state"}
    for layer in range(model.depth):
        model.norms(layer, "attn", "ffn")
        if recurrent[layer]:
            numbers = {size: model.number(f"mamba_{key}") for size, key in sizes.items()}
            model.mamba(layer, inner=model.number("mamba_expand") * model.hidden, **numbers)
        else:
            model.attention(layer)
        if model.expert_count:
            _feed_forward(model, layer)
        else:
            model.metadata["feed_forward_length"] = width = model.number("shared_intermediate_size", default=model.ffn)
            model.mlp(layer, width)


def _nemotron(model: OutlineBuilder) -> None:
    """A layer is Mamba (M), attention (*), experts (E) or a plain feed-forward part (-), and nothing else."""
    letters = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "moe": "E"}
    named = [letters.get(kind, "-") for kind in model.per_layer("layers_block_type") or ()]
    if not (kinds := named or model.per_layer("hybrid_override_pattern")):
        raise QuantmillError('it has no "hybrid_override_pattern"; add the kinds of its layers')
    model.architecture = "nemotron_h_moe" if "E" in kinds else "nemotron_h"
    model.metadata["attention.head_count_kv"] = [model.kv_heads if kind == "*" else 0 for kind in kinds]
    model.metadata["feed_forward_length"] = [{"E": model.expert_width, "-": model.ffn}.get(kind, 0) for kind in kinds]
    heads, latent = model.number("mamba_num_heads"), model.number("moe_latent_size", default=0)
    sizes = {"kernel": "conv_kernel", "groups": "n_groups", "state": "ssm_state_size"}
    for layer, kind in enumerate(kinds):
        model.norms(layer, "attn")
        if kind == "M":
            numbers = {size: model.number(key) for size, key in sizes.items()}
            model.mamba(layer, heads=heads, inner=heads * model.number("mamba_head_dim"), **numbers)
        elif kind == "*":
            model.attention(layer)
        elif kind == "E":
            model.experts(layer, gate=None, inputs=latent)
            model.add(layer, "exp_probs_b.bias", model.expert_count)
            model.mlp(layer, model.number("moe_shared_expert_intermediate_size"), shared=True, gate=None)
            if latent:
                model.metadata["moe_latent_size"] = latent
                model.linear(layer, "ffn_latent_down", model.hidden, latent)
                model.linear(layer, "ffn_latent_up", latent, model.hidden)
        else:
            model.mlp(layer, gate=None)


def _unknown(model: OutlineBuilder) -> None:
    """Lay out an unknown model as if it were Llama, with the experts that its config mentions."""
    for layer in range(model.depth):
        model.norms(layer, "attn", "ffn")
        model.attention(layer)
        _feed_forward(model, layer)
    if model.expert_count:
        model.metadata["feed_forward_length"] = model.expert_width


class _Family(NamedTuple):
    architecture: str  # This is llama.cpp's name for the family.
    build: Callable[[OutlineBuilder], None]
    defaults: Mapping[str, Any] = {}  # transformers fills these in where published configs leave them out.


_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256, "sliding_window": 4096}
_GEMMA3 = {"vocab_size": 262208, "max_position_embeddings": 131072, "num_attention_heads": 8, "num_key_value_heads": 4}
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], _Family("llama", _llama)),
    **dict.fromkeys(["qwen2", "qwen2_vl", "qwen2_5_vl"], _Family("qwen2", _llama)),
    **dict.fromkeys(["qwen3", "qwen3_vl"], _Family("qwen3", _llama, {"head_dim": 128})),
    **dict.fromkeys(["qwen3_moe", "qwen3_vl_moe"], _Family("qwen3moe", _llama)),
    **dict.fromkeys(["olmo2", "olmo3"], _Family("olmo2", _llama)),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"], _Family("deepseek2", _deepseek)),
    "ministral3": _Family("mistral3", _llama),
    "smollm3": _Family("smollm3", _llama, _TIED),
    "seed_oss": _Family("seed_oss", _llama),
    "olmoe": _Family("olmoe", _llama),
    "cohere": _Family("command-r", _llama, _TIED),
    "cohere2": _Family("cohere2", _llama, _TIED),
    "minimax_m2": _Family("minimax-m2", _llama),
    "granite": _Family("granite", _llama),
    "granitemoe": _Family("granitemoe", _llama),
    "granitemoehybrid": _Family("granitehybrid", _granite_hybrid),
    "qwen2_moe": _Family("qwen2moe", _llama),
    "qwen3_next": _Family("qwen3next", _qwen_hybrid),
    "qwen3_5": _Family("qwen35", _qwen_hybrid),
    "qwen3_5_moe": _Family("qwen35moe", _qwen_hybrid),
    "gemma": _Family("gemma", _llama, _GEMMA),
    "gemma2": _Family("gemma2", _llama, _GEMMA),
    "gemma3": _Family("gemma3", _llama, _GEMMA | _GEMMA3),
    "gemma4": _Family("gemma4", _gemma4, _GEMMA | {"global_head_dim": 512}),
    "phi3": _Family("phi3", _phi3),
    "glm4": _Family("glm4", _glm4, {"attention_bias": True}),
    "glm4_moe": _Family("glm4moe", _deepseek),
    "glm_moe_dsa": _Family("glm-dsa", _deepseek),
    "llama4": _Family("llama4", _llama4),
    "gpt_oss": _Family("gpt-oss", _gpt_oss),
    "nemotron_h": _Family("nemotron_h", _nemotron),
}


def outline(config: Mapping[str, Any], float_type: str = "BF16", *, prediction_layers: bool = False) -> Outline:
    """Return the outline of a model's GGUF, given the config of its language model alone."""
    model_type = str(config.get("model_type")).removesuffix("_text")
    family = FAMILIES.get(model_type, _Family("llama", _unknown))
    try:
        model = OutlineBuilder({**family.defaults, **config}, family.architecture, float_type, prediction_layers)
        family.build(model)
    except QuantmillError as error:
        if model_type in FAMILIES:
            raise
        cause = str(error).partition(";")[0]
        raise QuantmillError(
            f"quantmill does not know the architecture {model_type}, and cannot guess at it as {cause}; name its GGUF"
        ) from error
    return Outline(
        architecture=model.architecture,
        metadata=model.metadata,
        tensors=model.tensors,
        header_bytes=_tokenizer_bytes(model) + 60 * len(model.tensors),
        guessed=model_type not in FAMILIES,
    )


def _tokenizer_bytes(model: OutlineBuilder) -> int:
    """SentencePiece has no merges. Llama 3's and OpenAI's vocabularies have two for each token, and others one."""
    if model.vocabulary < 33_000 or model.architecture in ("gemma", "gemma2", "gemma3"):
        return 24 * model.vocabulary
    return (
        61 if model.vocabulary in (128_256, 201_088, 202_048) or model.architecture == "gemma4" else 38
    ) * model.vocabulary
