"""With `effort: high`, the gains of a rounded model are tuned against the original's logits.

Each step walks some windows forwards and backwards through the rounded model, and holds one block at a time.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from quantmill.calibration.memory import LOGIT_TOKENS
from quantmill.calibration.walk import GRADIENTS, HIDDEN, CalibrationWalk, batched
from quantmill.methods.tuned.gains import Gains
from quantmill.methods.tuned.memory import CHECKED_EVERY, DISTILLING_STEPS
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.streamed import StreamedModel

_RATE = 0.01  # A step changes a gain by at most about this, times the root of the rounded model's KLD.
_MOMENTUM = 0.8


class Distiller:
    def __init__(
        self,
        original: CalibrationWalk,
        rounded: StreamedModel,
        windows: Sequence[Sequence[int]],
        gains: Gains,
        scratch: Path,
    ) -> None:
        """`original` has walked these windows to its head."""
        self._original, self._gains = original, gains
        # A corpus is ordered by source, and each step should see all of them.
        self._order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0)).tolist()
        checked, together = math.ceil(len(windows) / CHECKED_EVERY), len(original.batches[0])
        steps = batched(range(checked, len(windows)), math.ceil((len(windows) - checked) / DISTILLING_STEPS))
        self._checked, *self._steps = (batched(own, together) for own in [range(checked), *steps])
        batches = [batch for own in [self._checked, *self._steps] for batch in own]
        scratch.mkdir()
        self._walk = CalibrationWalk(rounded, [windows[index] for index in self._order], batches, scratch)

    def run(self, advance: Callable[[float], object]) -> tuple[float, float]:
        """Tune the gains. Return the KLD of the windows that the steps leave out, before and after.

        `advance` is told each share of the work that gets done.
        """
        self._walk.embed()
        before, changes = self._pass(self._checked, learn=False), self._gains.changes
        means, squares = ({name: torch.zeros_like(own) for name, own in changes.items()} for _ in range(2))
        for index, batches in enumerate(self._steps):
            self._pass(batches, learn=True)
            rate = _RATE * math.sqrt(before) * (1 - index / len(self._steps))
            for name, change in changes.items():
                if change.grad is not None:  # This is Adam, with the plain mean of the squares.
                    gradient, change.grad = change.grad * self._gains.tunable[name], None
                    means[name].lerp_(gradient, 1 - _MOMENTUM)
                    squares[name].lerp_(gradient.square(), 1 / (index + 1))
                    change.data.addcdiv_(means[name], squares[name].sqrt().clamp_(min=1e-20), value=-rate)
            advance(1 / (len(self._steps) + 1))  # The last check takes about as long as a step.
        return before, self._pass(self._checked, learn=False)

    def _pass(self, batches: Sequence[range], *, learn: bool) -> float:
        """Return the KLD of these windows. With `learn`, give the gains their gradients too."""
        walk = self._walk
        for index in range(walk.depth):
            with walk.holding(index) as parameters, self._gains.applied(parameters):
                for batch in batches:
                    walk.write(HIDDEN, index + 1, batch, walk.run(index, walk.read(HIDDEN, index, batch)))
        kld = self._head(batches, learn=learn)
        for index in reversed(range(walk.depth)):
            if learn:
                with walk.holding(index) as parameters, self._gains.applied(parameters), torch.enable_grad():
                    for batch in batches:
                        output = walk.run(index, leaf := walk.read(HIDDEN, index, batch).requires_grad_())
                        torch.autograd.backward(output, walk.read(GRADIENTS, index + 1, batch))
                        walk.write(GRADIENTS, index, batch, _gradient(leaf))
                walk.discard(GRADIENTS, index + 1)
            walk.discard(HIDDEN, index + 1)
        return kld

    def _head(self, batches: Sequence[range], *, learn: bool) -> float:
        walk, original, klds = self._walk, self._original, []
        with (
            original.holding(original.depth) as theirs,
            Bfloat16Matmuls(theirs),
            walk.holding(walk.depth) as ours,
            self._gains.applied(ours),
        ):
            for batch in batches:
                windows = (range(self._order[index], self._order[index] + 1) for index in batch)
                wanted = torch.cat([original.read(HIDDEN, original.depth, window) for window in windows]).flatten(0, 1)
                hidden, text = walk.read(HIDDEN, walk.depth, batch).flatten(0, 1), walk.text(batch)
                gradients = []
                for aim, own in zip(wanted[text].split(LOGIT_TOKENS), hidden[text].split(LOGIT_TOKENS), strict=True):
                    expected = original.layers.logits(aim[None]).log_softmax(-1)
                    with torch.set_grad_enabled(learn):
                        logits = walk.layers.logits(leaf := own[None].clone().requires_grad_())
                    found, chances = logits.detach().log_softmax(-1), _chances(expected)
                    klds.append((chances * (expected - found)).sum(-1)[0])
                    if learn:
                        torch.autograd.backward(logits, _chances(found) - chances)
                        gradients.append(_gradient(leaf)[0])
                if learn:
                    hidden.zero_()[text] = torch.cat(gradients)
                    walk.write(GRADIENTS, walk.depth, batch, hidden)
        return max(0.0, float(torch.cat(klds).mean()))


def _chances(logarithms: Tensor) -> Tensor:
    return logarithms.clamp(min=-30).exp_()  # Subnormal numbers would make a CPU crawl.


def _gradient(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
