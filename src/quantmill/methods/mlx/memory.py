"""This module estimates and bounds the memory that making an MLX variant takes. It imports no torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme
from quantmill.methods.calibration.memory import Footprint
from quantmill.methods.safetensors import memory
from quantmill.model.shapes import ModelShapes

if TYPE_CHECKING:
    from torch import Tensor

    from quantmill.methods.safetensors.rounding import Rounded

_PIECE_ELEMENTS = 2**26  # The embeddings and the head are handled in pieces of at most this size.


def rows_at_once(matrices: "Tensor") -> int:
    return max(1, _PIECE_ELEMENTS // matrices.shape[-1])


def pieces(rounded: "Rounded") -> Iterator[tuple[tuple[slice, slice], "Tensor"]]:
    """Yield the values of rounded matrices in pieces, each with its place among [matrices, rows]."""
    (count, rows, _), step = rounded.levels.shape, rows_at_once(rounded.levels)
    for place in ((slice(m, m + 1), slice(row, row + step)) for m in range(count) for row in range(0, rows, step)):
        scales = type(rounded.scales)(*(part[place] for part in rounded.scales))
        yield place, scales.values(rounded.levels[place].float())


def footprint(model: ModelShapes, length: int, *, backward: bool = False) -> Footprint:
    """Add to the footprint of GPTQ what the embeddings and the head take: their levels, their errors and one piece."""
    usual = memory.footprint(model, Scheme(method=""), length, hessians=True, backward=backward)
    elements = model.outer.parameters
    width = next((columns for _, _, columns in model.outer.matrices.values()), elements // model.vocabulary)
    rounding_bytes = 26 * min(_PIECE_ELEMENTS, width * model.vocabulary) + 24 * width**2
    return usual._replace(
        fixed_bytes=usual.fixed_bytes + 3 * elements + rounding_bytes,
        block_bytes=usual.block_bytes + (0 if backward else 3 * elements // 2),
    )
