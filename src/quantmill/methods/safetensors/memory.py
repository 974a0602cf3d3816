"""This estimate of the memory that writing a folder takes serves plans too, so it needs no torch."""

from quantmill.calibration.memory import SLAB_ELEMENTS, Footprint, token_bytes
from quantmill.config.expansion import Scheme
from quantmill.config.methods import MLX
from quantmill.model.shapes import ModelShapes, PartShapes, pools_experts

_WAITING_BYTES = 2**29  # A shard of up to this size waits in memory to be written.
_PLAIN_BYTES, _SOLVER_BYTES = 24, 44  # Rounding makes this many bytes of copies of each weight.


def footprint(model: ModelShapes, scheme: Scheme, length: int, *, hessians: bool) -> Footprint:
    """Count a part's weights in float32 and bfloat16, and what its costliest matrix takes while it is rounded."""

    def matrix_bytes(name: str, count: int, rows: int, columns: int) -> int:
        if "_gate_exps" in name:  # transformers fuses these with the up projections.
            rows *= 2
        level_bytes = 2 * count * rows * columns
        if not hessians:
            return level_bytes + _PLAIN_BYTES * rows * columns
        factors = 1 if pools_experts(name, (count, rows, columns)) else count
        at_once = min(rows * columns, SLAB_ELEMENTS) if rows >= model.vocabulary else rows * columns
        return level_bytes + _SOLVER_BYTES * at_once + (2 * factors + 12) * columns**2

    def part_bytes(part: PartShapes) -> int:
        return part.held_bytes + max((matrix_bytes(name, *shape) for name, shape in part.matrices.items()), default=0)

    weight_bytes = 4 * max(block.parameters for block in model.blocks)
    waiting_bytes = min(_WAITING_BYTES, weight_bytes * len(model.blocks) // 2)
    outer = model.outer._replace(matrices={}) if "lm_head" in scheme.keep else model.outer
    if scheme.format == MLX:  # The embeddings are rounded too, and their levels wait for the head.
        width = next((shape[2] for shape in model.outer.matrices.values()), outer.parameters // model.vocabulary)
        outer = outer._replace(matrices={"embeddings": (1, model.vocabulary, width)})
        waiting_bytes += 3 * model.vocabulary * width // 2
    outer_bytes = part_bytes(outer) + weight_bytes
    outer_bytes = max(outer_bytes, 4 * outer.parameters + max(block.held_bytes for block in model.blocks))
    block_bytes = max(map(part_bytes, model.blocks))
    return Footprint(
        outer_bytes + waiting_bytes, block_bytes + waiting_bytes, token_bytes(model, length, eager=True), length
    )
