"""A calibration is stored as a JSON file of figures and a safetensors file of arrays for each block.

The arrays of a tensor are `outputs/NAME/FIELD`, `rows/NAME` and `sample/NAME`. Those of an input, which several tensors
can share, are `inputs/NAME/FIELD`, `sinks/NAME/FIELD`, `costs/NAME`, `squares/NAME` and `counts/NAME`. A fold has
`scales/PRODUCER`.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from quantmill import files
from quantmill.errors import QuantmillError

if TYPE_CHECKING:
    from torch import Tensor

    from quantmill.quant.factor import Factor
    from quantmill.quant.sinks import Sinks

SWEEP = "first-tokens.npz"  # This file of the folder has the sweep that checks each tuned file.

_ALL = slice(None)
_FIELDS = ("order", "strips", "spread", "diagonal")


@dataclass(frozen=True)
class TensorStatistics:
    """This is what calibration found out about one tensor."""

    part: str
    parameter: str | None  # The tensor is a view of this parameter. That of a prediction layer has none.
    inputs: str  # The factor of its inputs is stored under this tensor's name.
    band: int | None  # This is the step of the factor of its outputs, if that is to be used.
    reordered: bool  # Its rows are in another order than the parameter's.
    losses: dict[str, tuple[float, float]]  # Each type has a loss with plain and one with compensated rounding.
    level: float  # This and `growth` are as in `sensitivity.Estimate`.
    growth: float
    unreached: list[int]  # No token reached these experts.
    active: float  # A token passes through this share of its matrices.
    coarse_loss: float = 0.0  # On a CPU, a type with blocks of 256 adds this loss by its rounding of the inputs.


@dataclass
class Statistics:
    folder: Path
    tensors: dict[str, TensorStatistics] = field(default_factory=dict)
    folds: dict[str, list[str]] = field(default_factory=dict)  # This gives the consumers of each fold's producer.

    @staticmethod
    def load(folder: Path) -> "Statistics":
        statistics = Statistics(folder)
        for path in sorted(folder.glob("*.json")):
            stored = json.loads(path.read_bytes())
            statistics.tensors |= {name: TensorStatistics(**fields) for name, fields in stored["tensors"].items()}
            statistics.folds |= stored["folds"]
        if not statistics.tensors:
            raise QuantmillError(f"{folder} holds no statistics; delete it and run again")
        return statistics

    def save(self, part: str, factors: Mapping[str, "Factor"], others: Mapping[str, "Tensor"]) -> None:
        """Write the two files of one part."""
        from safetensors.torch import save_file

        arrays = {f"{name}/{key}": getattr(factor, key) for name, factor in factors.items() for key in _FIELDS}
        arrays |= others
        with files.staged(self.folder / f"{part}.safetensors") as path:
            save_file({name: array.contiguous().cpu() for name, array in arrays.items()}, path)
        self.save_figures(part)

    def save_figures(self, part: str) -> None:
        tensors = {name: asdict(found) for name, found in self.tensors.items()}
        files.write_text(self.folder / f"{part}.json", json.dumps({"tensors": tensors, "folds": self.folds}))

    def covering(self, parameter: str) -> list[str]:
        """Name the tensors that together hold a parameter's rows. There are none if no token reached it."""
        if parameter in self.tensors:
            return [parameter]
        return [name for name, found in self.tensors.items() if found.parameter == parameter]

    def inputs(self, name: str, matrices: slice, device: str) -> "Factor":
        """Return the factor of the Hessian of a tensor's inputs."""
        from quantmill.quant.factor import Factor
        from quantmill.quant.grids import STEP

        found = self.tensors[name]
        order, *others = self._read(found.part, (f"inputs/{found.inputs}/{key}" for key in _FIELDS), matrices, device)
        return Factor(math.gcd(order.shape[1], STEP), order, *others)

    def outputs(self, name: str, device: str) -> "Factor":
        """Return the factor of the Hessian of the outputs of a tensor that has a `band`. Its experts share one."""
        from quantmill.quant.factor import Factor

        found = self.tensors[name]
        assert found.band
        return Factor(found.band, *self._read(found.part, (f"outputs/{name}/{key}" for key in _FIELDS), _ALL, device))

    def parameter_outputs(self, parameter: str, device: str) -> "Factor | None":
        """Return the factor of the outputs of a whole parameter, if one is to be used."""
        names = self.covering(parameter)
        if len(names) != 1 or not self.tensors[names[0]].band:
            return None
        found, outputs = self.tensors[names[0]], self.outputs(names[0], device)
        if found.reordered:
            (rows,) = self._read(found.part, [f"rows/{names[0]}"], _ALL, device)
            return replace(outputs, order=rows.gather(1, outputs.order))
        return outputs

    def importance(self, name: str, device: str) -> "Tensor":
        """Return the cost of squared error in each column, as [matrices, columns]."""
        found = self.tensors[name]
        names = (f"inputs/{found.inputs}/{key}" for key in ("diagonal", "spread"))
        diagonal, spread = self._read(found.part, names, _ALL, device)
        return diagonal * spread.square()

    def sample(self, name: str, device: str) -> tuple["Tensor", "Tensor"]:
        """Return the rows that are rounded on trial, and the cost of their errors once those are compensated."""
        found = self.tensors[name]
        sample, costs = self._read(found.part, [f"sample/{name}", f"costs/{found.inputs}"], _ALL, device)
        return sample.float(), costs

    def scales(self, producer: str, matrices: slice, device: str) -> "Tensor":
        part = next(self.tensors[name].part for name in self.folds[producer] if name in self.tensors)
        return self._read(part, [f"scales/{producer}"], matrices, device)[0]

    def sinks(self, name: str, device: str) -> "Sinks":
        """Return the attention sinks among the inputs of a block's tensor."""
        from quantmill.quant.sinks import Sinks

        found = self.tensors[name]
        names = (f"sinks/{found.inputs}/{key}" for key in Sinks._fields)
        return Sinks(*self._read(found.part, names, _ALL, device))

    def squares(self, name: str) -> list["Tensor"]:
        """Return the sums of the squares of a tensor's inputs, and how many tokens each of its matrices had."""
        found = self.tensors[name]
        return self._read(found.part, [f"squares/{found.inputs}", f"counts/{found.inputs}"], _ALL, "cpu")

    def _read(self, part: str, names: Iterable[str], matrices: slice, device: str) -> list["Tensor"]:
        """Read the arrays of these matrices. An array that has only one matrix serves them all."""
        from safetensors import safe_open

        with safe_open(self.folder / f"{part}.safetensors", "pt") as file:
            arrays = map(file.get_slice, names)
            return [array[matrices if array.get_shape()[0] != 1 else slice(1)].to(device) for array in arrays]
