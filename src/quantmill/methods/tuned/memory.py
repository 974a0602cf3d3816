"""These estimates of the memory that rounding a tuned GGUF takes serve plans too, so they need no torch."""

from quantmill.calibration.memory import compensates_rows
from quantmill.corpus.windows import MOST_HELD_OUT_TOKENS
from quantmill.model.shapes import ModelShapes

BYTES_PER_WEIGHT = 24  # Rounding makes this many bytes of copies of each weight.
BATCH_BYTES = {"cpu": 3 * 10**8, "gpu": 10**10}  # Rounding takes alike tensors together up to this much.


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
