"""A model's prediction layer is calibrated too, as a model of one block that has a head of its own.

Its gradients are those of its own drafts. A worse draft costs speed and never changes an answer, so its losses are
divided by the model's depth, which makes it count about as one of the blocks does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from quantmill import files
from quantmill.calibration.store import Statistics
from quantmill.calibration.walk import HIDDEN, CalibrationWalk
from quantmill.model import prediction


class PredictionCalibrationWalk(CalibrationWalk):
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


def adopt(own: Path, folder: Path, depth: int) -> None:
    """Copy the layer's statistics from the folder `own` among those of a model with this many blocks."""
    whole = Statistics.load(own)
    for path in own.glob("*.safetensors"):
        part = f"prediction-{path.stem}"
        adopted = Statistics(folder, folds=whole.folds)
        for name, found in whole.tensors.items():
            if found.part == path.stem:
                losses = {kind: (1 / depth * plain, 1 / depth * other) for kind, (plain, other) in found.losses.items()}
                adopted.tensors[name] = replace(
                    found, part=part, parameter=None, losses=losses, coarse_loss=found.coarse_loss / depth
                )
        files.copy(path, folder / f"{part}.safetensors")
        adopted.save_figures(part)
