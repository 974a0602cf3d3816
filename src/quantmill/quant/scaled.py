"""A stored GGUF tensor is taken apart into integer levels and float16 scales, so that the scales can be trained.

Every type decodes a weight as `unit * multiple * level - minimum_unit * minimum`. A block has the two units, and each
group of 16 weights within it has the two integers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.config.gguf_types import TWO_BIT_TYPE
from quantmill.quant import two_bit

GROUP = 16

# A block of each type has its float16 units in this range of bytes. IQ1_M spreads its one unit over nibbles.
_UNIT_BYTES = dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(4)) | {
    "Q2_K": slice(-4, None),
    "Q3_K": slice(-2, None),
    "Q6_K": slice(-2, None),
    "IQ1_M": slice(-8, None),
}
_LARGEST_HALF = 65504.0
_WHOLE = 8.0  # With this unit, every type decodes to integers.


class Unpacked(NamedTuple):
    """These are some rows of a quantized tensor."""

    levels: Tensor  # This is int8 [rows, blocks, groups, GROUP].
    multiples: Tensor  # This is float16 [rows, blocks, groups, units], with the minima negated in the second place.
    units: Tensor  # This is float32 [rows, blocks, 1, units], with a second unit for the types that have minima.


def block_size(kind: str) -> int:
    """Return the number of weights in a block of this type."""
    import gguf

    if kind == TWO_BIT_TYPE:
        return two_bit.BLOCK
    return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0])


def decode(kind: str, blocks: Tensor) -> Tensor:
    """Return the values [rows, columns] of rows that are stored as uint8 [rows, blocks, bytes]."""
    import gguf

    if kind == TWO_BIT_TYPE:
        return two_bit.decode(blocks)
    return torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[kind]))


def unpack(kind: str, blocks: Tensor) -> Unpacked:
    """Take rows apart that are stored as uint8 [rows, blocks, bytes].

    The gguf package decodes them with one unit at a time, so no type's layout of codes is repeated here.
    """
    units = units_of(kind, blocks)

    def decoded(probe: Tensor) -> Tensor:
        return decode(kind, with_units(kind, blocks, probe.expand_as(units))).view(*blocks.shape[:2], -1, GROUP)

    probes = _WHOLE * torch.eye(units.shape[2])
    products = divisors = decoded(probes[0]).int()
    while divisors.shape[3] > 1:
        divisors = torch.gcd(*divisors.chunk(2, 3))
    divisors = divisors.clamp(min=1)
    divisors *= 1 - 2 * (products.amax(3, keepdim=True) >= 128 * divisors)  # Level 128 would not fit in a byte.
    multiples = torch.cat([divisors, *(decoded(probe)[..., :1] for probe in probes[1:])], 3) / _WHOLE
    return Unpacked((products // divisors).to(torch.int8), multiples.half(), units[:, :, None])


def units_of(kind: str, blocks: Tensor) -> Tensor:
    """Return the float16 units of blocks [rows, blocks, bytes], as float32 [rows, blocks, units]."""
    words = _words(kind, blocks)
    if kind == "IQ1_M":
        words = ((words >> 12 & 15) << _nibbles()).sum(2, keepdim=True).short()
    return words.view(torch.float16).float()


def with_units(kind: str, blocks: Tensor, units: Tensor) -> Tensor:
    """Return a copy of the blocks that has these units, and the same codes."""
    words = units.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().contiguous().view(torch.int16)
    if kind == "IQ1_M":
        words = _words(kind, blocks) & 0xFFF | words >> _nibbles() << 12
    changed = blocks.clone()
    changed[:, :, _UNIT_BYTES.get(kind, slice(2))] = words.view(torch.uint8)
    return changed


def _words(kind: str, blocks: Tensor) -> Tensor:
    return blocks[:, :, _UNIT_BYTES.get(kind, slice(2))].contiguous().view(torch.int16)


def _nibbles() -> Tensor:
    return torch.arange(0, 16, 4, dtype=torch.int16)
