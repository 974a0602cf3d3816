"""A walk passes calibration windows forwards through a model's blocks, and their gradients backwards."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor

from quantmill.calibration import memory
from quantmill.errors import QuantmillError
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.hooks import MatmulHooks, Watcher
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel
from quantmill.model.walk import LayerWalk, ReachedError

HIDDEN, GRADIENTS = "hidden", "gradients"

_FOLD_TRIAL_TOKENS = 32


def batched(windows: range, count: int) -> list[range]:
    """Cut a range of windows into batches of at most `count`."""
    return [windows[first : first + count] for first in range(0, len(windows), count)]


class CalibrationWalk:
    """This runs the unquantized model one block at a time. Blocks are numbered from 0, and the head has `depth`.

    The hidden states that enter each block, and their gradients, lie in `scratch` in bfloat16. Nothing else passes
    from block to block, so another process can go on with the next range of blocks. Each file starts with room for
    `skipped_tokens`, which belong to another walk.
    """

    def __init__(
        self,
        model: StreamedModel,
        windows: Sequence[Sequence[int]],
        batches: Sequence[range],
        scratch: Path,
        layers: LayerWalk | None = None,
        skipped_tokens: int = 0,
    ) -> None:
        self.model, self.batches, self._scratch = model, batches, scratch
        self._windows, self.length = torch.tensor(windows), len(windows[0])
        shapes = {(len(batch), self.length) for batch in batches} | {(1, min(_FOLD_TRIAL_TOKENS, self.length))}
        self.layers = layers or LayerWalk(model, shapes)
        self.parts, self.depth = [*self.layers.blocks, OUTSIDE_BLOCKS], len(self.layers.blocks)
        self._window_bytes = 2 * self.length * self.layers.width
        self._skipped_bytes = 2 * skipped_tokens * self.layers.width
        memory.reuse()

    @contextmanager
    def holding(self, index: int) -> Iterator[dict[str, Tensor]]:
        """Yield the parameters of a block, or of the embeddings and the head, and free them afterwards."""
        with torch.no_grad(), self.model.holding(self.parts[index]):
            parameters = self.model.parameters(self.parts[index])
            yield parameters
            parameters.clear()
        memory.release()

    def embed(self) -> None:
        """Write the hidden states that enter the first block."""
        with self.holding(self.depth):
            for batch in self.batches:
                self.write(HIDDEN, 0, batch, self.layers.embed(self.tokens(batch)))

    def forward(
        self,
        blocks: range,
        watcher: Watcher | None = None,
        unwatched: Sequence[range] = (),
        batches: Sequence[range] | None = None,
    ) -> None:
        """Run the batches, by default all, through these blocks, and write the hidden states that leave each."""
        for index in blocks:
            with self.holding(index) as parameters, Bfloat16Matmuls(parameters):
                for batch in batches or self.batches:
                    with MatmulHooks(parameters, watcher) if watcher and batch not in unwatched else nullcontext():
                        output = self.run(index, self.read(HIDDEN, index, batch))
                    self.write(HIDDEN, index + 1, batch, output)

    def observe(self, index: int, watcher: Watcher, batches: Sequence[range]) -> None:
        """Show the watcher the inputs of one block's matrices or of the head. No output is written."""

        def watch(parameter: str, matrix: int, inputs: Tensor) -> None:
            watcher(parameter, matrix, inputs)
            if inputs.is_floating_point() and parameters[parameter] is self.model.head_weights:
                raise ReachedError  # The logits would be costly, and are not needed.

        with self.holding(index) as parameters, Bfloat16Matmuls(parameters if index < self.depth else {}):
            for batch in batches:
                with MatmulHooks(parameters, watch), suppress(ReachedError):
                    hidden = self.read(HIDDEN, index, batch)
                    self.run(index, hidden if index < self.depth else hidden.flatten(0, 1)[None, self.text(batch)])

    def backward_from_logits(
        self,
        draw: Callable[[Tensor], Tensor],
        watcher: Watcher,
        batches: Sequence[range],
        unscored: int = 0,
    ) -> None:
        """Write the gradients of the last hidden states. `draw` gives those of logits [tokens, vocabulary].

        They are zero at the first `unscored` positions of each window.
        """
        with self.holding(self.depth) as parameters:
            for batch in batches:
                gradients, hidden, text = [], self.read(HIDDEN, self.depth, batch).flatten(0, 1), self.text(batch)
                for some in hidden[text].split(memory.LOGIT_TOKENS):
                    leaf = some[None].clone().requires_grad_()
                    with torch.enable_grad(), MatmulHooks(parameters, watcher):
                        logits = self.layers.logits(leaf)
                    gradients += torch.autograd.grad(logits, leaf, draw(logits[0])[None])
                hidden.zero_()[text] = torch.cat(gradients, 1)[0]
                hidden.view(len(batch), self.length, -1)[:, :unscored] = 0
                self.write(GRADIENTS, self.depth, batch, hidden)

    def text(self, batch: range) -> Tensor | slice:
        """Select the batch's tokens of text. Nothing is ever drawn from the logits of an image's tokens."""
        return slice(None) if self.model.images is None else self.tokens(batch).flatten() >= 0

    def backward(self, blocks: range, watcher: Watcher, batches: Sequence[range]) -> None:
        """Pass the gradients of these batches back through these blocks, the last block first."""
        for index in reversed(blocks):
            with self.holding(index) as parameters, Bfloat16Matmuls(parameters):
                for batch in batches:
                    leaf = self.read(HIDDEN, index, batch).requires_grad_()
                    with torch.enable_grad(), MatmulHooks(parameters, watcher):
                        output = self.run(index, leaf)
                    (gradient,) = torch.autograd.grad(output, leaf, self.leaving_gradients(index, batch, output))
                    self.write(GRADIENTS, index, batch, gradient)

    def leaving_gradients(self, index: int, batch: range, output: Tensor) -> Tensor:
        """Return the gradients of a block's output."""
        return self.read(GRADIENTS, index + 1, batch)

    def residual(self, index: int) -> Tensor:
        """Return what a block, which the caller holds, adds to the hidden states of a few tokens."""
        few = self.read(HIDDEN, index, range(1))[:, :_FOLD_TRIAL_TOKENS]
        return self.run(index, few) - few

    def tokens(self, batch: range) -> Tensor:
        return self._windows[batch.start : batch.stop].to(self.model.device)

    def path(self, kind: str, index: int) -> Path:
        """Return the file of the hidden states that enter a block, or of their gradients."""
        return self._scratch / f"{kind}-{index}"

    def read(self, kind: str, index: int, batch: range) -> Tensor:
        """Return the hidden states that enter a block, or their gradients, as [windows, tokens, width]."""
        data = bytearray(len(batch) * self._window_bytes)
        with self.path(kind, index).open("rb") as file:
            file.seek(self._offset(batch.start))
            if file.readinto(data) != len(data):
                raise QuantmillError(f"{file.name} is cut short; delete {self._scratch} and run again")
        values = torch.frombuffer(data, dtype=torch.bfloat16).view(len(batch), self.length, -1)
        return values.to(self.model.device).float()

    def discard(self, kind: str, index: int, kept_windows: int = 0) -> None:
        """Free the disk that a block's hidden states or gradients take, but for those of the first windows."""
        os.truncate(self.path(kind, index), self._offset(kept_windows) if kept_windows else 0)

    def run(self, index: int, hidden: Tensor) -> Tensor:
        return self.layers.run(self.parts[index], hidden) if index < self.depth else self.layers.logits(hidden)

    def write(self, kind: str, index: int, batch: range, values: Tensor) -> None:
        path = self.path(kind, index)
        path.touch()
        with path.open("r+b") as file:
            file.seek(self._offset(batch.start))
            file.write(values.detach().bfloat16().contiguous().cpu().view(torch.uint8).numpy().data)

    def _offset(self, window: int) -> int:
        return self._skipped_bytes + window * self._window_bytes
