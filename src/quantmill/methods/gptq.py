"""The `gptq` method rounds a matrix column by column, and lets the later columns make up for each one's error."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme
from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod

if TYPE_CHECKING:
    from quantmill.methods.safetensors.rounding import Rounded, Unrounded


class Gptq(SafetensorsMethod):
    name = "gptq"
    keys: Sequence[str] = ("bits", "symmetric", "fold", "cache_scales", *GROUPED_KEYS)
    bits: Sequence[int] = (4, 8)
    calibrated = needs_hessians = True

    def round(self, scheme: Scheme, given: "Unrounded") -> "Rounded":
        from quantmill.methods.safetensors import rounding

        return rounding.compensated(given.weights, given.grid, given.factor)


REGISTERED = (Gptq(),)
