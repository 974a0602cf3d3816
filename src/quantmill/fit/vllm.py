"""This module knows which compressed-tensors variants vLLM refuses. The rules are read from its source, not tried."""

from collections import defaultdict
from collections.abc import Mapping

from quantmill.config.expansion import Scheme

# vLLM joins each of these sets of layers into one.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_UNQUANTIZED = ("BF16", "F16", "F32")


def refusal(scheme: Scheme, tensor_types: Mapping[str, str], *, has_experts: bool) -> str | None:
    """Say why vLLM would not load a variant whose parameters have these types, and what to ask for instead."""
    kinds = {name: kind for name, kind in tensor_types.items() if kind not in _UNQUANTIZED}
    experts = [name for name in tensor_types if ".experts." in name and not name.endswith("bias")]
    has_experts, per_tensor, floating = (
        has_experts or bool(experts),
        scheme.granularity == "tensor",
        scheme.method == "fp8",
    )
    if has_experts and not (experts and all(name in kinds for name in experts)):
        return "it takes the experts for quantized ones, and they are not; use a GGUF method for this model"
    if per_tensor and (has_experts or not (floating or scheme.activations)):
        return "it has no kernel for these weights with one scale for each tensor; use `granularity: channel`"
    if floating and has_experts and not scheme.activations:
        return "it has no kernel for FP8 experts with 16-bit activations; use `activations: true`"
    if not (scheme.symmetric or floating) and (scheme.activations or set(kinds.values()) - {"INT4", "INT8"}):
        return "it takes zero points only at 4 or 8 bits and with 16-bit activations; use `symmetric: true`"
    # With several precisions, the config names each layer. With one, it names the class `Linear`, which no head has.
    if len(set(kinds.values())) == 1 and any(name.endswith("lm_head.weight") for name in kinds):
        return "it does not expect the head to be quantized; add `lm_head` to `keep`"
    joined = defaultdict(set)
    for name, kind in tensor_types.items():
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        for layers in (layers for layers in _FUSED if layer in layers):
            joined[parent, layers].add(kind)
    for (parent, layers), found in joined.items():
        if len(found) > 1:
            return (
                f"it joins {' and '.join(layers)} of {parent}, which have different types; `keep` all of them or none"
            )
    return None
