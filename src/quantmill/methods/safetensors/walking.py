"""Calibration windows on their way through the blocks of a model."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from quantmill.methods.safetensors.seen import ActivationStatistics, pools_experts
from quantmill.model import folds, memory
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.hooks import MatmulHooks
from quantmill.model.matrices import Matrix
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel
from quantmill.model.walk import Activations, LayerWalk, ReachedError


def needs(model: StreamedModel, matrices: Sequence[Matrix], *, correlations: bool) -> memory.Needs:
    """A part's weights and their bfloat16 copy, its Hessians, and the copies that rounding makes of one matrix."""
    active, fixed, widest = memory.active_experts(model), {}, 0
    for part in [*model.decoder_blocks, OUTSIDE_BLOCKS]:
        own = [matrix for matrix in matrices if matrix.part == part]
        squares = [(1 if pools_experts(matrix) else matrix.shape[0]) * matrix.shape[2] ** 2 for matrix in own]
        largest = max((matrix.shape[2] ** 2 for matrix in own), default=0)
        copies = max((2 * matrix.elements + 24 * matrix.shape[1] * matrix.shape[2] for matrix in own), default=0)
        fixed[part] = 3 * model.size_bytes(part) // 2 + copies + correlations * (3 * sum(squares) + 12 * largest)
        widest = max(widest, sum(min(active, m.shape[0]) * sum(m.shape[1:]) for m in own) * bool(part))
    outer_bytes = fixed.pop(OUTSIDE_BLOCKS) + max(map(model.size_bytes, fixed))
    return memory.Needs(outer_bytes, max(fixed.values()), 12 * widest)


class Walk:
    """Each block is shown the hidden states of the unquantized model, so one pass serves it and the next."""

    def __init__(self, model: StreamedModel, windows: Sequence[Sequence[int]], count: int, scratch: Path) -> None:
        """`count` windows make a batch."""
        self.model, self._scratch, self.length = model, scratch, len(windows[0])
        self.batches = [range(first, min(first + count, len(windows))) for first in range(0, len(windows), count)]
        self._few = min(folds.TOKENS, self.length)
        self.layers = LayerWalk(model, {(len(batch), self.length) for batch in self.batches} | {(1, self._few)})
        tokens = torch.tensor(windows, device=model.device)
        with torch.no_grad(), model.holding(OUTSIDE_BLOCKS):
            self.stored("hidden", 0).write(self.layers.embed(tokens[b.start : b.stop]) for b in self.batches)

    def stored(self, what: str, index: int) -> Activations:
        return Activations(self._scratch / f"{what}-{index}", self.batches[-1].stop)

    def read(self, what: str, index: int, batch: range) -> Tensor:
        return self.stored(what, index).read(batch, self.length, self.model.device)

    def index(self, part: str) -> int:
        return self.layers.blocks.index(part) if part else len(self.layers.blocks)

    def observe(self, part: str, seen: ActivationStatistics, only: Sequence[range] = ()) -> None:
        """The part is held. Unless `only` some batches are run, a block leaves its outputs for the next."""
        parameters, index = self.model.parameters(part), self.index(part)

        def head(name: str, matrix: int, inputs: Tensor) -> None:
            seen(name, matrix, inputs)
            if name in seen.owners:
                raise ReachedError

        def outputs() -> Iterator[Tensor]:
            for batch in only or self.batches:
                with MatmulHooks(parameters, seen if part else head), suppress(ReachedError):
                    hidden = self.read("hidden", index, batch)
                    hidden = self.layers.run(part, hidden) if part else self.layers.logits(hidden)
                yield hidden

        with Bfloat16Matmuls(parameters):
            if part and not only:
                self.stored("hidden", index + 1).write(outputs())
            else:
                deque(outputs(), maxlen=0)
        seen.check()

    def added(self, block: str) -> Tensor:
        """What the block adds to a few hidden states."""
        few = self.read("hidden", self.index(block), range(1))[:, : self._few]
        return self.layers.run(block, few) - few

    def forget(self, part: str) -> None:
        self.stored("hidden", self.index(part)).path.unlink()
