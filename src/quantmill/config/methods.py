"""Methods and measurements tell the config which keys they take, and how an entry expands to variants."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from quantmill import registry

if TYPE_CHECKING:
    from quantmill.config.expansion import Variant
    from quantmill.config.variants import VariantEntry

GGUF, SAFETENSORS, MLX = "gguf", "safetensors", "mlx"
STOCK, EXISTING = "stock", "existing"  # The catalog and the release treat these two methods apart.


class Combination(NamedTuple):
    """This is one combination of the lists in a config's entry."""

    name: str  # The variant has this name unless the entry gives another.
    word: str  # It stands for `{type}` and `{target}` in such a name.
    fields: dict[str, Any]  # These are the fields of the `Variant`.
    calibrated: bool


class MethodSyntax(ABC):
    """This is the part of a `Method` that reading a config needs."""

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

    def can_be_static(self, word: str) -> bool:
        """Say whether the calibrated choice with this word can also be made with `calibration: false`."""
        return False

    def read_files(self, variant: "Variant") -> "Variant":
        """Check the local files that the variant names, and return it with what its jobs need to know of them."""
        return variant

    @abstractmethod
    def expand(self, entry: "VariantEntry") -> Iterator[Combination]:
        """Yield every combination of the entry's lists."""


class MeasurementSyntax:
    """This is the part of a `Measurement` that reading a config needs."""

    new_keys: Mapping[str, Any] = {}  # It adds these keys to `evaluate`, each as a type and a pydantic field.


@cache
def known_methods() -> dict[str, dict[str, MethodSyntax]]:
    """Return the methods by name, and then by the format that they write. A method's first format is its default."""
    found: dict[str, dict[str, MethodSyntax]] = {}
    for method in registry.registered(MethodSyntax):
        found.setdefault(method.name, {})[method.format] = method
    return found
