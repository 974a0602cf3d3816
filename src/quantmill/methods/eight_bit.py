"""The `int8` and `fp8` methods round each weight to the nearest 8-bit level, and can quantize activations too."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme
from quantmill.config.variants import VariantEntry
from quantmill.fit import groups
from quantmill.methods.safetensors.method import SafetensorsMethod

if TYPE_CHECKING:
    import torch

    from quantmill.model.matrices import Matrix
    from quantmill.quant.uniform import Uniform


class Int8(SafetensorsMethod):
    name, smooths = "int8", True
    keys = ("granularity", "symmetric", "range", "activations", "fold", "cache_scales", "keep", "max_memory")
    defaults = {"bits": 8, "granularity": "channel", "range": "minmax"}

    def check_entry(self, entry: VariantEntry) -> None:
        super().check_entry(entry)
        if "block" in entry.granularity:
            raise ValueError("`granularity: block` applies only to fp8; give int8 an entry of its own")
        if entry.fold and entry.activations != [True]:
            raise ValueError("`fold` smooths the activations of int8; set `activations: true`, or remove it")

    def needs_calibration(self, scheme: Scheme) -> bool:
        """Smoothing needs the statistics of the activations."""
        return self.folds(scheme)


class Fp8(SafetensorsMethod):
    name, keys = "fp8", ("granularity", "activations", "cache_scales", "keep", "max_memory")
    defaults = {**Int8.defaults, "activations": True}
    type_label = "FP"

    def grid(self, scheme: Scheme, matrix: "Matrix", bits: int, group: int | None, dtype: "torch.dtype") -> "Uniform":
        from quantmill.quant.floats import TiledFloat8
        from quantmill.quant.uniform import Uniform

        if scheme.granularity == "block":
            return TiledFloat8(bits, group, dtype, floating=True)
        return Uniform(bits, None, dtype, range="minmax", per_tensor=scheme.granularity == "tensor", floating=True)

    def group_size(self, scheme: Scheme, shapes: Iterable[tuple[int, int]]) -> int | None:
        return groups.fixed(128, shapes, "`granularity: block`") if scheme.granularity == "block" else None


REGISTERED = (Int8(), Fp8())
