"""This module expands the entries of a config into variants, and names them."""

import itertools
import unicodedata
from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict

from quantmill import registry
from quantmill.config.models import Config
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import MOST_VARIANTS, FitTarget, VariantEntry
from quantmill.errors import QuantmillError
from quantmill.registry.method import GGUF, SAFETENSORS, Method
from quantmill.schema import Strict


class Target(Strict):
    """This is the size that a tuned variant aims at. Exactly one field is set."""

    match: str | None = None
    bpw: float | None = None
    size_bytes: int | None = None
    fit: FitTarget | None = None

    @property
    def label(self) -> str:
        if self.match:
            return f"the size of {self.match}"
        if self.fit:
            return f"the room on {self.fit.gpu} at {self.fit.context} tokens"
        return f"{self.bpw:g} bpw" if self.bpw else f"{self.size_bytes} bytes"


class Keep(Strict):
    pattern: str
    type: str | None  # None keeps the type that the reference has.


class Scheme(Strict):
    """This says how a safetensors variant is quantized. The keys that a method adds become further fields."""

    model_config = ConfigDict(extra="allow")

    method: str
    bits: int = 4
    group_size: int | None = None  # None stands for `auto`.
    granularity: str = "group"
    symmetric: bool = True
    range: str = "mse"
    activations: bool = False
    tiling: str = "1d"
    keep: list[str] = ["lm_head"]
    bpw: float | None = None  # An adaptive variant sets exactly one of these three.
    size_bytes: int | None = None
    kld: float | None = None


class Variant(Strict):
    name: str
    method: str
    type: str | None  # This is the type that llama-quantize is to make.
    calibration: str | None  # It is None for a method that needs no text.
    entry: int  # Messages name the variant by this index in `variants`.
    target: Target | None = None  # This field and the next two apply to tuned variants.
    keep: list[Keep] = []
    fold: bool = True
    raise_unreached: bool = True
    max_memory_bytes: int | None = None
    scheme: Scheme | None = None
    source: str | None = None  # This field and the next describe an existing file.
    model: str | None = None

    @property
    def recipe(self) -> str | None:
        """Return the llama-quantize type that the variant is, or whose size it matches."""
        return self.target.match if self.target else self.type

    @property
    def maker(self) -> Method:
        """Return the registered method that makes this variant."""
        return registry.methods()[self.method][SAFETENSORS if self.scheme else GGUF]


def variants(config: Config) -> list[Variant]:
    expanded = (
        variant
        for index, entry in enumerate(config.variants)
        for method in entry.methods()
        for variant in _expanded(entry, index, method, config.calibration)
    )
    if len(found := list(itertools.islice(expanded, MOST_VARIANTS + 1))) > MOST_VARIANTS:
        raise QuantmillError(
            f"variants[{found[-1].entry}]: the lists give more than the limit of {MOST_VARIANTS} variants; shorten them"
        )
    return found


def _expanded(entry: VariantEntry, index: int, method: Method, usual: str) -> Iterator[Variant]:
    limit = entry.given(method).get("max_memory")
    shared: dict[str, Any] = {"method": method.name, "entry": index, "type": None}
    shared["max_memory_bytes"] = limit and parse_bytes(limit)
    for default, word, fields, calibrated in method.expand(entry):
        scheme = fields.get("scheme")
        for calibration in entry.calibration or [usual] if calibrated else [""]:
            name = entry.name or default + f"-{calibration}" * (calibration not in ("", usual))
            words = {"method": method.name, "type": word, "target": word, "calibration": calibration}
            for key, value in (words | {"bits": str(scheme.bits) if scheme else word}).items():
                name = name.replace(f"{{{key}}}", value)
            yield Variant(name=unicodedata.normalize("NFC", name), calibration=calibration or None, **shared | fields)
