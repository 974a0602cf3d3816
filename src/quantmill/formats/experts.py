"""This module names the matrices of experts that a model holds in one tensor, as vLLM reads them: one by one."""

from collections.abc import Iterator

import torch
from torch import Tensor

_HALVES = {"gate_up_proj": ("gate_proj", "up_proj")}


def layers(name: str, count: int) -> list[str]:
    """Return the layers that stand for a tensor of this name, such as `experts.gate_up_proj`, in its rows' order."""
    parent, _, last = name.rpartition(".")
    return [f"{parent}.{index}.{half}" for index in range(count) for half in _HALVES.get(last, (last,))]


def split(name: str, matrices: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield each layer with its part of an array [experts, rows, any]."""
    names = layers(name, len(matrices))
    halves = (half for matrix in matrices for half in matrix.chunk(len(names) // len(matrices)))
    return zip(names, halves, strict=True)


def join(count: int, transposed: bool, *parts: Tensor) -> Tensor:
    """Undo `split`. A model that has its experts `transposed` holds them as [experts, columns, rows]."""
    each = len(parts) // count
    matrices = torch.cat([torch.stack(parts[half::each]) for half in range(each)], 1)
    return matrices.mT.contiguous() if transposed else matrices
