"""This module estimates the memory that a safetensors method takes to walk a model. It imports no torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme
from quantmill.methods.calibration.memory import LOGIT_TOKENS, Footprint, shapes_of, token_bytes
from quantmill.model.shapes import ModelShapes, PartShapes, pools_experts

if TYPE_CHECKING:
    from quantmill.model.matrices import Matrix
    from quantmill.model.streamed import StreamedModel

_WAITING_BYTES = 2**29  # A shard of up to this size waits in memory to be written.


def footprint(model: ModelShapes, scheme: Scheme, length: int, *, hessians: bool, backward: bool = False) -> Footprint:
    """Count a part's weights in float32 and bfloat16, its Hessians, and the copies that rounding makes of a matrix."""

    def part_bytes(part: PartShapes) -> int:
        own = dict(part.matrices)
        for name, (count, rows, columns) in part.matrices.items():  # transformers fuses these two for all experts.
            if "_gate_exps" in name:
                own[name] = (count, 2 * rows, columns)
                own.pop(name.replace("_gate_", "_up_"), None)
        squares = sum((1 if pools_experts(name, shape) else shape[0]) * shape[2] ** 2 for name, shape in own.items())
        largest = max((columns**2 for _, _, columns in own.values()), default=0)
        copies = max(((2 * count + 24) * rows * columns for count, rows, columns in own.values()), default=0)
        return part.held_bytes + copies + hessians * (3 * squares + 12 * largest)

    weight_bytes = 4 * max(block.parameters for block in model.blocks)
    outer = model.outer._replace(matrices={}) if "lm_head" in scheme.keep else model.outer
    if backward:  # It holds the logits' gradients or a block's rounding errors, and writes no shards.
        outer_extra, block_extra = 16 * LOGIT_TOKENS * model.vocabulary, weight_bytes
    else:
        outer_extra = block_extra = min(_WAITING_BYTES, weight_bytes * len(model.blocks) // 2)
    outer_bytes, block_bytes = part_bytes(outer) + weight_bytes, max(map(part_bytes, model.blocks))
    outer_bytes = max(outer_bytes, 4 * outer.parameters + max(block.held_bytes for block in model.blocks))
    return Footprint(
        outer_bytes + outer_extra, block_bytes + block_extra, token_bytes(model, length, eager=True), length
    )


def shapes_for(model: "StreamedModel", quantized: Sequence["Matrix"]) -> ModelShapes:
    parts = map(model.parameters, ["", *model.decoder_blocks])
    return shapes_of(model, [{m.name: m.shape for m in quantized if m.name in part} for part in parts])
