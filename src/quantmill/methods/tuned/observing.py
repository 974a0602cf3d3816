"""Gathering the statistics of one part of the model while it runs."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from quantmill.methods.tuned.matching import Match
from quantmill.model.stored import StoredTensor
from quantmill.quant.moments import Moments, pools
from quantmill.quant.sensitivity import Sketch


def pools_experts(tensor: StoredTensor) -> bool:
    return "ffn_down" not in tensor.name and pools(tensor.matrices, tensor.columns)


def compensates_rows(tensor: StoredTensor, tokens: int) -> bool:
    """The gradients of gates and up projections are too nearly independent to be worth their size."""
    wanted = tensor.name.startswith("blk.") and ".ffn_gate" not in tensor.name and ".ffn_up" not in tensor.name
    return wanted and 64 <= tensor.rows <= tokens // 2


@dataclass
class Inputs:
    """What entered some tensors. Those that read the same input share the moments of the first, their owner."""

    owners: dict[str, str] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)


@dataclass
class Gradients:
    """What left one tensor."""

    sketch: Sketch
    scales: Tensor  # [matrices, columns]: what a fold multiplies the columns by
    halves: list[Moments]  # empty unless rows are to make up for each other
    energy: Tensor  # the loss, were every weight off by the same small amount

    @staticmethod
    def empty(tensor: StoredTensor, weights: Tensor, scales: Tensor, tokens: int) -> "Gradients":
        sizes = torch.stack(
            [
                torch.cat([(rows * scale).norm(dim=1) for rows in matrix.split(4096)])
                for matrix, scale in zip(weights, scales, strict=True)
            ]
        )
        sample = weights[:, Sketch.trial_rows(tensor.matrices, tensor.rows)] * scales[:, None]
        halves = [Moments.empty(1, tensor.rows, weights.device) for _ in range(2 * compensates_rows(tensor, tokens))]
        return Gradients(Sketch.empty(sample, sizes), scales, halves, weights.new_zeros(()))


class Observer:
    """A `Watcher` for the products of these tensors. It listens for gradients only where it has a place for them."""

    def __init__(
        self, matches: Sequence[Match], gradients: Mapping[str, Gradients] | None = None, *, rough: bool = False
    ) -> None:
        """`rough` moments are good enough where they will be stored in bfloat16."""
        self.inputs, self._rough = Inputs(), rough
        self._gradients = gradients or {}
        self._matches: dict[str, list[Match]] = {}
        for match in matches:
            self._matches.setdefault(match.parameter, []).append(match)
        # An input, the matrix that it went into, and its owner. The input's graph holds this observer, by its hooks,
        # and the garbage collector cannot see through it.
        self._last: tuple[weakref.ref[Tensor], int, str] | None = None

    def __call__(self, parameter: str, matrix: int, inputs: Tensor) -> Callable[[Tensor], None] | None:
        if not inputs.is_floating_point() or parameter not in self._matches:
            return None
        vectors = inputs.detach().reshape(-1, inputs.shape[-1])
        for match in self._matches[parameter]:
            tensor, plain = match.tensor, isinstance(match.columns, slice)
            if plain and self._last and self._last[0]() is inputs and self._last[1] == matrix:
                self.inputs.owners.setdefault(tensor.name, self._last[2])
            if self.inputs.owners.setdefault(tensor.name, tensor.name) == tensor.name:
                if tensor.name not in self.inputs.moments:
                    empty = Moments.empty(tensor.matrices, tensor.columns, inputs.device, pooled=pools_experts(tensor))
                    self.inputs.moments[tensor.name] = empty
                self.inputs.moments[tensor.name].add(vectors[:, match.columns], matrix, rough=self._rough)
                self._last = (weakref.ref(inputs), matrix, tensor.name) if plain else None
        return partial(self._listen, parameter, matrix, vectors) if self._gradients else None

    def _listen(self, parameter: str, matrix: int, vectors: Tensor, gradient: Tensor) -> None:
        for match in self._matches[parameter]:
            if found := self._gradients.get(match.tensor.name):
                own = gradient.reshape(len(vectors), -1)[:, match.rows]
                found.sketch.add(vectors[:, match.columns], own, matrix)
                found.energy += (own.norm(dim=1) * vectors.norm(dim=1)).square().sum()
                for moments, half in zip(found.halves, own.tensor_split(2), strict=False):
                    moments.add(half)
