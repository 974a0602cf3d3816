"""This module stores a calibration: a JSON file of figures and a safetensors file of factors for each block."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from quantmill import files
from quantmill.errors import QuantmillError

if TYPE_CHECKING:
    from torch import Tensor

    from quantmill.quant.factor import Factor
    from quantmill.quant.sinks import Sinks

SWEEP = "first-tokens.npz"  # This file of the folder has the sweep that checks each tuned file.

_FIELDS = ("order", "strips", "spread", "diagonal")


@dataclass(frozen=True)
class Measurement:
    """This is what calibration found out about one tensor."""

    part: str
    inputs: str  # The factor of its inputs is stored under this tensor's name.
    band: int | None  # This is the step of the factor of its outputs, if that is to be used.
    losses: dict[str, tuple[float, float]]  # Each type has a loss with plain and one with compensated rounding.
    unreached: list[int]  # No token reached these experts.
    active: float = 1.0  # A token passes through this share of its matrices.


@dataclass
class Statistics:
    folder: Path
    tensors: dict[str, Measurement] = field(default_factory=dict)
    folds: dict[str, list[str]] = field(default_factory=dict)  # This gives the consumers of each fold's producer.

    @staticmethod
    def load(folder: Path) -> "Statistics":
        statistics = Statistics(folder)
        for path in sorted(folder.glob("*.json")):
            stored = json.loads(path.read_bytes())
            statistics.tensors |= {name: Measurement(**fields) for name, fields in stored["tensors"].items()}
            statistics.folds |= stored["folds"]
        if not statistics.tensors:
            raise QuantmillError(f"{folder} holds no statistics; delete it and run again")
        return statistics

    def save(self, part: str, factors: Mapping[str, "Factor"], others: Mapping[str, "Tensor"]) -> None:
        """Write one part. Factors are named `inputs/TENSOR` or `outputs/TENSOR`.

        The other arrays are `scales/PRODUCER` and `sinks/TENSOR/FIELD`, and for an importance matrix `squares/TENSOR`
        and `counts/TENSOR`.
        """
        from safetensors.torch import save_file

        arrays = {f"{name}/{key}": getattr(factor, key) for name, factor in factors.items() for key in _FIELDS}
        arrays |= others
        with files.staged(self.folder / f"{part}.safetensors") as path:
            save_file({name: array.contiguous().cpu() for name, array in arrays.items()}, path)
        tensors = {name: asdict(measurement) for name, measurement in self.tensors.items()}
        files.write_text(self.folder / f"{part}.json", json.dumps({"tensors": tensors, "folds": self.folds}))

    def factor(self, part: str, name: str, step: int, matrices: slice, device: str) -> "Factor":
        from quantmill.quant.factor import Factor

        return Factor(step, *self._read(part, (f"{name}/{key}" for key in _FIELDS), matrices, device))

    def scales(self, producer: str, matrices: slice, device: str) -> "Tensor":
        part = next(self.tensors[name].part for name in self.folds[producer] if name in self.tensors)
        return self._read(part, [f"scales/{producer}"], matrices, device)[0]

    def sinks(self, name: str, device: str) -> "Sinks":
        """Return the attention sinks among the inputs of a block's tensor."""
        from quantmill.quant.sinks import Sinks

        found = self.tensors[name]
        names = (f"sinks/{found.inputs}/{key}" for key in Sinks._fields)
        return Sinks(*self._read(found.part, names, slice(None), device))

    def importance(self, name: str) -> list["Tensor"]:
        """Return the sums of the squares of a tensor's inputs, and how many tokens each of its matrices had."""
        found = self.tensors[name]
        return self._read(found.part, [f"squares/{found.inputs}", f"counts/{found.inputs}"], slice(None), "cpu")

    def _read(self, part: str, names: Iterable[str], matrices: slice, device: str) -> list["Tensor"]:
        """Read the arrays of these matrices. An array that has only one matrix serves them all."""
        from safetensors import safe_open

        with safe_open(self.folder / f"{part}.safetensors", "pt") as file:
            arrays = map(file.get_slice, names)
            return [array[matrices if array.get_shape()[0] != 1 else slice(1)].to(device) for array in arrays]
