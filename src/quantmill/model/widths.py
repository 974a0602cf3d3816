"""This module works out the widths of a model whose feed-forward layers are padded with zeros to whole blocks."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.model import folder
from quantmill.records.lock import ModelPin
from quantmill.records.outline import Outline

_BLOCK = 256  # The K and IQ types need rows that divide into blocks of this many weights.
_KEY = re.compile(r"(^|_)intermediate_size(_mlp)?$")
_TENSOR = re.compile(r"\.ffn_(gate|up|down|gate_up)(_exps|_shexp)?\.")


def of_config(config: dict[str, Any]) -> dict[int, int]:
    """Return the padded width for each feed-forward width of the language model that needs one."""
    text = folder.text_config(config)
    found = {width: width + -width % _BLOCK for width in _widths(text).values() if width % _BLOCK}
    # Shared experts may be stored as one layer, whose width the config gives only as a count of experts.
    if (width := text.get("moe_intermediate_size")) in found and (shared := text.get("n_shared_experts") or 0) > 1:
        if shared * width in _widths(text).values():
            raise QuantmillError("pad: the dense layers and the shared experts cannot be told apart; remove the key")
        found[shared * width] = shared * found[width]
    return found


def of_model(pin: ModelPin) -> dict[int, int]:
    """Return what `of_config` does, and refuse a model that cannot be padded."""
    if pin.is_gguf:
        raise QuantmillError("pad: a GGUF source cannot be padded; name the model's safetensors release")
    if pin.shape.quantization == "mxfp4":
        raise QuantmillError("pad: experts in MXFP4 stay as they are, so padding gains nothing; remove the key")
    return of_config(folder.read_json(folder.locate(pin, ["config.json"]) / "config.json"))


def padded_config(config: dict[str, Any], widths: Mapping[int, int]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for part in (config, config.get("text_config") or {}):
        part |= {key: widths[width] for key, width in _widths(part).items() if width in widths}
    return config


def padded_outline(outline: Outline, widths: Mapping[int, int]) -> Outline:
    """Return the outline of the padded model's GGUF."""
    own = {(t.layer, found[2]): t.shape[0] for t in outline.tensors if (found := _is_down_projection(t.name))}
    tensors = []
    for tensor in outline.tensors:
        shape, found = list(tensor.shape), _TENSOR.search(tensor.name)
        if found and (width := own.get((tensor.layer, found[2]), 0)) in widths:
            is_down, is_weight = found[1] == "down", tensor.name.endswith(".weight")
            if is_weight or (not is_down and tensor.name.endswith(".bias")):
                axis = int(is_weight and not is_down)
                shape[axis] = shape[axis] // width * widths[width]  # A fused gate and up projection has two widths.
        tensors.append(tensor.model_copy(update={"shape": shape}))
    lengths = {
        key: [widths.get(int(each), each) for each in value] if isinstance(value, list) else widths.get(value, value)
        for key, value in outline.metadata.items()
        if key.endswith("feed_forward_length") and isinstance(value, int | list)
    }
    return outline.model_copy(update={"tensors": tensors, "metadata": outline.metadata | lengths})


def _is_down_projection(name: str) -> re.Match[str] | None:
    found = _TENSOR.search(name)
    return found if found and found[1] == "down" and name.endswith(".weight") else None


def _widths(text: Mapping[str, Any]) -> dict[str, int]:
    return {key: value for key, value in text.items() if _KEY.search(key) and isinstance(value, int)}
