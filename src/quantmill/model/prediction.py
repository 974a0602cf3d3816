"""This module runs a model's first multi-token prediction layer, which transformers does not load.

Such a layer joins the last hidden state to the embedding of the token that followed, and passes the two through a block
like the model's last, and a head. So it runs in the modules of those parts, with its own weights in their place.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from quantmill.config.gguf_types import FLOAT_TYPES
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import StreamedModel
from quantmill.model.values import read_rows
from quantmill.model.walk import LayerWalk

_LAYER = re.compile(r"(.*\blayers\.)\d+\.")


class PredictionLayer(NamedTuple):
    keys: dict[str, str]  # This gives the stored tensor to read for each key of the model. No other is read.
    joining: list[StoredTensor]  # These are the model's last norm, the two norms of the inputs, and their projection.


def find(model: StreamedModel, tensors: Sequence[StoredTensor]) -> PredictionLayer | None:
    """Return the layer that follows the last block in the model's GGUF, if it has that block's shapes."""
    depth, named = len(model.decoder_blocks), {tensor.name: tensor for tensor in tensors if tensor.kind in FLOAT_TYPES}
    names = ["output_norm.weight", *(f"blk.{depth}.nextn.{part}.weight" for part in ("enorm", "hnorm", "eh_proj"))]
    if not named.keys() >= set(names) or _shapes(tensors, depth) != _shapes(tensors, depth - 1):
        return None
    stored = model.checkpoint.keys
    if not (last := _LAYER.match(model.sources[next(iter(model.parameters(model.decoder_blocks[-1])))][0])):
        return None
    places = (f"{last[1]}{depth}.", "mtp.layers.0.", "model.mtp.layers.0.")
    if not (own := next((place for place in places if any(key.startswith(place) for key in stored)), None)):
        return None
    keys = {key: key for key in stored if not key.startswith((last[0], own))}
    keys |= {last[0] + key.removeprefix(own): key for key in stored if key.startswith(own)}
    module, paths = model.module, {part: f"{name}.weight" for name, part in model.module.named_modules()}
    for part, key in (
        (module.get_input_embeddings(), f"{own}embed_tokens.weight"),
        (module.get_output_embeddings(), f"{own}shared_head.head.weight"),
        (module.get_decoder().norm, f"{own}shared_head.norm.weight"),
        (module.get_decoder().norm, own.replace("layers.0.", "") + "norm.weight"),
    ):
        if key in stored and paths[part] in model.sources:
            keys[model.sources[paths[part]][0]] = key
    return PredictionLayer(keys, [named[name] for name in names])


def _shapes(tensors: Sequence[StoredTensor], index: int) -> dict[str, tuple[int, int, int]]:
    own = (tensor for tensor in tensors if tensor.name.startswith(f"blk.{index}.") and ".nextn." not in tensor.name)
    return {tensor.name.split(".", 2)[2]: (tensor.matrices, tensor.rows, tensor.columns) for tensor in own}


class PredictionWalk(LayerWalk):
    """This is a model of one block. A state has a token's embedding, and then the hidden state that predicted it.

    The block's output takes the place of the embedding. The caller has the model read the layer's `keys`.
    """

    def __init__(self, whole: LayerWalk, layer: PredictionLayer) -> None:
        self.model, self.blocks, self.width, self._whole = whole.model, whole.blocks[-1:], 2 * whole.width, whole
        *self._norms, self.projection = (read_rows(each, 0, each.rows, self.model.device) for each in layer.joining)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._widened(self._whole.embed(tokens))

    def enter(self, tokens: Tensor, last_hidden: Tensor) -> Tensor:
        """Return the states of some windows, given those that leave the model's last block. As in llama.cpp, the first
        token of a window follows zeros."""
        before = functional.pad(self._normed(last_hidden, self._norms[0]), (0, 0, 1, -1))
        return torch.cat([self._whole.embed(tokens), before], -1)

    def run(self, block: str, hidden: Tensor) -> Tensor:
        joined = torch.cat([*map(self._normed, hidden.chunk(2, -1), self._norms[1:])], -1)
        return self._widened(self._whole.run(block, functional.linear(joined, self.projection)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._whole.logits(hidden[..., : self._whole.width])

    def _widened(self, hidden: Tensor) -> Tensor:
        return functional.pad(hidden, (0, self._whole.width))

    def _normed(self, hidden: Tensor, weights: Tensor) -> Tensor:
        epsilon: float = self.model.module.config.get_text_config().rms_norm_eps
        return hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weights
