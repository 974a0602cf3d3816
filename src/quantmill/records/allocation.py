"""An allocation, saved beside a tuned file, gives each tensor's type. Fields are never renamed or removed."""

from pathlib import Path
from typing import Any, Literal

from quantmill.config.variants import FitTarget
from quantmill.records import stored_json
from quantmill.records.outline import Outline
from quantmill.schema import Strict

FORMAT_VERSION = 1

FOLDED_KEY = "quantmill.folded"  # A GGUF has this key if scales were moved between its tensors.
FOLDED_KEY_BYTES = 32  # The key makes a header longer by at most this.


class RowSize(Strict):
    """This is what a variant with `match` needs to know of the row that it names."""

    bytes: int
    tensor_types: dict[str, str]  # It is empty unless the row is a GGUF.


class TargetMachine(Strict):
    """This is what an allocation for a `fit` target with RAM needs to know of the machine and the model."""

    target: FitTarget
    devices: list[dict[str, Any]]  # These are the fields of each GPU.
    outline: Outline
    taken_bytes: int  # A projector has this much of the first GPU.


class Choice(Strict):
    type: str
    rounding: Literal["compensated", "plain", "none"]
    reason: str | None  # This says why the rounding is plain.
    measured: bool
    unreached_experts: list[int]
    predicted_kld: dict[str, float]  # It has an entry for each type that was considered.
    raised: bool = False  # The tensor got more bits because calibration did not reach all of it.


class Allocation(Strict):
    format_version: int = FORMAT_VERSION
    target: str
    tensors: dict[str, Choice]
    folds: dict[str, list[str]]  # This maps a tensor that was divided by scales to those multiplied by them.

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @staticmethod
    def load(path: Path) -> "Allocation":
        return stored_json.load(Allocation, path, "delete it and run again")
