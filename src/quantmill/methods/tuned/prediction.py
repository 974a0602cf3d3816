"""This module calibrates a model's prediction layer too, as a model of one block that has a head of its own.

Its gradients are those of its own drafts. A worse draft costs speed and never changes an answer, so its losses are
divided by the model's depth, which makes it count about as one of the blocks does.
"""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from quantmill import files
from quantmill.methods.calibration.walk import HIDDEN, CalibrationWalk
from quantmill.methods.tuned import matching
from quantmill.methods.tuned.calibration import Calibration
from quantmill.model import prediction
from quantmill.model.stored import EMBEDDINGS, HEAD

_OUTER_NAMES = {"blk.0.nextn.embed_tokens.weight": EMBEDDINGS, "blk.0.nextn.shared_head_head.weight": HEAD}


class WholeCalibration(Calibration):
    def _head(self) -> None:
        """The layer is measured here because the states that leave the last block are gone afterwards."""
        if layer := prediction.find(self._model, self._tensors):
            self._measure(layer)
        super()._head()

    def _measure(self, layer: prediction.PredictionLayer) -> None:
        alone, depth = copy.copy(self), self._walk.depth
        own = {tensor.name.replace(f".{depth}.", ".0.", 1): tensor for tensor in matching.in_part(self._tensors, depth)}
        own = {_OUTER_NAMES.get(name, name): tensor for name, tensor in own.items()}
        alone._tensors = [replace(tensor, name=name) for name, tensor in own.items()]
        alone._quantized = {name for name, tensor in own.items() if tensor.name in self._quantized}
        alone._folder = self._folder / "prediction"
        alone._scratch = alone._folder / self._scratch.name
        alone._first = alone._openers = None
        alone._walk = _Walk(self._walk, layer, alone._scratch)
        with self._model.reading(layer.keys):
            alone.run()
        for path in alone._folder.glob("*.json"):
            _adopt(path, self._folder, {name: tensor.name for name, tensor in own.items()}, 1 / depth)
        self._once_counted.append(partial(files.remove, alone._folder))


class _Walk(CalibrationWalk):
    layers: prediction.PredictionWalk

    def __init__(self, whole: CalibrationWalk, layer: prediction.PredictionLayer, scratch: Path) -> None:
        self._whole, windows = whole, whole.tokens(range(sum(map(len, whole.batches)))).tolist()
        super().__init__(whole.model, windows, whole.batches, scratch, prediction.PredictionWalk(whole.layers, layer))

    @contextmanager
    def holding(self, index: int) -> Iterator[dict[str, Tensor]]:
        with super().holding(index) as parameters:
            parameters |= {"eh_proj.weight": self.layers.projection} if index < self.depth else {}
            yield parameters

    def embed(self) -> None:
        with self.holding(self.depth):
            for batch in self.batches:
                last_hidden = self._whole.read(HIDDEN, self._whole.depth, batch)
                self.write(HIDDEN, 0, batch, self.layers.enter(self.tokens(batch), last_hidden))


def _adopt(path: Path, folder: Path, names: Mapping[str, str], weight: float) -> None:
    """Copy one part of the layer's statistics among the model's, under the names that its tensors have there."""
    part, arrays = f"prediction-{path.stem}", load_file(path.with_suffix(".safetensors"))
    arrays = {"/".join(names.get(word, word) for word in key.split("/")): array for key, array in arrays.items()}
    with files.staged(folder / f"{part}.safetensors") as target:
        save_file(arrays, target)
    stored = json.loads(path.read_bytes())
    for found in stored["tensors"].values():
        losses = {kind: [weight * loss for loss in both] for kind, both in found["losses"].items()}
        found |= {"part": part, "inputs": names[found["inputs"]], "losses": losses}
    stored["tensors"] = {names[name]: found for name, found in stored["tensors"].items()}
    stored["folds"] = {names[name]: [names[each] for each in some] for name, some in stored["folds"].items()}
    files.write_text(folder / f"{part}.json", json.dumps(stored))
