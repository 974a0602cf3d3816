"""The `sinq` method balances rows against columns before it rounds, and `asinq` also weighs the activations."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from quantmill.config.expansion import Scheme
from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from quantmill.calibration.rounding import RoundedMatrices, Unrounded
    from quantmill.methods.safetensors.writers import FolderWriter
    from quantmill.model.matrices import Matrix
    from quantmill.quant.uniform import Uniform


class Sinq(SafetensorsMethod):
    name, keys, bits = "sinq", ("bits", "tiling", *GROUPED_KEYS), (2, 3, 4, 5, 6, 8)
    defaults: Mapping[str, Any] = {"symmetric": False, "range": "minmax"}
    type_label, largest_auto_group = "SINQ", 64
    takes_biased_experts, for_vllm = True, False

    def grid(self, scheme: Scheme, matrix: "Matrix", bits: int, group: int | None, dtype: "torch.dtype") -> "Uniform":
        from quantmill.quant.uniform import Uniform

        return Uniform(bits, group, None, symmetric=False, range=scheme.range)

    def round(self, scheme: Scheme, given: "Unrounded") -> "RoundedMatrices":
        from quantmill.calibration import rounding

        return rounding.balanced(given.weights, given.grid, given.importance, square=scheme.tiling == "2d")

    def fold_scales(self, weights: Sequence["Tensor"], importance: "Tensor | None", group: int) -> "Tensor":
        import torch

        from quantmill.quant import balance

        even = 1 / balance.sinkhorn(torch.cat(list(weights), 1), weights[0].shape[2])
        return balance.activation_aware(weights, importance, group, even)

    def writer(self) -> type["FolderWriter"]:
        from quantmill.methods.safetensors.writers import SinqWriter

        return SinqWriter

    def weight_bits(self, scheme: Scheme) -> float:
        """Levels are packed into 32-bit words, which wastes some bits at the widths that do not divide 32."""
        scale_bits = 32 if scheme.tiling == "2d" else 16
        return 32 / (32 // scheme.bits) + scale_bits / (scheme.group_size or 64)


class ActivationAwareSinq(Sinq):
    name, defaults, calibrated = "asinq", {"symmetric": False}, True


REGISTERED = (Sinq(), ActivationAwareSinq())
