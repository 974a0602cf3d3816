"""This module lists what differs between the versions of the tuned method. A project's lock says which it uses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from torch import Tensor

from quantmill.quant import sensitivity, solver
from quantmill.quant.codebooks import CODEBOOK_GRIDS
from quantmill.quant.factor import Factor
from quantmill.quant.grids import GRIDS, Grid
from quantmill.quant.replay import Replayer
from quantmill.quant.wavefront import Wavefront


class Solver(Protocol):
    def solve(self, weights: Tensor, grid: Grid, outputs: Factor | None = None) -> solver.Solution: ...


class Version(NamedTuple):
    number: int
    grids: Mapping[str, Grid]
    solver: Callable[[Factor, Replayer], Solver]
    predict: Callable[[Sequence[sensitivity.Trial], Mapping[str, Grid], int], list[dict[str, sensitivity.Losses]]]

    @property
    def refactorizes(self) -> bool:
        """Say whether the held-out tokens join the Hessians of the blocks afterwards, which takes a second factor."""
        return self.number == 1

    @property
    def weighs_sinks(self) -> bool:
        """Say whether attention sinks count in Hessians and folds by their gradients, which must then come first."""
        return self.number > 1

    @property
    def unscored(self) -> int:
        """Return how many positions at the start of a window give no gradients.

        The first token carries massive activations, which a late block cancels again. Its logits are so sensitive that
        they would claim that block's bits, although no answer is ever drawn from them.
        """
        return 0 if self.number == 1 else 1


CURRENT = Version(2, {**GRIDS, **CODEBOOK_GRIDS}, Wavefront, sensitivity.estimate)
# `effort: high` tries more scales for each group of a codebook type.
THOROUGH = CURRENT._replace(grids=GRIDS | {kind: replace(own, tries=7) for kind, own in CODEBOOK_GRIDS.items()})


def first(encoders: Mapping[str, Grid]) -> Version:
    """Return version 1, which rounds to the codebook types with these encoders of ggml's."""
    return Version(1, GRIDS | dict(encoders), lambda inputs, _: solver.GPTQ(inputs), sensitivity.predict)
