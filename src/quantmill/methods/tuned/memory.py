"""How much memory the layer walk needs, and so where it runs and with how many windows at a time."""

import ctypes
import sys
from collections.abc import Collection, Sequence

import torch

from quantmill.errors import QuantmillError
from quantmill.methods.tuned.observing import compensates_rows, pools_experts
from quantmill.methods.tuned.outer import LOGIT_TOKENS
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel

_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
_BASE_BYTES = {"cpu": 1_000_000_000, "cuda": 700_000_000}  # the libraries, and work that no model's shape decides


def fit(
    model: StreamedModel,
    blocks: Sequence[Sequence[StoredTensor]],
    quantized: Collection[str],
    length: int,
    held_out_tokens: int,
    limit_bytes: int | None,
) -> int:
    """The windows of a batch. A model whose largest block is too much for the GPU is moved to the CPU."""
    config = model.module.config.get_text_config()
    active = getattr(config, "num_experts_per_tok", None) or 8
    fixed_bytes = token_bytes = 0
    for name, block in zip(model.blocks, blocks, strict=True):
        matrices = [tensor for tensor in block if tensor.name in quantized]
        fixed_bytes = max(fixed_bytes, 3 * model.size_bytes(name) // 2 + _statistics_bytes(matrices, held_out_tokens))
        widths = sum(min(active, tensor.matrices) * (tensor.rows + tensor.columns) for tensor in matrices)
        token_bytes = max(token_bytes, 12 * widths)
    if config._attn_implementation == "eager":
        token_bytes += 16 * length * getattr(config, "num_attention_heads", 0)
    block_bytes = max(map(model.size_bytes, model.blocks), default=0)
    outer_bytes = 3 * (model.size_bytes(OUTSIDE_BLOCKS) + block_bytes) // 2 + 24 * LOGIT_TOKENS * config.vocab_size
    least_bytes = max(outer_bytes, fixed_bytes + length * token_bytes)

    if model.device == "cuda":
        free_bytes = torch.cuda.mem_get_info()[0]
        if (needed := least_bytes + _BASE_BYTES["cuda"]) <= free_bytes:
            limit_bytes = min(free_bytes, limit_bytes or free_bytes)
        else:
            sizes = f"needs about {_gb(needed)} and the GPU has {_gb(free_bytes)} free"
            print(f"warning: calibration {sizes}, so it runs on the CPU", file=sys.stderr)
            model.move_to("cpu")
    tokens, base_bytes = _BATCH_TOKENS[model.device], _BASE_BYTES[model.device]
    if limit_bytes is not None:
        if (needed := least_bytes + base_bytes) > limit_bytes:
            raise QuantmillError(
                f"max_memory: one block of this model needs about {_gb(needed)} to calibrate, with windows of "
                f"{length} tokens; allow that much"
            )
        tokens = min(tokens, (limit_bytes - base_bytes - fixed_bytes) // max(1, token_bytes))
    return max(1, tokens // length)


def release() -> None:
    """glibc keeps freed memory, whose holes would add up from block to block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _statistics_bytes(matrices: Sequence[StoredTensor], tokens: int) -> int:
    """Two sets of moments and a factor for each input, the sketches, and the copies made of the widest Hessian."""
    inputs = {}
    for tensor in matrices:
        role = tuple(part in tensor.name for part in (".ffn", "_down", "_out"))  # tensors with one role share an input
        hessians = 1 if pools_experts(tensor) else tensor.matrices
        inputs[tensor.matrices, tensor.columns, role] = hessians * tensor.columns**2
    outputs = sum(tensor.rows**2 for tensor in matrices if compensates_rows(tensor, tokens))
    sketches = sum(max(4096, 128 * tensor.matrices) * tensor.columns for tensor in matrices)
    return 6 * (sum(inputs.values()) + outputs) + 8 * sketches + 12 * max((t.columns**2 for t in matrices), default=0)


def _gb(size_bytes: int) -> str:
    return f"{-(-size_bytes // 10**8) / 10:.1f} GB"
