"""How much memory the layer walk of `tuned` needs."""

from collections.abc import Collection, Sequence

from quantmill.methods.tuned.observing import compensates_rows, pools_experts
from quantmill.methods.tuned.outer import LOGIT_TOKENS
from quantmill.model.memory import Needs, active_experts
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel


def needs(
    model: StreamedModel, blocks: Sequence[Sequence[StoredTensor]], quantized: Collection[str], held_out_tokens: int
) -> Needs:
    config, active = model.module.config.get_text_config(), active_experts(model)
    fixed_bytes = token_bytes = 0
    for name, block in zip(model.blocks, blocks, strict=True):
        matrices = [tensor for tensor in block if tensor.name in quantized]
        fixed_bytes = max(fixed_bytes, 3 * model.size_bytes(name) // 2 + _statistics_bytes(matrices, held_out_tokens))
        widths = sum(min(active, tensor.matrices) * (tensor.rows + tensor.columns) for tensor in matrices)
        token_bytes = max(token_bytes, 12 * widths)
    block_bytes = max(map(model.size_bytes, model.blocks), default=0)
    outer_bytes = 3 * (model.size_bytes(OUTSIDE_BLOCKS) + block_bytes) // 2 + 24 * LOGIT_TOKENS * config.vocab_size
    return Needs(outer_bytes, fixed_bytes, token_bytes)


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
