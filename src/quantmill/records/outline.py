"""A model without its weights: what the header of its GGUF says, or would say."""

import math
from collections.abc import Mapping

from quantmill.schema import Strict

Value = bool | int | float | str | list[bool] | list[int] | list[float]


class Tensor(Strict):
    name: str
    kind: str
    shape: list[int]  # columns first, as in GGUF

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """One that the converter writes in the model's own type, and not always in F32."""
        small = any(part in self.name for part in ("norm", "ffn_gate_inp", "conv1d", "conv.conv"))
        return self.name.endswith(".weight") and self.elements > self.shape[0] and not small

    @property
    def layer(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None


class Outline(Strict):
    architecture: str
    metadata: dict[str, Value]  # the architecture's own keys, without its name
    tensors: list[Tensor]
    header_bytes: int
    block_sizes: dict[str, list[int]] = {}  # the weights and bytes of a block, for each type that the engine has
    guessed: bool = False  # from the config of an architecture that is not known

    @property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.tensors)

    @property
    def vocabulary(self) -> int:
        return next((tensor.shape[1] for tensor in self.tensors if tensor.name == "token_embd.weight"), 0)

    @property
    def loaded_layers(self) -> int:
        return self.number("block_count") - self.number("nextn_predict_layers")

    def number(self, key: str, layer: int = 0, default: int = 0) -> int:
        """A key has one value, or one for each layer."""
        value = self.metadata.get(key, default)
        return int((value[layer] if layer < len(value) else default) if isinstance(value, list) else value)

    def tensor_bytes(self, kinds: Mapping[str, str] | None = None) -> dict[str, int]:
        """With these types in place of the outline's own."""
        sizes = {}
        for tensor in self.tensors:
            weights, block_bytes = self.block_sizes[(kinds or {}).get(tensor.name, tensor.kind)]
            sizes[tensor.name] = tensor.elements // weights * block_bytes
        return sizes
