"""This module pins a model that is known by its config.json alone, which is enough to plan with."""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.fit import architectures
from quantmill.model import file_selection, folder
from quantmill.records.lock import WEIGHT_SUFFIXES, ModelPin, PinnedFile
from quantmill.schema import fingerprint

_BITS = {"mxfp4": 4.25, "fp8": 8}


def lone_config(source: str) -> Path | None:
    """Return the JSON file that a source names, or the config.json of a folder with no trace of weights."""
    path = Path(source).expanduser()
    if path.suffix == ".json" and path.is_file():
        return path
    if (path / "config.json").is_file():
        has_weights = any(file.name.endswith((*WEIGHT_SUFFIXES, folder.INDEX)) for file in path.iterdir())
        return None if has_weights else path / "config.json"
    return None


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts as long as the process, which is all that a plan needs."""
    return tempfile.TemporaryDirectory()


def pin(source: str, config: dict[str, Any]) -> ModelPin:
    shape, outline = file_selection.read_shape(source, config), architectures.outline(folder.text_config(config))
    packed = [t for t in outline.tensors if t.is_matrix and t.layer is not None]
    packed = [t for t in packed if t.kind == "MXFP4"] if shape.quantization == "mxfp4" else packed
    saved_bits = (16 - _BITS.get(shape.quantization or "", 16)) * sum(tensor.elements for tensor in packed)
    weights = PinnedFile(bytes=2 * outline.parameters - int(saved_bits / 8), sha256=None)
    place = Path(_scratch().name) / fingerprint(config)[:32]
    files.write_text(place / "config.json", json.dumps(config))
    return ModelPin(
        source=str(place), commit=None, files={folder.WEIGHT_SETS[0]: weights}, shape=shape, provisional=True
    )
