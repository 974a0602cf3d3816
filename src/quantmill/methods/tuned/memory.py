"""This module estimates the memory and the disk that tuned calibration and rounding take. It imports no torch."""

import math
from collections.abc import Mapping

from quantmill.corpus.windows import MOST_HELD_OUT_TOKENS
from quantmill.methods.calibration.memory import LOGIT_TOKENS, Footprint, token_bytes
from quantmill.model.shapes import ModelShapes, PartShapes, Shape, pools_experts

BYTES_PER_WEIGHT = 24  # Rounding makes this many bytes of copies of each weight.
BATCH_BYTES = {"cpu": 3 * 10**8, "gpu": 10**10}  # Rounding takes alike tensors together up to this much.
DISTILLING_STEPS = 28  # `effort: high` shares the calibration windows among at most this many steps.
CHECKED_EVERY = 8  # One window in this many is left out of those steps, to judge them.

_MOST_FIRST_TOKENS = 8192


def first_tokens(tokens: int, padded_length: int = 1) -> int:
    """Return how many first tokens are calibrated beside this many of text, if each costs as `padded_length` do."""
    return min(_MOST_FIRST_TOKENS, tokens // max(4, padded_length))


def compensates_rows(name: str, rows: int, tokens: int) -> bool:
    """Say whether a tensor gets a Hessian of its outputs. Those of gates and up projections are nearly diagonal."""
    return name.startswith("blk.") and ".ffn_gate" not in name and ".ffn_up" not in name and 64 <= rows <= tokens // 2


def hessian_entries(matrices: Mapping[str, Shape], held_out_tokens: int) -> int:
    """Count the entries of the Hessians of one block's inputs and outputs."""
    inputs = {}
    for name, (count, rows, columns) in matrices.items():
        role = tuple(part in name for part in (".ffn", "_down", "_out"))  # Tensors with one role share an input.
        inputs[count, columns, role] = (1 if pools_experts(name, (count, rows, columns)) else count) * columns**2
    outputs = (rows**2 for name, (_, rows, _) in matrices.items() if compensates_rows(name, rows, held_out_tokens))
    return sum(inputs.values()) + sum(outputs)


def calibration_footprint(model: ModelShapes, held_out_tokens: int, length: int, *, eager: bool) -> Footprint:
    """Count weights in float32 and bfloat16, two sets of moments and a factor, sketches, and copies of one Hessian."""
    block_bytes = max(
        block.held_bytes
        + 6 * hessian_entries(block.matrices, held_out_tokens)
        + 8 * sum(max(4096, 128 * count) * columns for count, _, columns in block.matrices.values())
        + 12 * max((columns**2 for _, _, columns in block.matrices.values()), default=0)
        for block in model.blocks
    )
    outer_bytes = model.outer.held_bytes + max(block.held_bytes for block in model.blocks)
    outer_bytes += 24 * LOGIT_TOKENS * model.vocabulary
    return Footprint(outer_bytes, block_bytes, token_bytes(model, length, eager=eager), length)


def sequential_footprint(model: ModelShapes, length: int, *, eager: bool) -> Footprint:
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
        2 * token_bytes(model, length, eager=eager),
        length,
    )


def piece_bytes(rows: int, columns: int, *, banded: bool) -> int:
    """Estimate the memory to round these rows of a matrix."""
    return BYTES_PER_WEIGHT * rows * columns + 4 * columns**2 + 4 * rows**2 * banded


def rounding_bytes(model: ModelShapes) -> int:
    """Estimate the most that rounding takes on a CPU, whichever types the tensors get."""
    pieces = [BATCH_BYTES["cpu"]]
    for name, (_, rows, columns) in (entry for block in model.blocks for entry in block.matrices.items()):
        banded = compensates_rows(name, rows, MOST_HELD_OUT_TOKENS)  # Any other matrix is cut into slabs of rows.
        height = rows if banded else min(rows, BATCH_BYTES["cpu"] // (BYTES_PER_WEIGHT * columns))
        pieces.append(piece_bytes(height, columns, banded=banded))
    return max(pieces)
