"""This module finds the inputs of a matrix that belong to attention sinks, and how much they deserve to count.

A sink is a token that all later ones attend to, such as the first of a text. It is one token in hundreds, yet it can
give most of the loss of a value projection, or of the down projection that makes its massive activations. Unlike other
costly tokens, it has nearly the same input in every window, so a rounding that spares it does so on other text too.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_TOKENS_PER_CANDIDATE = 128
_LIKENESS_POWER = 8  # Two inputs vouch for each other by this power of their cosine.
_LEAST_SHARE, _MOST_SHARE = 1e-3, 100


class Sinks(NamedTuple):
    vectors: Tensor  # The squared length of each is its loss over that of all ordinary tokens, [sinks, columns].
    matrices: Tensor  # Each sink enters this one of the tensor's matrices.

    @property
    def share(self) -> float:
        return float(self.vectors.square().sum())


@dataclass
class Candidates:
    """This keeps the inputs of the tokens at which an error in a tensor costs most."""

    costs: Tensor
    vectors: Tensor
    matrices: Tensor

    @staticmethod
    def empty(tokens: int, columns: int, device: torch.device) -> "Candidates":
        costs = torch.zeros(max(2, tokens // _TOKENS_PER_CANDIDATE), device=device)
        return Candidates(costs, costs.new_zeros(len(costs), columns), costs.long())

    def add(self, vectors: Tensor, costs: Tensor, matrix: int) -> None:
        costs, tokens = costs.topk(min(len(costs), len(self.costs)))
        self.costs, kept = torch.cat([self.costs, costs]).topk(len(self.costs))
        self.vectors = torch.cat([self.vectors, vectors[tokens]])[kept]
        self.matrices = torch.cat([self.matrices, torch.full_like(tokens, matrix)])[kept]

    def sinks(self, total: Tensor) -> Sinks:
        """Return the candidates, each with no more cost than others like it have. `total` is the cost of all tokens."""
        units = functional.normalize(self.vectors, dim=1)
        likeness = (units @ units.T).pow_(_LIKENESS_POWER) * (self.matrices[:, None] == self.matrices)
        costs = torch.minimum(self.costs, likeness.fill_diagonal_(0) @ self.costs)
        shares = costs / torch.maximum(total - costs.sum(), total / _MOST_SHARE)
        kept = shares > _LEAST_SHARE
        return Sinks(units[kept] * shares[kept, None].sqrt(), self.matrices[kept])
