"""The layer walk behind every tuned file of a model: forwards with all windows, and back with those held out of it.

Each stage reads files and writes files, and is counted only once it is done, so a killed walk goes on where it was.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.methods.tuned import folds, matching
from quantmill.methods.tuned.measuring import Part
from quantmill.methods.tuned.memory import needs
from quantmill.methods.tuned.observing import Gradients, Inputs, Observer
from quantmill.methods.tuned.outer import Outer, match_outside
from quantmill.model import memory
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.folds import TOKENS
from quantmill.model.hooks import MatmulHooks
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel
from quantmill.model.walk import Activations, LayerWalk
from quantmill.quant.grids import Grid
from quantmill.quant.moments import Moments
from quantmill.quant.sensitivity import Sketch

_HELD_OUT_EVERY = 4  # windows
_MOST_HELD_OUT_TOKENS = 32768
_OUTER = "outer"


class Calibration:
    def __init__(
        self,
        model: StreamedModel,
        tensors: Sequence[StoredTensor],
        quantized: Collection[str],
        windows: Sequence[Sequence[int]],
        grids: Mapping[str, Grid],
        folder: Path,
        max_memory_bytes: int | None = None,
    ) -> None:
        """`tensors` are those of the model's GGUF, and `quantized` names the ones to measure into `folder`."""
        if len(windows) < 2:
            raise QuantmillError("a tuned variant needs two calibration windows, to hold one out; raise `samples`")
        self._model, self._quantized, self._grids, self._folder = model, quantized, grids, folder
        self._tensors, self._scratch, self._length = tensors, folder / "scratch", len(windows[0])
        every = max(_HELD_OUT_EVERY, len(windows) * self._length // _MOST_HELD_OUT_TOKENS)
        held_out = range(1, len(windows), every)  # a corpus is ordered by source, so each gives its share
        self._windows = torch.tensor([windows[i] for i in sorted(range(len(windows)), key=lambda i: i not in held_out)])
        self._held_out_count, self.held_out_tokens = len(held_out), len(held_out) * self._length

        parts = [self._part(index) for index in range(len(model.blocks))]
        count = memory.fit(model, needs(model, parts, quantized, self.held_out_tokens), self._length, max_memory_bytes)
        self._held_out, self._rest = (
            [range(first, min(first + count, stop)) for first in range(start, stop, count)]
            for start, stop in ((0, len(held_out)), (len(held_out), len(windows)))
        )
        self._fold_tokens = min(TOKENS, self._length)
        shapes = {(len(batch), self._length) for batch in self._held_out + self._rest} | {(1, self._fold_tokens)}
        self._walk = LayerWalk(model, shapes)

    def run(self) -> None:
        depth = len(self._walk.blocks)
        stages: list[Callable[[], None]] = [
            self._embed,
            *(partial(self._forward, index) for index in range(depth)),
            self._head,
            *(partial(self._backward, index) for index in reversed(range(depth))),
            self._embeddings,
        ]
        counter = self._folder / "stages"
        self._scratch.mkdir(parents=True, exist_ok=True)
        if done := int(counter.read_text()) if counter.exists() else 0:
            print(f"Calibration resumes after stage {done} of {len(stages)}", file=sys.stderr)
        for stage in tqdm(stages[done:], "Calibrating", len(stages), initial=done, unit="stage"):
            self._spent: list[Path] = []
            with torch.no_grad():
                stage()
            files.write_text(counter, str(done := done + 1))
            for path in self._spent:
                path.unlink()
            memory.release()
        files.remove(self._scratch)

    def _embed(self) -> None:
        with self._model.holding(OUTSIDE_BLOCKS):
            self._hidden(0).write(self._walk.embed(self._tokens(batch)) for batch in self._held_out + self._rest)

    def _forward(self, index: int) -> None:
        block, hidden = self._walk.blocks[index], self._hidden(index)
        with self._model.holding(block):
            parameters = self._model.parameters(block)
            observer = Observer(matching.match(self._measured(index), parameters), rough=True)

            def outputs() -> Iterator[Tensor]:
                for batch in self._held_out:
                    yield self._walk.run(block, self._read(hidden, batch))
                for batch in self._rest:
                    with MatmulHooks(parameters, observer):
                        output = self._walk.run(block, self._read(hidden, batch))
                    yield output

            with Bfloat16Matmuls(parameters):
                self._hidden(index + 1).write(outputs())
        for name, moments in observer.inputs.moments.items():
            if not moments.diagonal.isfinite().all():
                raise QuantmillError(f"the input of {name} is not finite; check the model's weights up to there")
        self._kept("inputs", index).write(self._read(hidden, batch) for batch in self._held_out)
        self._save(f"seen-{index}", _cast(observer.inputs, torch.bfloat16))
        self._spent.append(hidden.path)

    def _head(self) -> None:
        depth = len(self._walk.blocks)
        hidden = self._hidden(depth)
        with self._outside() as held:
            outer = Outer.start(*held, (self._read(hidden, batch) for batch in self._rest), self.held_out_tokens)
            windows = (self._read(hidden, range(window, window + 1)) for window in range(self._held_out_count))
            self._kept("gradients", depth).write(outer.draw(*held, windows))
        self._save(_OUTER, outer)
        self._spent.append(hidden.path)

    def _backward(self, index: int) -> None:
        block, inputs, later = self._walk.blocks[index], self._kept("inputs", index), self._kept("gradients", index + 1)
        part = Part(f"block-{index}", _cast(self._load(f"seen-{index}"), torch.float32), self.held_out_tokens)
        with self._model.holding(block):
            parameters = self._model.parameters(block)
            matches = matching.match(self._part(index), parameters)
            few = self._read(inputs, range(1))[:, : self._fold_tokens]

            def added() -> Tensor:
                return self._walk.run(block, few) - few

            found = folds.find(added, self._model.module, parameters, self._part(index), matches, self._quantized)
            part.balance(found, parameters)
            gradients = part.prepare(matches, parameters)
            observer = Observer([match for match in matches if match.tensor.name in gradients], gradients)

            def earlier(batch: range) -> Tensor:
                with torch.enable_grad(), MatmulHooks(parameters, observer):
                    output = self._walk.run(block, leaf := self._read(inputs, batch).requires_grad_())
                return torch.autograd.grad(output, leaf, self._read(later, batch))[0]

            with Bfloat16Matmuls(parameters):
                self._kept("gradients", index).write(map(earlier, self._held_out))
            parameters.clear()
        part.finish(observer.inputs, gradients, self._grids, self._folder)
        self._spent += [inputs.path, later.path]

    def _embeddings(self) -> None:
        outer, gradients = self._load(_OUTER), self._kept("gradients", 0)
        with self._outside() as held:
            outer.add_embeddings(
                *held, ((self._tokens(batch), self._read(gradients, batch)) for batch in self._held_out)
            )
        Part(_OUTER, outer.seen, outer.tokens).finish(outer.held_out, outer.gradients, self._grids, self._folder)

    @contextmanager
    def _outside(self) -> Iterator[tuple[LayerWalk, list[matching.Match], dict[str, Tensor]]]:
        with self._model.holding(OUTSIDE_BLOCKS):
            parameters = self._model.parameters(OUTSIDE_BLOCKS)
            yield self._walk, match_outside(self._walk, self._measured(None), parameters), parameters
            parameters.clear()

    def _part(self, index: int | None) -> list[StoredTensor]:
        """The tensors of a block, or those outside the blocks."""
        if index is None:
            return [tensor for tensor in self._tensors if not tensor.name.startswith("blk.")]
        return [tensor for tensor in self._tensors if tensor.name.startswith(f"blk.{index}.")]

    def _measured(self, index: int | None) -> list[StoredTensor]:
        return [tensor for tensor in self._part(index) if tensor.name in self._quantized]

    def _tokens(self, batch: range) -> Tensor:
        return self._windows[batch.start : batch.stop].to(self._model.device)

    def _hidden(self, index: int) -> Activations:
        return Activations(self._scratch / f"hidden-{index}", len(self._windows))

    def _kept(self, what: str, index: int) -> Activations:
        return Activations(self._scratch / f"{what}-{index}", self._held_out_count)

    def _read(self, activations: Activations, batch: range) -> Tensor:
        return activations.read(batch, self._length, self._model.device)

    def _save(self, name: str, state: Any) -> None:
        with (self._scratch / name).open("wb") as file:
            torch.save(state, file)

    def _load(self, name: str) -> Any:
        self._spent.append(self._scratch / name)
        with torch.serialization.safe_globals([Outer, Inputs, Gradients, Moments, Sketch]):
            return torch.load(self._scratch / name, self._model.device, weights_only=True)


def _cast(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return Inputs(inputs.owners, {name: moments.cast(dtype) for name, moments in inputs.moments.items()})
