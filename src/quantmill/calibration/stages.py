"""A calibration walks the model forwards with all windows, and back with the held-out ones.

Each stage reads files and writes files, and is counted only once it is done, so a killed walk goes on where it was.
A walk can also be shared among jobs, which pass each other hidden states and gradients at the ends of their ranges.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from quantmill import files
from quantmill.calibration import gradients, memory, prediction
from quantmill.calibration.block_statistics import BlockStatistics
from quantmill.calibration.first_tokens import FirstTokenWalk, Openers
from quantmill.calibration.first_tokens import count as count_first_tokens
from quantmill.calibration.head_statistics import HeadStatistics, start_gradients
from quantmill.calibration.hessians import ActivationStatistics
from quantmill.calibration.layout import Layout
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.store import SWEEP
from quantmill.calibration.walk import GRADIENTS, HIDDEN, CalibrationWalk, batched
from quantmill.corpus.windows import held_out as held_out_windows
from quantmill.errors import QuantmillError
from quantmill.model import routing
from quantmill.model.hooks import Watcher
from quantmill.model.tokenizer import Tokenizer
from quantmill.quant import precision
from quantmill.quant.moments import Moments
from quantmill.quant.sensitivity import Sketch
from quantmill.schema import fingerprint

_Stage = Callable[[], None]

_OUTER = "outer"
_PICKLED: list[Any] = [HeadStatistics, ActivationStatistics, gradients.Gradients, Moments, Sketch]
# The name changes whenever one of these classes moves or changes its fields, so no version reads another's pickles.
_SCRATCH = "scratch-" + fingerprint([[c.__module__, c.__name__, *c.__annotations__] for c in _PICKLED])[:8]


def prepare(
    layout: Layout,
    tokenizer: Tokenizer | None,
    windows: Sequence[Sequence[int]],
    folder: Path,
    max_memory_bytes: int | None = None,
) -> "Calibration":
    """Hold out some windows, and cut all into batches that fit the limit, for a calibration into `folder`.

    The tokenizer chooses the first tokens. Without one, none are calibrated or swept.
    """
    if len(windows) < 2:
        raise QuantmillError("a calibration needs two windows, to hold one out; raise `samples`")
    model, length, scratch = layout.model, len(windows[0]), folder / _SCRATCH
    held_out = held_out_windows(len(windows), length)
    held_out_tokens = len(held_out) * length
    shapes = layout.shapes()
    count = memory.calibration_footprint(shapes, held_out_tokens, length).fit(model, max_memory_bytes)
    rest = batched(range(len(held_out), len(windows)), memory.forward_windows(shapes, count, paged=model.paged))
    batches = batched(range(len(held_out)), count) + rest
    held_out_first = [windows[i] for i in sorted(range(len(windows)), key=lambda i: i not in held_out)]
    openers = Openers.choose(tokenizer, windows, count_first_tokens(model, windows)) if tokenizer else None
    first_tokens = openers.calibrated if openers else []
    walk = CalibrationWalk(model, held_out_first, batches, scratch, skipped_tokens=len(first_tokens))
    first = FirstTokenWalk(model, first_tokens, count * length, held_out_tokens, scratch) if first_tokens else None
    return Calibration(layout, walk, len(held_out), folder, first, openers)


class Calibration:
    def __init__(
        self,
        layout: Layout,
        walk: CalibrationWalk,
        held_out_count: int,
        folder: Path,
        first: FirstTokenWalk | None = None,
        openers: Openers | None = None,
    ) -> None:
        """The first `held_out_count` windows of the walk give gradients, and the rest give Hessians."""
        self._layout, self._walk, self._first, self._openers = layout, walk, first, openers
        self._model, self._folder, self._scratch = layout.model, folder, folder / _SCRATCH
        self._held_out_count, self.held_out_tokens = held_out_count, held_out_count * walk.length
        self._held_out = [batch for batch in walk.batches if batch.start < held_out_count]
        self._rest = [batch for batch in walk.batches if batch.start >= held_out_count]

    @property
    def summary(self) -> dict[str, Any]:
        tokens = sum(map(len, self._walk.batches)) * self._walk.length
        return {"tokens": tokens, "held_out_tokens": self.held_out_tokens, "device": self._model.device}

    def run(self) -> None:
        """Measure the whole model."""
        forwards, backwards = self._block_stages(range(self._walk.depth))
        self._run_stages([self._embed, *forwards, self._head, *backwards, self._embeddings, self._sweep])

    def run_blocks(self, share: BlockRange, hidden: Path | None, gradients: Path) -> None:
        """Measure some blocks, given the hidden states that enter them and the gradients of those that leave."""
        blocks = share.blocks(self._walk.depth)
        forwards, backwards = self._block_stages(blocks)
        taking = partial(self._take, hidden, blocks.start, gradients, blocks.stop)
        self._run_stages([taking, *forwards, *backwards])

    def run_outer(self, hidden: Path, gradients: Path, shares: Sequence[Path]) -> None:
        """Gather the folders of the blocks' statistics, and measure the head and the embeddings.

        `hidden` has the states that leave the last block, and `gradients` those of the states that enter the first.
        """
        for path in (path for share in shares for path in share.glob("block-*")):
            gathered = self._folder / path.name
            gathered.unlink(missing_ok=True)
            gathered.hardlink_to(path)
        taking = partial(self._take, hidden, self._walk.depth, gradients, 0)
        self._run_stages([taking, self._head, self._embeddings, self._sweep])

    @precision.wide_products()
    def pass_forwards(self, share: BlockRange, hidden: Path | None) -> Path:
        """Return the hidden states that leave some blocks, without measuring anything."""
        walk, blocks = self._walk, share.blocks(self._walk.depth)
        self._take(hidden, blocks.start)
        for index in tqdm(blocks, "Passing forwards", unit="block"):
            with walk.holding(index):
                walk.forward(range(index, index + 1))
                self._first_forward(index)
            walk.discard(HIDDEN, index)
        return walk.path(HIDDEN, blocks.stop)

    @precision.wide_products()
    def pass_backwards(self, share: BlockRange, hidden: Path | None, gradients: Path | None) -> Path:
        """Return the gradients at the start of some blocks. Without `gradients`, return those that the head gives."""
        walk, blocks = self._walk, share.blocks(self._walk.depth)
        self._take(hidden, blocks.start, gradients, blocks.stop)
        if gradients is None:
            start_gradients(walk, _unwatched, self._held_out_count)
        for index in blocks[:-1]:
            with walk.holding(index):
                walk.forward(range(index, index + 1), batches=self._held_out)
                self._first_forward(index)
        for index in tqdm(blocks[::-1], "Passing backwards", unit="block"):
            with walk.holding(index):
                walk.backward(range(index, index + 1), _unwatched, self._held_out)
                self._first_backward(index, _unwatched)
            walk.discard(GRADIENTS, index + 1)
        return walk.path(GRADIENTS, blocks.start)

    def _take(self, hidden: Path | None, at: int, gradients: Path | None = None, gradients_at: int = 0) -> None:
        """Copy in what other jobs have passed on. The first block's hidden states come from the embeddings."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        if hidden:
            files.copy(hidden, self._walk.path(HIDDEN, at))
        else:
            self._embed()
        if gradients:
            files.copy(gradients, self._walk.path(GRADIENTS, gradients_at))

    def _block_stages(self, blocks: range) -> tuple[list[_Stage], list[_Stage]]:
        return [partial(self._forward, i) for i in blocks], [partial(self._backward, i) for i in reversed(blocks)]

    def _run_stages(self, stages: Sequence[_Stage]) -> None:
        counter = self._folder / "stages"
        done = int(counter.read_text()) if counter.exists() else 0
        if 0 < done < len(stages) and not self._scratch.exists():
            print("Calibration starts again, as its scratch files are from another version or gone", file=sys.stderr)
            done = 0
            files.write_text(counter, "0")
        elif done:
            print(f"Calibration resumes after stage {done} of {len(stages)}", file=sys.stderr)
        for other in set(self._folder.glob("scratch*")) - {self._scratch}:
            files.remove(other)
        self._scratch.mkdir(parents=True, exist_ok=True)
        for stage in tqdm(stages[done:], "Calibrating", len(stages), initial=done, unit="stage"):
            self._once_counted: list[_Stage] = []  # These delete what the stage has used up.
            with torch.no_grad(), precision.wide_products():
                stage()
            done += 1
            files.write_text(counter, str(done))
            for delete in self._once_counted:
                delete()
            memory.release()
        files.remove(self._scratch)

    def _embed(self) -> None:
        with self._walk.holding(self._walk.depth):
            self._walk.embed()
            if self._first:
                self._first.embed()

    def _first_forward(self, index: int) -> None:
        if self._first and index + 1 in self._first.reached:
            self._first.forward(range(index, index + 1))

    def _first_backward(self, index: int, watcher: Watcher) -> None:
        if self._first and index in self._first.reached:
            self._first.backward(range(index, index + 1), watcher, self._first.batches)

    def _forward(self, index: int) -> None:
        walk, inputs = self._walk, ActivationStatistics()
        with walk.holding(index) as parameters, routing.watched(self._model.module) as routed:
            watcher = inputs.watcher(self._layout.matrices(index, parameters), routed, rough=True)
            walk.forward(range(index, index + 1), watcher, unwatched=self._held_out)
            self._first_forward(index)
        inputs.check()
        self._save(f"inputs-{index}", inputs.cast(torch.bfloat16))
        self._once_counted.append(partial(walk.discard, HIDDEN, index, self._held_out_count))

    def _head(self) -> None:
        self._prediction_layer()  # It starts from the states that leave the last block, which are gone afterwards.
        outer = HeadStatistics(self.held_out_tokens)
        outer.add_head(self._walk, self._layout, self._rest, self._held_out_count)
        self._save(_OUTER, outer)
        self._once_counted.append(partial(self._walk.discard, HIDDEN, self._walk.depth))

    def _prediction_layer(self) -> None:
        found = self._layout.prediction_layer()
        if not found:
            return
        layer, layout = found
        folder = self._folder / "prediction"
        walk = prediction.PredictionCalibrationWalk(self._walk, layer, folder / _SCRATCH)
        with self._model.reading(layer.keys):
            Calibration(layout, walk, self._held_out_count, folder).run()
        prediction.adopt(folder, self._folder, self._walk.depth)
        self._once_counted.append(partial(files.remove, folder))

    def _backward(self, index: int) -> None:
        walk, held_out = self._walk, ActivationStatistics()
        part = BlockStatistics(f"block-{index}", self._layout, self._load(f"inputs-{index}"), self.held_out_tokens)
        with walk.holding(index) as parameters:
            matrices, possible = self._layout.matrices(index, parameters), self._layout.folds(walk, index, parameters)
            found = part.prepare(matrices, parameters)
            reached = [matrix for matrix in matrices if matrix.name in found]
            watcher = gradients.watcher(reached, held_out, found, rough=True)
            walk.backward(range(index, index + 1), watcher, self._held_out)
            self._first_backward(index, gradients.watcher(reached, None, found))
            part.weigh_sinks(found)
            part.balance(possible, parameters)
        part.finish(held_out, found, self._folder)
        self._once_counted += [partial(walk.discard, HIDDEN, index), partial(walk.discard, GRADIENTS, index + 1)]

    def _embeddings(self) -> None:
        outer = self._load(_OUTER)
        outer.add_embeddings(self._walk, self._layout, self._held_out, self._first)
        part = BlockStatistics(_OUTER, self._layout, outer.inputs, outer.tokens, refactorizes=True)
        part.finish(outer.held_out, outer.gradients, self._folder)

    def _sweep(self) -> None:
        """Store the reference's side of the sweep over first tokens that checks each file."""
        if self._openers:
            fragility = self._first.fragility() if self._first else {}
            batch_tokens = max(map(len, self._walk.batches)) * self._walk.length
            sweep = self._openers.sweep(self._model, fragility, batch_tokens, self._scratch / "sweep")
            sweep.save(self._folder / SWEEP)

    def _save(self, name: str, state: Any) -> None:
        with (self._scratch / name).open("wb") as file:
            torch.save(state, file)

    def _load(self, name: str) -> Any:
        self._once_counted.append((self._scratch / name).unlink)
        with torch.serialization.safe_globals(_PICKLED):
            return torch.load(self._scratch / name, self._model.device, weights_only=True)


def _unwatched(*_product: object) -> None:
    """Look at nothing."""
