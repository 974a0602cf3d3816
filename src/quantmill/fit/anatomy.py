"""This module describes a model layer by layer: what decides its memory and speed, and its bytes in a given file."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantmill.errors import QuantmillError
from quantmill.fit.architectures import FAMILIES
from quantmill.records.outline import Outline

_VOUCHED = {family.architecture for family in FAMILIES.values()} | {
    "nemotron_h_moe",
    "qwen2vl",
    "qwen3vl",
    "qwen3vlmoe",
}
# Every so many layers one attends to the whole context. llama.cpp ignores the windows of others, such as Mistral.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "llama4": 4}
_DEFAULT_WINDOWS = {"gemma2": 4096, "llama4": 8192}
_LOOKED_UP = ("token_embd.weight", "per_layer_token_embd.weight", "position_embd.weight")
_SLICED_BY_COLUMN = ("attn_output", "ffn_down", "ffn_down_exps", "ffn_down_shexp", "ssm_out")


@dataclass(frozen=True)
class Layer:
    weights: int = 0  # These are the weights outside the experts.
    expert_weights: int = 0
    heads: int = 0
    kv_heads: int = 0
    kv_width: int = 0  # Attention reads this many values for each token.
    cached: bool = False  # Otherwise the layer reads another layer's cache.
    attention_width: int = 0  # Attention makes this many products for each pair of tokens.
    window: int = 0  # With 0, the layer attends to the whole context.
    state_bytes: int = 0  # Each sequence has this much recurrent state.


@dataclass(frozen=True, eq=False)
class Anatomy:
    architecture: str
    vouched: bool
    layers: tuple[Layer, ...]  # The head is the last.
    hidden: int
    widest: int  # This is the width of a token's largest activation inside a layer.
    vocabulary: int
    native_context: int  # This is 0 if it is unknown.
    experts: int
    active_experts: int
    quantizable_cache: bool  # Its heads divide into blocks of 32.
    sliced_columns: int  # This is the largest divisor of the columns of all matrices that vLLM slices by column.


@dataclass(frozen=True, eq=False)
class Sizes:
    file_bytes: int
    lookup_bytes: int  # These are the embeddings, of which a token reads one row.
    shared_bytes: int  # The head has this much in common with the embeddings.
    layer_bytes: tuple[int, ...]  # These leave out the experts, and the head is the last.
    expert_bytes: tuple[int, ...]
    group_size: int = 1  # In a safetensors file, this many columns share a scale.
    experts: int = 0  # Each layer of this file has so many, which pruning makes fewer than the model's.
    companion_bytes: tuple[int, int] = (0, 0)  # The first device also holds between these for a projector or a draft.


def anatomy(outline: Outline) -> Anatomy:
    metadata, name = outline.metadata, outline.architecture
    if "block_count" not in metadata or metadata.get("attention.causal") is False:
        raise QuantmillError(f"a {name} file is not a model that generates text; name one that is")
    shapes: dict[int | None, dict[str, list[int]]] = defaultdict(dict)
    for tensor in outline.tensors:
        shapes[tensor.layer][tensor.name.split(".", 2)[-1]] = tensor.shape

    number, loaded = outline.number, outline.loaded_layers
    hidden, weights = number("embedding_length"), sizes(outline, {t.name: t.elements for t in outline.tensors}, 0)
    pattern, head_sizes, layers = "attention.sliding_window_pattern", [], []
    for index in range(loaded):
        own, fields = shapes[index], {}
        if "attn_output.weight" in own:
            every = number(pattern, default=_FULL_EVERY[name]) if name in _FULL_EVERY else 0
            listed = isinstance(metadata.get(pattern), list)
            sliding = bool(number(pattern, index) if listed else every and (index + 1) % every)
            heads = number("attention.head_count", index)
            kv_heads = number("attention.head_count_kv", index, heads)
            key, value = (
                (sliding and number(f"attention.{part}_length_swa"))
                or number(f"attention.{part}_length", default=hidden // max(1, heads))
                for part in ("key", "value")
            )
            indexer = number("attention.indexer.key_length") * ("indexer.attn_k.weight" in own)
            head_sizes += [key, value]
            fields = {
                "heads": heads,
                "kv_heads": kv_heads,
                "kv_width": kv_heads * (key + value * ("attention.key_length_mla" not in metadata))
                + indexer * number("attention.indexer.types", index, 1),
                "cached": index < loaded - number("attention.shared_kv_layers"),
                "attention_width": heads * (key + value),
                "window": sliding * number("attention.sliding_window", default=_DEFAULT_WINDOWS.get(name, 0)),
            }
        kernel, channels, *_ = own.get("ssm_conv1d.weight") or own.get("shortconv.conv.weight") or (1, 0)
        state = (kernel - 1) * channels + bool(channels) * number("ssm.state_size") * number("ssm.inner_size")
        layers.append(Layer(weights.layer_bytes[index], weights.expert_bytes[index], state_bytes=4 * state, **fields))  # type: ignore[arg-type]
    layers += [Layer(count) for count in weights.layer_bytes[loaded:]]

    active = number("expert_used_count")
    widths = [
        max(shape[:2]) * (active if "_exps" in part else 1)
        for index in range(loaded)
        for part, shape in shapes[index].items()
    ]
    return Anatomy(
        architecture=name,
        vouched=name in _VOUCHED and not outline.guessed,
        layers=tuple(layers),
        hidden=hidden,
        widest=max(widths, default=hidden),
        vocabulary=outline.vocabulary,
        native_context=number("context_length"),
        experts=number("expert_count"),
        active_experts=active,
        quantizable_cache=all(size % 32 == 0 for size in head_sizes),
        sliced_columns=math.gcd(
            *(t.shape[0] for t in outline.tensors if t.name.removesuffix(".weight").endswith(_SLICED_BY_COLUMN))
        ),
    )


def sizes(outline: Outline, tensor_bytes: Mapping[str, int], file_bytes: int) -> Sizes:
    """Add up the tensors' bytes by layer. Multi-token prediction layers are in the file, but are not loaded."""
    count = outline.number("block_count")
    dense, experts, lookup_bytes = [0] * (count + 1), [0] * (count + 1), 0
    for tensor in outline.tensors:
        if tensor.name in _LOOKED_UP:
            lookup_bytes += tensor_bytes[tensor.name]
        elif (layer := tensor.layer) is None:
            dense[-1] += tensor_bytes[tensor.name]
        elif layer < outline.loaded_layers:
            (experts if "_exps." in tensor.name else dense)[layer] += tensor_bytes[tensor.name]
    shared_bytes = 0 if "output.weight" in tensor_bytes else tensor_bytes.get(_LOOKED_UP[0], 0)
    dense[-1] += shared_bytes
    return Sizes(
        file_bytes, lookup_bytes, shared_bytes, tuple(dense), tuple(experts), experts=outline.number("expert_count")
    )


