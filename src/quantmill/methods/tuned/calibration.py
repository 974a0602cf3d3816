"""This module calibrates a model for all its tuned files: forwards with all windows, and back with the held-out ones.

Each stage reads files and writes files, and is counted only once it is done, so a killed walk goes on where it was.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.methods.calibration.folds import search
from quantmill.methods.calibration.memory import release, shapes_of
from quantmill.methods.calibration.statistics import ActivationStatistics
from quantmill.methods.calibration.walk import GRADIENTS, HIDDEN, CalibrationWalk, batched
from quantmill.methods.tuned import folds, gradients, matching, memory
from quantmill.methods.tuned.measuring import Part
from quantmill.methods.tuned.outer import Outer
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import StreamedModel
from quantmill.quant.grids import Grid
from quantmill.quant.moments import Moments
from quantmill.quant.sensitivity import Sketch
from quantmill.schema import fingerprint

_OUTER = "outer"
_PICKLED: list[Any] = [Outer, ActivationStatistics, gradients.Gradients, Moments, Sketch]
# The name changes whenever one of these classes moves or changes its fields, so no version reads another's pickles.
_SCRATCH = "scratch-" + fingerprint([[c.__module__, c.__name__, *c.__annotations__] for c in _PICKLED])[:8]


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
        """Prepare to measure into `folder` those `tensors` of the model's GGUF that `quantized` names."""
        if len(windows) < 2:
            raise QuantmillError("a tuned variant needs two calibration windows, to hold one out; raise `samples`")
        self._model, self._quantized, self._grids, self._folder = model, quantized, grids, folder
        self._tensors, self._scratch, length = tensors, folder / _SCRATCH, len(windows[0])
        held_out = memory.held_out(len(windows), length)
        self._held_out_count, self.held_out_tokens = len(held_out), len(held_out) * length

        parts = map(self._measured, [None, *range(len(model.decoder_blocks))])
        shapes = shapes_of(model, [{t.name: (t.matrices, t.rows, t.columns) for t in part} for part in parts])
        eager = model.module.config.get_text_config()._attn_implementation == "eager"
        footprint = memory.calibration_footprint(shapes, self.held_out_tokens, length, eager=eager)
        count = footprint.fit(model, max_memory_bytes)
        self._held_out = batched(range(len(held_out)), count)
        self._rest = batched(range(len(held_out), len(windows)), count)
        held_out_first = [windows[i] for i in sorted(range(len(windows)), key=lambda i: i not in held_out)]
        self._walk = CalibrationWalk(model, held_out_first, self._held_out + self._rest, self._scratch)

    def run(self) -> None:
        stages: list[Callable[[], None]] = [
            self._walk.embed,
            *(partial(self._forward, index) for index in range(self._walk.depth)),
            self._head,
            *(partial(self._backward, index) for index in reversed(range(self._walk.depth))),
            self._embeddings,
        ]
        counter = self._folder / "stages"
        done = int(counter.read_text()) if counter.exists() else 0
        if 0 < done < len(stages) and not self._scratch.exists():
            print("Calibration starts again, as its scratch files are from another version or gone", file=sys.stderr)
            files.write_text(counter, str(done := 0))
        elif done:
            print(f"Calibration resumes after stage {done} of {len(stages)}", file=sys.stderr)
        for other in set(self._folder.glob("scratch*")) - {self._scratch}:
            files.remove(other)
        self._scratch.mkdir(parents=True, exist_ok=True)
        for stage in tqdm(stages[done:], "Calibrating", len(stages), initial=done, unit="stage"):
            self._once_counted: list[Callable[[], None]] = []  # These delete what the stage has used up.
            with torch.no_grad():
                stage()
            files.write_text(counter, str(done := done + 1))
            for delete in self._once_counted:
                delete()
            release()
        files.remove(self._scratch)

    def _forward(self, index: int) -> None:
        walk, inputs = self._walk, ActivationStatistics()
        with walk.holding(index) as parameters:
            watcher = inputs.watcher(matching.match(self._measured(index), parameters), rough=True)
            walk.forward(range(index, index + 1), watcher, unwatched=self._held_out)
        inputs.check()
        self._save(f"inputs-{index}", inputs.cast(torch.bfloat16))
        self._once_counted.append(partial(walk.discard, HIDDEN, index, self._held_out_count))

    def _head(self) -> None:
        outer = Outer(self.held_out_tokens)
        outer.add_head(self._walk, self._measured(None), self._rest, batched(range(self._held_out_count), 1))
        self._save(_OUTER, outer)
        self._once_counted.append(partial(self._walk.discard, HIDDEN, self._walk.depth))

    def _backward(self, index: int) -> None:
        walk, tensors, held_out = self._walk, self._part(index), ActivationStatistics()
        part = Part(f"block-{index}", self._load(f"inputs-{index}").cast(torch.float32), self.held_out_tokens)
        with walk.holding(index) as parameters:
            matrices, run = matching.match(tensors, parameters), partial(walk.residual, index)
            places = folds.norms(tensors, parameters), partial(folds.up_projections, matrices)
            part.balance(search(run, self._model.module, parameters, matrices, self._quantized, *places), parameters)
            found = part.prepare(matrices, parameters)
            watcher = gradients.watcher([matrix for matrix in matrices if matrix.name in found], held_out, found)
            walk.backward(range(index, index + 1), watcher, self._held_out)
        part.finish(held_out, found, self._grids, self._folder)
        self._once_counted += [partial(walk.discard, HIDDEN, index), partial(walk.discard, GRADIENTS, index + 1)]

    def _embeddings(self) -> None:
        outer = self._load(_OUTER)
        outer.add_embeddings(self._walk, self._measured(None), self._held_out)
        Part(_OUTER, outer.inputs, outer.tokens).finish(outer.held_out, outer.gradients, self._grids, self._folder)

    def _part(self, index: int | None) -> list[StoredTensor]:
        """Return the tensors of a block, or with None those outside the blocks."""
        if index is None:
            return [tensor for tensor in self._tensors if not tensor.name.startswith("blk.")]
        return [tensor for tensor in self._tensors if tensor.name.startswith(f"blk.{index}.")]

    def _measured(self, index: int | None) -> list[StoredTensor]:
        return [tensor for tensor in self._part(index) if tensor.name in self._quantized]

    def _save(self, name: str, state: Any) -> None:
        with (self._scratch / name).open("wb") as file:
            torch.save(state, file)

    def _load(self, name: str) -> Any:
        self._once_counted.append((self._scratch / name).unlink)
        with torch.serialization.safe_globals(_PICKLED):
            return torch.load(self._scratch / name, self._model.device, weights_only=True)
