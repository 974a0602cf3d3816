"""These estimates of the memory that rounding a tuned GGUF takes serve plans too, so they need no torch."""

import math

from quantmill.calibration.memory import LOGIT_TOKENS, Footprint, compensates_rows, hessian_entries, token_bytes
from quantmill.corpus.windows import MOST_HELD_OUT_TOKENS
from quantmill.model.shapes import ModelShapes, PartShapes

BYTES_PER_WEIGHT = 24  # Rounding makes this many bytes of copies of each weight.
BATCH_BYTES = {"cpu": 3 * 10**8, "gpu": 10**10}  # Rounding takes alike tensors together up to this much.
DISTILLING_STEPS = 28  # `effort: high` shares the calibration windows among at most this many steps.
CHECKED_EVERY = 8  # One window in this many is left out of those steps, to judge them.


def sequential_footprint(model: ModelShapes, length: int) -> Footprint:
    """Count a part's weights twice, and the largest of the stages that take turns: passes, solving and the head."""

    def largest(part: PartShapes) -> int:
        return max((math.prod(shape) for shape in part.matrices.values()), default=part.parameters)

    def squared_width(part: PartShapes) -> int:
        return max((columns**2 for _, _, columns in part.matrices.values()), default=0)

    def passing_bytes(block: PartShapes) -> int:
        return 2 * block.held_bytes + 8 * largest(block) + 2 * hessian_entries(block.matrices, 0)

    def solving_bytes(block: PartShapes) -> int:
        held_bytes = 8 * block.parameters + 12 * largest(block) + 3 * hessian_entries(block.matrices, 0)
        return held_bytes + max(12 * squared_width(block), work_bytes)

    work_bytes = rounding_bytes(model)
    outer_bytes = 8 * model.outer.parameters + 4 * largest(model.outer) + 32 * squared_width(model.outer)
    outer_bytes += max(BATCH_BYTES["cpu"], 32 * LOGIT_TOKENS * model.vocabulary)
    return Footprint(
        max(outer_bytes, *map(solving_bytes, model.blocks)),
        max(map(passing_bytes, model.blocks)),
        2 * token_bytes(model, length, eager=model.eager),
        length,
    )


def piece_bytes(rows: int, columns: int, *, banded: bool) -> int:
    """Estimate the memory to round these rows of a matrix."""
    factor_entries = columns**2 + (rows**2 if banded else 0)
    return BYTES_PER_WEIGHT * rows * columns + 4 * factor_entries


def rounding_bytes(model: ModelShapes) -> int:
    """Estimate the most that rounding takes on a CPU, whichever types the tensors get."""
    pieces = [BATCH_BYTES["cpu"]]
    for name, (_, rows, columns) in (entry for block in model.blocks for entry in block.matrices.items()):
        banded = compensates_rows(name, rows, MOST_HELD_OUT_TOKENS)  # Any other matrix is cut into slabs of rows.
        height = rows if banded else min(rows, BATCH_BYTES["cpu"] // (BYTES_PER_WEIGHT * columns))
        pieces.append(piece_bytes(height, columns, banded=banded))
    return max(pieces)