def not_loaded(outline: Outline, *, unified: bool) -> set[str]:
    """Name the tensors that take no GPU memory: prediction layers, and embeddings that are not the head as well."""
    names = {tensor.name for tensor in outline.tensors}
    looked_up = () if unified else _LOOKED_UP if "output.weight" in names else _LOOKED_UP[1:]
    return {t.name for t in outline.tensors if t.name in looked_up or (t.layer or 0) >= outline.loaded_layers}


def gguf_sizes(outline: Outline, kinds: Mapping[str, str] | None = None, file_bytes: int | None = None) -> Sizes:
    """Return the sizes of the GGUF whose tensors have these types."""
    tensor_bytes = outline.tensor_bytes(kinds)
    return sizes(outline, tensor_bytes, file_bytes or outline.header_bytes + sum(tensor_bytes.values()))


# These are the bits of a block's matrices. INT4 has a 16-bit scale for each group of 128.
SAFETENSORS_BITS = {"BF16": 16.0, "F16": 16.0, "FP8": 8.0, "INT8": 8.0, "NVFP4": 4.5, "MXFP4": 4.25, "INT4": 4.125}


def safetensors_sizes(outline: Outline, kind: str, encoder_bytes: int = 0) -> Sizes:
    """Return the sizes of a checkpoint with blocks of this type and 16 bits elsewhere. MXFP4 tensors stay so.

    A vision encoder counts with the embeddings, as it is held but not read for each token.
    """
    stored, tensor_bytes = outline.tensor_bytes(), {}
    for tensor in outline.tensors:
        bits = SAFETENSORS_BITS[kind] if tensor.layer is not None and tensor.is_matrix else 16
        tensor_bytes[tensor.name] = int(tensor.elements * bits / 8)
        if tensor.kind == "MXFP4":
            tensor_bytes[tensor.name] = min(tensor_bytes[tensor.name], stored[tensor.name])
    columns = math.gcd(*(t.shape[0] for t in outline.tensors if t.layer is not None and t.is_matrix))
    group_size = math.gcd(columns, 128) if kind == "INT4" else {"NVFP4": 16, "MXFP4": 32}.get(kind, 1)
    text = sizes(outline, tensor_bytes, sum(tensor_bytes.values()) + encoder_bytes)
    return replace(text, lookup_bytes=text.lookup_bytes + encoder_bytes, group_size=group_size)


def checkpoint_sizes(outline: Outline, bits: float = 0, file_bytes: int = 0) -> Sizes:
    """Return the sizes of a safetensors variant, given either the `bits` of its blocks' matrices or its whole size."""
    quantized = {
        tensor.name: tensor.elements for tensor in outline.tensors if tensor.layer is not None and tensor.is_matrix
    }
    others = {tensor.name: 2 * tensor.elements for tensor in outline.tensors if tensor.name not in quantized}
    bits = bits or max(1, 8 * (file_bytes - sum(others.values())) / max(1, sum(quantized.values())))
    tensor_bytes = others | {name: int(elements * bits / 8) for name, elements in quantized.items()}
    return sizes(outline, tensor_bytes, file_bytes or sum(tensor_bytes.values()))


def mlx_sizes(outline: Outline, bpw: float = 0, file_bytes: int = 0) -> Sizes:
    """Return the sizes of an MLX variant, given either its `bpw` or its size. All tensors get the average bits."""
    loaded = sum(tensor.elements for tensor in outline.tensors if (tensor.layer or 0) < outline.loaded_layers)
    file_bytes = file_bytes or int(bpw * loaded / 8)
    return sizes(outline, {t.name: t.elements * file_bytes // loaded for t in outline.tensors}, file_bytes)
