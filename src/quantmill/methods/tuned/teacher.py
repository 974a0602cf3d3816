"""The teacher is the unquantized model. Its last hidden states are stored once, and give its logits to every size."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from quantmill import files
from quantmill.calibration import memory
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.walk import HIDDEN, CalibrationWalk, batched
from quantmill.methods.tuned.effort_costs import PART_TOKENS
from quantmill.model.matrices import linear_layers
from quantmill.quant import precision


def write_states(source: ModelAndText, folder: Path, max_memory_bytes: int | None = None) -> None:
    """Walk the windows through the model in parts, each of which leaves a file. Finished parts are not walked again."""
    model, length = source.model(), len(source.windows[0])
    count = memory.forward_footprint(memory.shapes_for(model, linear_layers(model)), length).fit(
        model, max_memory_bytes
    )
    parts = [part for part in _parts(source.windows) if not _path(folder, part).exists()]
    scratch = folder / "scratch"
    scratch.mkdir(exist_ok=True)
    with tqdm(total=len(parts) * len(model.decoder_blocks), desc="Running the reference", unit="block") as progress:
        for part in parts:
            windows = source.windows[part.start : part.stop]
            walk = CalibrationWalk(model, windows, batched(range(len(part)), count), scratch)
            walk.embed()
            for index in range(walk.depth):
                with precision.wide_products():
                    walk.forward(range(index, index + 1))
                walk.discard(HIDDEN, index)
                progress.update()
            walk.path(HIDDEN, walk.depth).replace(_path(folder, part))
    files.remove(scratch)


class TeacherStates:
    def __init__(self, folder: Path, windows: Sequence[Sequence[int]]) -> None:
        self._folder, self._parts, self._length = folder, _parts(windows), len(windows[0])

    def of(self, window: int) -> Tensor:
        """Return the states that leave the last block, as float32 [tokens, width]."""
        part = self._parts[window // len(self._parts[0])]
        path = _path(self._folder, part)
        data = bytearray(path.stat().st_size // len(part))
        with path.open("rb") as file:
            file.seek((window - part.start) * len(data))
            file.readinto(data)
        return torch.frombuffer(data, dtype=torch.bfloat16).view(self._length, -1).float()


def _parts(windows: Sequence[Sequence[int]]) -> list[range]:
    return batched(range(len(windows)), max(1, PART_TOKENS // len(windows[0])))


def _path(folder: Path, part: range) -> Path:
    return folder / f"states-{part.start}"
