"""The `adaptive` method measures what each layer loses at each precision, and spends a budget where it helps most."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme, Variant
from quantmill.config.methods import Combination
from quantmill.config.variants import VariantEntry
from quantmill.fit import anatomy
from quantmill.methods.gptq import Gptq
from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod, method_of, scheme_of

if TYPE_CHECKING:
    import torch

    from quantmill.jobs.sizes import SizedModel
    from quantmill.model.matrices import Matrix
    from quantmill.quant.uniform import Uniform

_INTEGERS = "int4+int8"


class Adaptive(Gptq):
    name, bits = "adaptive", ()
    targets, target_example = ("bpw", "size", "kld"), "bpw: 6"
    keys: Sequence[str] = (*targets, "types", "cache_scales", *GROUPED_KEYS)

    def check_entry(self, entry: VariantEntry) -> None:
        super().check_entry(entry)
        if entry.types and sorted(kind[-1] for kind in entry.types) != ["4", "8"]:
            raise ValueError("types: give one type of 4 bits and one of 8, such as [nvfp4, fp8]")
        if entry.group_size and entry.types and not any(kind.startswith("int") for kind in entry.types):
            raise ValueError("group_size applies only to int4 and int8, and `types` has neither; remove it")

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        """The two `types` belong to one variant, unlike the items of other lists."""
        pair = "+".join(sorted(entry.types, key=lambda kind: kind[-1]))
        return super().expand(entry.model_copy(update={"types": [] if pair in ("", _INTEGERS) else [pair]}))

    def widths(self, scheme: Scheme) -> Sequence[int]:
        return (4, 8)

    def kind(self, scheme: Scheme, bits: int) -> str:
        low, high = (scheme.types or _INTEGERS).upper().split("+")
        return high if bits == 8 else low

    def _floats(self, scheme: Scheme, bits: int) -> SafetensorsMethod | None:
        """Return the method whose grid the layers with this many bits take, unless they take integers."""
        name = self.kind(scheme, bits).lower()
        return None if name.startswith("int") else method_of(Scheme(method=name))

    def grid(self, scheme: Scheme, matrix: "Matrix", bits: int, group: int | None, dtype: "torch.dtype") -> "Uniform":
        return (self._floats(scheme, bits) or Gptq()).grid(scheme, matrix, bits, group, dtype)

    def group_size(self, scheme: Scheme, shapes: Iterable[tuple[int, int]]) -> int | None:
        shapes, low = list(shapes), self._floats(scheme, 4)
        own = low.group_size(scheme, shapes) if low else None
        return own if low and self._floats(scheme, 8) else super().group_size(scheme, shapes)

    def rounds_inputs(self, scheme: Scheme, grid: "Uniform") -> bool:
        """FP8 layers round their inputs, as vLLM has no other kernel for such experts."""
        return grid.floating and grid.bits == 8

    def weight_bits(self, scheme: Scheme) -> float:
        """A KLD budget is assumed to leave most layers at 8 bits."""
        return super().weight_bits(scheme.model_copy(update={"bits": 8}))

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        scheme = scheme_of(variant)
        asked_bytes = scheme.size_bytes or int((scheme.bpw or 0) * model.parameters / 8)
        return asked_bytes or super().estimate_bytes(model, variant)

    def smallest_bytes(self, model: "SizedModel", variant: Variant) -> int:
        known = model.outline if model.stock and "lm_head" in scheme_of(variant).keep else None
        return anatomy.checkpoint_sizes(known, 4).file_bytes if known else 0


REGISTERED = (Adaptive(),)
