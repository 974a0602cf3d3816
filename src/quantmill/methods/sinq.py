"""The `sinq` method balances rows against columns before it rounds, and `asinq` also weighs the activations."""

from collections.abc import Mapping
from typing import Any

from quantmill.config.expansion import Scheme
from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod


class Sinq(SafetensorsMethod):
    name, keys, bits = "sinq", ("bits", "tiling", *GROUPED_KEYS), (2, 3, 4, 5, 6, 8)
    defaults: Mapping[str, Any] = {"symmetric": False, "range": "minmax"}

    def weight_bits(self, scheme: Scheme) -> float:
        """Levels are packed into 32-bit words, which wastes some bits at the widths that do not divide 32."""
        return 32 / (32 // scheme.bits) + 16 * (1 + (scheme.tiling == "2d")) / (scheme.group_size or 64)


class ActivationAwareSinq(Sinq):
    name, defaults, calibrated = "asinq", {"symmetric": False}, True


REGISTERED = (Sinq(), ActivationAwareSinq())
