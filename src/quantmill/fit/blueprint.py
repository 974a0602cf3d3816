"""This module lays out the parts of architectures, each as the tensors and keys that the converter gives it."""

from collections.abc import Mapping
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.records.outline import Tensor, Value

_MOST_LAYERS = 512  # llama.cpp allows no more.


class OutlineBuilder:
    def __init__(self, config: Mapping[str, Any], architecture: str, float_type: str, prediction_layers: bool) -> None:
        """Set `prediction_layers` if the converter keeps the multi-token prediction layers that older ones strip."""
        self.config, self.architecture, self.keeps_prediction = config, architecture, prediction_layers
        self.tensors: list[Tensor] = []
        self._float_type = float_type
        self.hidden = self.number("hidden_size", "n_embd", "d_model")
        listed = len(kinds) if isinstance(kinds := config.get("layers_block_type"), list) else 0
        self.depth = self.number("num_hidden_layers", "n_layer", "num_layers", default=listed or None)
        if self.depth > _MOST_LAYERS:
            raise QuantmillError(f"it has {self.depth} layers, and llama.cpp takes {_MOST_LAYERS}; correct it")
        self.heads = self.number("num_attention_heads", "n_head")
        self.kv_heads = self.number("num_key_value_heads", default=self.heads)
        self.head = self.number("head_dim", default=self.hidden // self.heads)
        self.ffn = self.number("intermediate_size", "ffn_hidden_size", "n_inner", default=4 * self.hidden)
        self.vocabulary = self.number("vocab_size")
        self.metadata: dict[str, Value] = {
            "block_count": self.depth,
            "context_length": self.number("max_position_embeddings", "n_positions", "max_seq_len", default=0),
            "embedding_length": self.hidden,
            "feed_forward_length": self.ffn,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.layer_norm_epsilon": 1e-5,
            "logit_scale": 1.0,
        }
        self.add(None, "token_embd.weight", self.hidden, self.vocabulary)
        self.add(None, "output_norm.weight", self.hidden)
        if not config.get("tie_word_embeddings"):
            self.add(None, "output.weight", self.hidden, self.vocabulary)

    def number(self, *keys: str, default: int | None = None) -> int:
        """Return the first of these keys that the config sets. Without a default, one must be set and above zero."""
        for key in keys:
            value = self.config.get(key)
            if value is None or (value == 0 and default is not None):
                continue
            if type(value) is not int or not 0 < value < 2**31:
                raise QuantmillError(f'"{key}" is {value!r}, and must be a whole number above zero; correct it')
            return value
        if default is None:
            raise QuantmillError(f'it has no "{keys[0]}"; add it')
        return default

    def per_layer(self, key: str) -> list[Any] | None:
        values = self.config.get(key)
        if values is not None and (not isinstance(values, list | str) or len(values) < self.depth):
            raise QuantmillError(f'"{key}" must have an entry for each of the {self.depth} layers; correct it')
        return None if values is None else list(values)

    def add(self, layer: int | None, name: str, *shape: int, kind: str | None = None) -> None:
        tensor = Tensor(name=name if layer is None else f"blk.{layer}.{name}", kind=kind or "F32", shape=[*shape])
        self.tensors.append(
            tensor.model_copy(update={"kind": kind or self._float_type}) if tensor.is_matrix else tensor
        )

    def linear(self, layer: int, name: str, inputs: int, outputs: int, *, bias: bool = False) -> None:
        self.add(layer, f"{name}.weight", inputs, outputs)
        if bias:
            self.add(layer, f"{name}.bias", outputs)

    def norms(self, layer: int, *names: str, width: int | None = None) -> None:
        for name in names:
            self.add(layer, f"{name}_norm.weight", width or self.hidden)

    def attention(self, layer: int, *, bias: bool = False, output_bias: bool = False, gated: bool = False) -> None:
        self.linear(layer, "attn_q", self.hidden, self.heads * self.head * (1 + gated), bias=bias)
        for name in ("attn_k", "attn_v"):
            self.linear(layer, name, self.hidden, self.kv_heads * self.head, bias=bias)
        self.linear(layer, "attn_output", self.heads * self.head, self.hidden, bias=output_bias)

    def latent_attention(self, layer: int) -> None:
        """Add latent attention, whose cache holds one compressed key, which serves as the value too."""
        rank, query_rank = self.number("kv_lora_rank"), self.number("q_lora_rank", default=0)
        plain, rotary, value = (self.number(f"{key}_head_dim") for key in ("qk_nope", "qk_rope", "v"))
        self.metadata |= {
            "attention.head_count_kv": 1,
            "attention.key_length": rank + rotary,
            "attention.value_length": rank,
            "attention.key_length_mla": plain + rotary,
            "attention.value_length_mla": value,
            "attention.q_lora_rank": query_rank,
            "attention.kv_lora_rank": rank,
            "rope.dimension_count": rotary,
        }
        if query_rank:
            self.linear(layer, "attn_q_a", self.hidden, query_rank)
            self.norms(layer, "attn_q_a", width=query_rank)
        self.linear(
            layer, "attn_q_b" if query_rank else "attn_q", query_rank or self.hidden, self.heads * (plain + rotary)
        )
        self.linear(layer, "attn_kv_a_mqa", self.hidden, rank + rotary)
        self.norms(layer, "attn_kv_a", width=rank)
        self.add(layer, "attn_k_b.weight", plain, rank, self.heads)
        self.add(layer, "attn_v_b.weight", rank, value, self.heads)
        self.linear(layer, "attn_output", self.heads * value, self.hidden)

    def mlp(self, layer: int, width: int | None = None, *, shared: bool = False, gate: str | None = "own") -> None:
        """Add a feed-forward part. Its gate has its `own` matrix, is `fused` with the up projection, or is absent."""
        width, suffix = width or self.ffn, "_shexp" if shared else ""
        if shared:
            self.metadata["expert_shared_feed_forward_length"] = width
        if gate == "own":
            self.linear(layer, f"ffn_gate{suffix}", self.hidden, width)
        self.linear(layer, f"ffn_up{suffix}", self.hidden, width * (2 if gate == "fused" else 1))
        self.linear(layer, f"ffn_down{suffix}", width, self.hidden)

    @property
    def expert_count(self) -> int:
        return self.number("num_local_experts", "num_experts", "n_routed_experts", default=0)

    @property
    def expert_width(self) -> int:
        return self.number("moe_intermediate_size", "expert_intermediate_size", default=self.ffn)

    def experts(
        self, layer: int, *, gate: str | None = "own", inputs: int | None = None, kind: str | None = None
    ) -> None:
        count, width, inputs = self.expert_count, self.expert_width, inputs or self.hidden
        used = self.number("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk")
        if used > count:
            raise QuantmillError(f"a token uses {used} experts, and there are {count}; correct it")
        self.metadata |= {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}
        self.linear(layer, "ffn_gate_inp", self.hidden, count)
        for name in {"own": ["gate", "up"], "fused": ["gate_up"], None: ["up"]}[gate]:
            self.add(layer, f"ffn_{name}_exps.weight", inputs, width * (2 if gate == "fused" else 1), count, kind=kind)
        self.add(layer, "ffn_down_exps.weight", width, inputs, count, kind=kind)

    def state_space(self, layer: int, *, kernel: int, heads: int, inner: int, groups: int, state: int) -> int:
        """Add what Mamba 2 and gated DeltaNet have in common, and return the channels of the convolution."""
        sizes = {"conv_kernel": kernel, "inner_size": inner, "state_size": state, "time_step_rank": heads}
        self.metadata |= {f"ssm.{key}": size for key, size in (sizes | {"group_count": groups}).items()}
        self.add(layer, "ssm_conv1d.weight", kernel, channels := inner + 2 * groups * state)
        self.add(layer, "ssm_dt.bias", heads)
        self.linear(layer, "ssm_out", inner, self.hidden)
        return channels

    def mamba(self, layer: int, *, kernel: int, heads: int, inner: int, groups: int, state: int) -> None:
        channels = self.state_space(layer, kernel=kernel, heads=heads, inner=inner, groups=groups, state=state)
        self.linear(layer, "ssm_in", self.hidden, inner + channels + heads)
        self.add(layer, "ssm_conv1d.bias", channels)
        self.add(layer, "ssm_norm.weight", inner // groups, groups)
        for name in ("ssm_a", "ssm_d"):
            self.add(layer, name, 1, heads)

    def prediction_layers(self, count: int, *, own_head: bool = False) -> range:
        """Add the layers for speculative decoding, which are stored and not loaded. The caller adds their blocks."""
        if count:
            self.metadata |= {"block_count": self.depth + count, "nextn_predict_layers": count}
        for layer in (layers := range(self.depth, self.depth + count)):
            self.linear(layer, "nextn.eh_proj", 2 * self.hidden, self.hidden)
            for name in ("enorm", "hnorm", "shared_head_norm"):
                self.add(layer, f"nextn.{name}.weight", self.hidden)
            for name in ("embed_tokens", "shared_head_head") if own_head else ():
                self.linear(layer, f"nextn.{name}", self.hidden, self.vocabulary)
        return layers
