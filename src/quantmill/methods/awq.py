"""The `awq` method scales up the columns that meet large activations, and then rounds to the nearest level."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme
from quantmill.config.variants import VariantEntry
from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod

if TYPE_CHECKING:
    from torch import Tensor

    from quantmill.calibration.rounding import RoundedMatrices, Unrounded


class Awq(SafetensorsMethod):
    name, keys, bits = "awq", ("bits", "symmetric", "fold", "cache_scales", *GROUPED_KEYS), (4, 8)
    calibrated = True

    def check_entry(self, entry: VariantEntry) -> None:
        super().check_entry(entry)
        entry.require_folding(self.name)

    def round(self, scheme: Scheme, given: "Unrounded") -> "RoundedMatrices":
        from quantmill.calibration import rounding

        return rounding.nearest(given.weights, given.grid, given.importance)

    def folds(self, scheme: Scheme) -> bool:
        return True

    def fold_scales(self, weights: Sequence["Tensor"], importance: "Tensor | None", group: int) -> "Tensor":
        from quantmill.quant import balance

        return balance.activation_aware(weights, importance, group, weights[0].new_ones(weights[0].shape[::2]))


REGISTERED = (Awq(),)
