"""The `nvfp4` and `mxfp4` methods round to 4-bit floats with compensation."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme
from quantmill.fit import groups
from quantmill.methods.gptq import Gptq

if TYPE_CHECKING:
    import torch

    from quantmill.model.matrices import Matrix
    from quantmill.quant.uniform import Uniform


class FourBitFloats(Gptq):
    keys, bits = ("activations", "fold", "cache_scales", "keep", "max_memory"), ()
    defaults, smooths = {"fold": False}, True

    def __init__(self, name: str, group: int) -> None:
        self.name, self.type_label, self._group = name, name.upper().removesuffix("4"), group

    def grid(self, scheme: Scheme, matrix: "Matrix", bits: int, group: int | None, dtype: "torch.dtype") -> "Uniform":
        from quantmill.quant import floats

        return floats.Nvfp4() if self.name == "nvfp4" else floats.Mxfp4()

    def group_size(self, scheme: Scheme, shapes: Iterable[tuple[int, int]]) -> int:
        return groups.fixed(self._group, shapes, self.name)

    def weight_bits(self, scheme: Scheme) -> float:
        return 4 + 8 / self._group


REGISTERED = (FourBitFloats("nvfp4", 16), FourBitFloats("mxfp4", 32))
