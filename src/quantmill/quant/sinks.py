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

TOKENS_PER_CANDIDATE = 128
_LIKENESS_POWER = 8  # Two inputs vouch for each other by this power of their cosine.
_LEAST_SHARE, _MOST_SHARE = 1e-3, 100
FIRST_CANDIDATES = 512
_MOST_FIRST_SHARE = 0.1  # More than this would hardly spare a first token further.
_MOST_BULK_SHARE = (
    0.25  # Typical first tokens get this much together, so that they drown neither text nor fragile ones.
)
_LEAST_FIRST_WEIGHT = 0.03  # A first token is dropped if its share is below this much of an average column's.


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
    def empty(count: int, columns: int, device: torch.device) -> "Candidates":
        costs = torch.zeros(max(2, count), device=device)
        return Candidates(costs, costs.new_zeros(len(costs), columns), costs.long())

    def add(self, vectors: Tensor, costs: Tensor, matrix: int) -> None:
        costs, tokens = costs.topk(min(len(costs), len(self.costs)))
        self.costs, kept = torch.cat([self.costs, costs]).topk(len(self.costs))
        self.vectors = torch.cat([self.vectors, vectors[tokens]])[kept]
        self.matrices = torch.cat([self.matrices, torch.full_like(tokens, matrix)])[kept]

    def sinks(self, total: Tensor, first: "Candidates") -> Sinks:
        """Return the candidates, each with no more cost than others like it have, and the costly `first` tokens.

        `total` is the cost of all tokens of the text. A first token needs no others like it, as it always recurs alike.
        """
        units = functional.normalize(self.vectors, dim=1)
        likeness = (units @ units.T).pow_(_LIKENESS_POWER) * (self.matrices[:, None] == self.matrices)
        costs = torch.minimum(self.costs, likeness.fill_diagonal_(0) @ self.costs)
        ordinary = torch.maximum(total - costs.sum(), total / _MOST_SHARE)
        shares, first_shares = costs / ordinary, first.costs / ordinary
        first_shares /= (first_shares.median() * len(first_shares) / _MOST_BULK_SHARE).clamp(min=1)
        first_shares.clamp_(max=_MOST_FIRST_SHARE)
        kept = torch.cat([shares > _LEAST_SHARE, first_shares > _LEAST_FIRST_WEIGHT / units.shape[1]])
        units = torch.cat([units, functional.normalize(first.vectors, dim=1)])
        vectors = units * torch.cat([shares, first_shares])[:, None].sqrt()
        return Sinks(vectors[kept], torch.cat([self.matrices, first.matrices])[kept])
