"""Where a layer walk runs, and with how many windows at a time."""

import ctypes
import sys
from typing import NamedTuple

import torch

from quantmill.errors import QuantmillError
from quantmill.model.streamed import StreamedModel

_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
_BASE_BYTES = {"cpu": 1_000_000_000, "cuda": 700_000_000}  # the libraries, and work that no model's shape decides


class Needs(NamedTuple):
    outer_bytes: int  # for the embeddings and the head
    block_bytes: int  # for the largest block, before any token
    token_bytes: int


def active_experts(model: StreamedModel) -> int:
    return getattr(model.module.config.get_text_config(), "num_experts_per_tok", None) or 8


def fit(model: StreamedModel, needs: Needs, length: int, limit_bytes: int | None) -> int:
    """The windows of a batch. A model whose largest block is too much for the GPU is moved to the CPU."""
    config, token_bytes = model.module.config.get_text_config(), needs.token_bytes
    if config._attn_implementation == "eager":
        token_bytes += 16 * length * getattr(config, "num_attention_heads", 0)
    least_bytes = max(needs.outer_bytes, needs.block_bytes + length * token_bytes)

    if model.device == "cuda":
        free_bytes = torch.cuda.mem_get_info()[0]
        if (needed := least_bytes + _BASE_BYTES["cuda"]) <= free_bytes:
            limit_bytes = min(free_bytes, limit_bytes or free_bytes)
        else:
            sizes = f"needs about {_gb(needed)} and the GPU has {_gb(free_bytes)} free"
            print(f"warning: a block {sizes}, so it runs on the CPU", file=sys.stderr)
            model.move_to("cpu")
    tokens, base_bytes = _BATCH_TOKENS[model.device], _BASE_BYTES[model.device]
    if limit_bytes is not None:
        if (needed := least_bytes + base_bytes) > limit_bytes:
            raise QuantmillError(
                f"max_memory: one block of this model needs about {_gb(needed)} to calibrate, with windows of "
                f"{length} tokens; allow that much"
            )
        tokens = min(tokens, (limit_bytes - base_bytes - needs.block_bytes) // max(1, token_bytes))
    return max(1, tokens // length)


def release() -> None:
    """glibc keeps freed memory, whose holes would add up from block to block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _gb(size_bytes: int) -> str:
    return f"{-(-size_bytes // 10**8) / 10:.1f} GB"
