"""Each of ggml's block types has its own layout of bytes.

Each packer takes the blocks of a matrix along its last axis: `codes` holds an unsigned level for each weight, `scales`
and `minima` an integer for each group, and `units` the two float16 factors that those integers multiply.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Blocks(NamedTuple):
    codes: Tensor  # uint8 [blocks, weights]
    scales: Tensor  # int16 [blocks, groups]
    minima: Tensor  # int16 [blocks, groups]
    units: Tensor  # float16 [blocks, 2]

    @property
    def scale_unit(self) -> Tensor:
        return self.units.view(torch.uint8)[:, :2]

    @property
    def both_units(self) -> Tensor:
        return self.units.view(torch.uint8)


def bit_fields(values: Tensor, bits: int, stride: int) -> Tensor:
    """Pack the low `bits` of each value. A byte holds values `stride` apart, the first in its lowest bits."""
    fields = (values & (2**bits - 1)).to(torch.uint8).view(len(values), -1, 8 // bits, stride)
    packed: Tensor = fields[:, :, 0].clone()
    for index in range(1, 8 // bits):
        packed |= fields[:, :, index] << (bits * index)
    return packed.flatten(1)


def _six_bit_pairs(blocks: Blocks) -> Tensor:
    """Pack eight scales and eight minima into twelve bytes."""
    (scales, later_scales), (minima, later_minima) = blocks.scales.chunk(2, 1), blocks.minima.chunk(2, 1)
    parts = [
        scales | (later_scales >> 4 << 6),
        minima | (later_minima >> 4 << 6),
        (later_scales & 15) | ((later_minima & 15) << 4),
    ]
    return torch.cat(parts, 1).to(torch.uint8)


def _fifth_bits(blocks: Blocks) -> Tensor:
    return bit_fields(blocks.codes >> 4, 1, 1)


_PARTS: dict[str, Callable[[Blocks], list[Tensor]]] = {
    "Q4_0": lambda b: [b.scale_unit, bit_fields(b.codes, 4, 16)],
    "Q4_1": lambda b: [b.both_units, bit_fields(b.codes, 4, 16)],
    "Q5_0": lambda b: [b.scale_unit, _fifth_bits(b), bit_fields(b.codes, 4, 16)],
    "Q5_1": lambda b: [b.both_units, _fifth_bits(b), bit_fields(b.codes, 4, 16)],
    "Q8_0": lambda b: [b.scale_unit, b.codes + 129],  # Level -127 is code 0, and byte 129 in two's complement.
    "IQ4_NL": lambda b: [b.scale_unit, bit_fields(b.codes, 4, 16)],
    "IQ4_XS": lambda b: [
        b.scale_unit,
        bit_fields((b.scales + 32) >> 4, 2, 1),
        bit_fields(b.scales + 32, 4, 1),
        bit_fields(b.codes, 4, 16),
    ],
    "Q2_K": lambda b: [(b.scales | (b.minima << 4)).to(torch.uint8), bit_fields(b.codes, 2, 32), b.both_units],
    "Q3_K": lambda b: [
        bit_fields(b.codes >> 2, 1, 32),
        bit_fields(b.codes, 2, 32),
        bit_fields(b.scales + 32, 4, 8),
        bit_fields((b.scales + 32) >> 4, 2, 4),
        b.scale_unit,
    ],
    "Q4_K": lambda b: [b.both_units, _six_bit_pairs(b), bit_fields(b.codes, 4, 32)],
    "Q5_K": lambda b: [b.both_units, _six_bit_pairs(b), bit_fields(b.codes >> 4, 1, 32), bit_fields(b.codes, 4, 32)],
    "Q6_K": lambda b: [
        bit_fields(b.codes, 4, 64),
        bit_fields(b.codes >> 4, 2, 32),
        bit_fields(b.scales, 8, 1),
        b.scale_unit,
    ],
}


def pack(kind: str, blocks: Blocks) -> Tensor:
    """Return the blocks of this type as ggml stores them, as uint8 [blocks, bytes]."""
    return torch.cat(_PARTS[kind](blocks), 1)
