"""This module widens a model's feed-forward layers with channels of zeros, which add nothing to their outputs."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from quantmill.errors import QuantmillError
from quantmill.model import widths as model_widths
from quantmill.model.folder import read_json, text_config
from quantmill.model.shards import Shards
from quantmill.model.streamed import StreamedModel

_PROJECTION = re.compile(
    r"\.((?P<down>down_proj|w2|output_linear)|(?P<fused>gate_up_proj|input_linear)|gate_proj|up_proj|w1|w3)"
    r"(\.weight|(?P<bias>\.bias))?$"
)


def write(model: StreamedModel, widths: Mapping[int, int], target: Path, *, trust_remote_code: bool) -> None:
    """Copy the model a tensor at a time, with these wider widths in its language model and its prediction layers."""
    checkpoint, shards = model.checkpoint, Shards(target)
    hidden = text_config(read_json(checkpoint.folder / "config.json"))["hidden_size"]
    decoder = tuple(f"{block}." for block in model.decoder_blocks)
    others = {key for name, keys in model.sources.items() if not name.startswith(decoder) for key in keys}
    for key in tqdm(checkpoint.keys, "Padding", unit="tensor"):
        tensor, found = checkpoint.plain(key), _PROJECTION.search(key)
        shards.add(key, _padded(tensor, found, hidden, widths) if found and key not in others else tensor)
    shards.finish(checkpoint.folder, None)
    config = model_widths.padded_config(read_json(target / "config.json"), widths)
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    wider = StreamedModel(target, trust_remote_code=trust_remote_code, device="cpu")
    for block in wider.decoder_blocks:
        try:
            with wider.holding(block):
                pass
        except QuantmillError as error:
            raise QuantmillError(f"pad: quantmill does not know the layers of {block}; remove the key") from error


def _padded(tensor: Tensor, role: re.Match[str], hidden: int, widths: Mapping[int, int]) -> Tensor:
    if role["down"] and role["bias"]:
        return tensor
    axis, other = (-1, -2) if role["down"] or role["bias"] else (-2, -1)
    if not role["bias"] and tensor.shape[other] != hidden == tensor.shape[axis]:  # Stacked experts may be transposed.
        axis = other
    parts = tensor.movedim(axis, -1).unflatten(-1, (2 if role["fused"] else 1, -1))
    spare = widths.get(parts.shape[-1], parts.shape[-1]) - parts.shape[-1]
    return functional.pad(parts, (0, spare)).flatten(-2).movedim(-1, axis)
