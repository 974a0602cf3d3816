"""The `gptq` method rounds a matrix column by column, and lets the later columns make up for each one's error."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme
from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod

if TYPE_CHECKING:
    from quantmill.calibration.rounding import RoundedMatrices, Unrounded


class Gptq(SafetensorsMethod):
    name = "gptq"
    keys: Sequence[str] = ("bits", "symmetric", "fold", "cache_scales", *GROUPED_KEYS)
    bits: Sequence[int] = (4, 8)
    calibrated = needs_hessians = True

    def round(self, scheme: Scheme, given: "Unrounded") -> "RoundedMatrices":
        from quantmill.calibration import rounding

        return rounding.compensated(given)


REGISTERED = (Gptq(),)
