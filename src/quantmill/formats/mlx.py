"""This module packs and unpacks the tensors of MLX's affine format, in which a weight is code * scale + bias."""

from collections.abc import Iterator

import torch
from torch import Tensor

from quantmill.formats.mlx_families import Family

PARTS = ("weight", "scales", "biases")
EXACT = ("e_score_correction_bias", "A_log")  # mlx-lm computes with these tensors in float32.

_RUN = 8  # This many codes fill a whole number of bytes, whatever their width.


def _spans(bits: int) -> Iterator[tuple[int, int, int]]:
    """Yield each code of a run with each byte that holds some of it, and the place of its lowest bit in that byte."""
    for code in range(_RUN):
        for byte in range(code * bits // 8, (code * bits + bits - 1) // 8 + 1):
            yield code, byte, code * bits - 8 * byte


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack each row of uint8 codes into a stream of uint32, the first code in the lowest bits."""
    runs = codes.cpu().unflatten(-1, (-1, _RUN))
    packed: Tensor = runs.new_zeros(*runs.shape[:-1], bits)
    for code, byte, shift in _spans(bits):
        packed[..., byte] |= runs[..., code] << shift if shift >= 0 else runs[..., code] >> -shift
    return packed.flatten(-2).view(torch.uint32)


def unpack(bits: int, weight: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    """Return the weights of a quantized layer in float32."""
    packed = weight.view(torch.uint8).unflatten(-1, (-1, bits))
    runs = packed.new_zeros(*packed.shape[:-1], _RUN)
    for code, byte, shift in _spans(bits):
        runs[..., code] |= packed[..., byte] >> shift if shift >= 0 else packed[..., byte] << -shift
    codes: Tensor = runs.bitwise_and_(2**bits - 1).view(*scales.shape, -1).float()
    return codes.mul_(scales[..., None]).add_(biases[..., None]).flatten(-2)


def to_stored(family: Family, name: str, values: Tensor) -> Tensor:
    """Return an unquantized tensor as mlx-lm holds it."""
    return values.mT if name.endswith("conv1d.weight") else values + 1 if name.endswith(family.shifted) else values


def from_stored(family: Family, name: str, *parts: Tensor) -> Tensor:
    """Join the layers that store a tensor, and undo `to_stored`."""
    values = torch.cat(parts, -2) if parts[1:] else parts[0]
    if name.endswith("conv1d.weight"):
        return values.mT.contiguous()
    return values.float() - 1 if name.endswith(family.shifted) else values
