"""An outline describes a model without its weights, as the header of its GGUF does or would."""

import math
from collections.abc import Mapping

from quantmill.schema import Strict

Value = bool | int | float | str | list[bool] | list[int] | list[float]


class Tensor(Strict):
    name: str
    kind: str
    shape: list[int]  # The columns come first, as in GGUF.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Say whether the converter writes this tensor in the model's own type, and not always in F32."""
        small = any(part in self.name for part in ("norm", "ffn_gate_inp", "conv1d", "conv.conv"))
        return self.name.endswith(".weight") and self.elements > self.shape[0] and not small

    @property
    def layer(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None


class Outline(Strict):
    architecture: str
    metadata: dict[str, Value]  # These are the architecture's own keys, without its name as a prefix.
    tensors: list[Tensor]
    header_bytes: int
    block_sizes: dict[str, list[int]] = {}  # This gives the weights and the bytes in a block of each type.
    guessed: bool = False  # The outline was guessed from the config of an unknown architecture.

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
        """Return an integer of the metadata for one layer. A key has either one value or one for each layer."""
        value = self.metadata.get(key, default)
        return int((value[layer] if layer < len(value) else default) if isinstance(value, list) else value)

    def tensor_bytes(self, kinds: Mapping[str, str] | None = None) -> dict[str, int]:
        """Return the size of each tensor, with these types in place of the outline's own."""
        sizes = {}
        for tensor in self.tensors:
            weights, block_bytes = self.block_sizes[(kinds or {}).get(tensor.name, tensor.kind)]
            sizes[tensor.name] = tensor.elements // weights * block_bytes
        return sizes
