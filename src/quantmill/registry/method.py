"""A method is one way to make a variant, in one file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from quantmill.config.expansion import Variant
    from quantmill.config.variants import VariantEntry
    from quantmill.plan.graph import PlannedModel
    from quantmill.records.jobs import Link
    from quantmill.records.lock import ModelPin
    from quantmill.resources.workloads import SizedModel

GGUF, SAFETENSORS, MLX = "gguf", "safetensors", "mlx"


class Choice(NamedTuple):
    """This is one combination of the lists in a config's entry."""

    name: str  # The variant has this name unless the entry gives another.
    word: str  # It stands for `{type}` and `{target}` in such a name.
    fields: dict[str, Any]  # These are the fields of the `Variant`.
    calibrated: bool


class Method(ABC):
    name: str
    format: str
    keys: Sequence[str]  # The method takes these keys of an entry in `variants`.
    new_keys: Mapping[str, Any] = {}  # It adds these keys to an entry, each as a type and a pydantic field.
    targets: Sequence[str] = ()  # An entry must set exactly one of these keys.
    target_example = ""
    bits: Sequence[int] = ()
    for_vllm = False  # Its files have a layout that vLLM reads.

    def check_entry(self, entry: "VariantEntry") -> None:  # noqa: B027
        """Raise a ValueError if the method cannot use this entry of the config."""

    def check_model(self, variant: "Variant", pin: "ModelPin") -> None:  # noqa: B027
        """Raise a QuantmillError if the model's config shows that this variant cannot be made."""

    def caution(self, variant: "Variant", pin: "ModelPin") -> str | None:
        """Say, from the model's config, why the variant may not be what its user wants, although it can be made."""
        return None

    def can_be_static(self, word: str) -> bool:
        """Say whether the calibrated choice with this word can also be made with `calibration: false`."""
        return False

    def read_files(self, variant: "Variant") -> "Variant":
        """Check the local files that the variant names, and return it with what its jobs need to know of them."""
        return variant

    @abstractmethod
    def expand(self, entry: "VariantEntry") -> Iterator[Choice]:
        """Yield every combination of the entry's lists."""

    @abstractmethod
    def add_jobs(self, model: "PlannedModel", variant: "Variant") -> dict[str, "Link"]:
        """Add the jobs that make the variant to the plan, and return them by their fields in a `Row`."""

    @abstractmethod
    def estimate_bytes(self, model: "SizedModel", variant: "Variant") -> int:
        """Estimate the size of the variant's file before it is made."""

    def why_not_smaller(self, model: "SizedModel") -> list[str]:
        """Return what is unusual about the model, if that keeps `smallest_bytes` high."""
        return []

    def smallest_bytes(self, model: "SizedModel", variant: "Variant") -> int:
        """Return a size that no file of this method can be below, for a variant that asks for a size."""
        return 0
