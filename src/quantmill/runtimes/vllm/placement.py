"""This module decides how many GPUs vLLM gets for a file, and how it divides the model among them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from quantmill.system.machine import Machine

_WEIGHT_SHARE = 0.8  # Weights may fill this much of the room for a model. The rest is for the cache of many requests.
_RAM_SHARE = 0.8
_CACHE_BLOCK_TOKENS, _LEAST_CACHE_BYTES = 256, 2**26
_SLICED = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")


class Division(NamedTuple):
    tensor_parallel_size: int
    pipeline_parallel_size: int


def holds(file_bytes: int, machine: Machine) -> bool:
    """Say whether the machine has room for the weights. vLLM neither pages them nor spills them unasked."""
    return file_bytes <= (machine.gpu_room_bytes if machine.gpu_bytes else _RAM_SHARE * machine.ram_bytes)


def rounded_up(needed: float, most: int) -> int:
    """Return a number of GPUs that is a power of two if there are enough, since heads and matrices divide by those."""
    return min(1 << (max(math.ceil(needed), 1) - 1).bit_length(), most)


def gpus_for(file_bytes: int, machine: Machine) -> int:
    most = len(machine.gpu_bytes)
    return rounded_up(most * file_bytes / _WEIGHT_SHARE / machine.gpu_room_bytes, most) if most else 0


def divide(config: Mapping[str, Any], group_size: int | None, gpus: int) -> Division:
    """Slice every layer among as many GPUs as its heads and groups allow, and give the others layers of their own."""
    heads = config.get("num_attention_heads") or 1
    kv_heads, head_width = config.get("num_key_value_heads") or heads, _head_width(config)
    widths = [heads * head_width, *(config[key] for key in _SLICED if isinstance(config.get(key), int))]

    def slices(count: int) -> bool:
        shares_heads = heads % count == 0 and (kv_heads % count == 0 or count % kv_heads == 0)
        return shares_heads and all(width % (count * (group_size or 1)) == 0 for width in widths)

    tensor = next((count for count in range(gpus, 1, -1) if gpus % count == 0 and slices(count)), 1)
    return Division(tensor, max(gpus, 1) // tensor)


def cpu_cache_bytes(config: Mapping[str, Any], length: int, sequences: int) -> int:
    """Return a size of KV cache that holds these sequences. On a CPU, vLLM would otherwise take most of the RAM."""
    kv_heads = config.get("num_key_value_heads") or config.get("num_attention_heads") or 1
    token_bytes = 4 * (config.get("num_hidden_layers") or 1) * kv_heads * _head_width(config)
    return int(max(_LEAST_CACHE_BYTES, token_bytes * (length + _CACHE_BLOCK_TOKENS) * (sequences + 1)))


def _head_width(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config.get("hidden_size", 0) // (config.get("num_attention_heads") or 1))
