"""SINQ variants have the layout of the `sinq` package, extended to fused experts. docs/catalog.md describes it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantmill.errors import QuantmillError
from quantmill.quant.uniform import BYTE_STEPS, Scales, Uniform

METHOD = "sinq"
SIDECAR = "model.safetensors.index.json.meta.json"
FORMAT_VERSION = 1

_WORDS = {2: torch.uint8, 3: torch.int32, 4: torch.uint8, 5: torch.int32, 6: torch.int32, 8: torch.uint8}

PARTS = ("W_q", "meta.scale2", *(f"meta.{which}.{part}" for which in ("scale", "zero") for part in "xsm"))


def derived_buffers(module: torch.nn.Module) -> dict[str, Tensor]:
    """Return the buffers that transformers computes, such as rotary frequencies, which `sinq` wants stored."""
    stored = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if name not in stored}


def pack(
    grid: Uniform, levels: Tensor, scales: Scales, columns: Tensor, dtype: torch.dtype, *, square: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a layer's tensors and settings. Each matrix of `levels`, an expert or a band, has its own `columns`."""
    sets, rows, width = levels.shape
    group = width // scales.scale.shape[2]
    multiples, zeros, unit = scales.scale / scales.unit, (scales.zero - grid.lowest) / grid.zero_step, scales.unit
    if square:
        multiples, zeros, unit, columns = multiples.mT, zeros.mT, unit.mT, columns.reshape(-1, 1, group)
    shape = [sets * width // group, group, 1] if square else [sets * rows * width // group, 1]
    tensors = {"W_q": _interleaved((levels - grid.lowest).reshape(-1, group), grid.bits), "meta.scale2": columns.half()}
    for name, steps, step in (("scale", multiples, unit), ("zero", zeros, unit.new_full([1], grid.zero_step))):
        tensors[f"meta.{name}.x"] = steps.round().clamp(0, BYTE_STEPS).to(torch.uint8)
        tensors |= {f"meta.{name}.s": step, f"meta.{name}.m": step.new_zeros(1)}
    packing = f"{grid.bits}bit_{'u8' if _WORDS[grid.bits] == torch.uint8 else 32}"
    settings = {"nbits": grid.bits, "group_size": group, "shape": [sets * rows, width], "axis": 1}
    settings |= {"method": "sinq_quantAux", "packing": packing if grid.bits < 8 else None, "view_as_float": False}
    settings |= {"tiling_mode": "2D" if square else "1D", "compute_dtype": str(dtype)}
    return tensors, settings | {"scale.shape": shape, "zero.shape": shape}


def unpack(parts: Mapping[str, Tensor], settings: Mapping[str, Any], expert: int | None = None) -> Tensor:
    """Return a layer's weights, or those of one of its experts."""
    if settings.get("format_version", 1) > FORMAT_VERSION:
        raise QuantmillError("these SINQ weights are from a newer quantmill; upgrade it")
    (rows, width), group, sets = settings["shape"], settings["group_size"], len(parts["meta.scale.x"])
    share, shares = (0, 1) if expert is None else (expert, settings["experts"])
    own, groups = slice(share * sets // shares, (share + 1) * sets // shares), rows * width // group // shares

    def decoded(name: str) -> Tensor:
        stored = (parts[f"meta.{name}.{part}"] for part in "xsm")
        steps, step, least = (part[own] if part.dim() == 3 else part for part in stored)
        values = steps * step + least
        return values.mT if settings["tiling_mode"] == "2D" else values

    scale, columns = decoded("scale"), parts["meta.scale2"].view(sets, 1, width)[own].float()
    levels = _separated(parts["W_q"], settings["nbits"], share * groups, groups).view(len(scale), -1, width)
    levels = levels.unflatten(2, (scale.shape[2], -1))
    values: Tensor = levels.sub_(decoded("zero")[..., None]).mul_(scale[..., None]).flatten(2).mul_(columns)
    if "experts" not in settings:
        return values.view(rows, width)
    values = values.view(-1, width) if expert is not None else values.view(settings["experts"], -1, width)
    if not settings["transposed"]:
        return values
    return values.mT.contiguous() if expert is None else values.mT


def _interleaved(codes: Tensor, bits: int) -> Tensor:
    """The groups are cut into as many runs as a word has room for, and the first run gets the highest bits."""
    count = 8 * _WORDS[bits].itemsize // bits
    runs = functional.pad(codes.to(_WORDS[bits]), (0, 0, 0, -len(codes) % count)).chunk(count)
    words = runs[0]
    for run in runs[1:]:
        words = words << bits | run
    return words


def _separated(words: Tensor, bits: int, first: int, count: int) -> Tensor:
    """Return the codes of `count` groups as floats, from the group `first` on."""
    codes = torch.empty(count, words.shape[1], device=words.device)
    for run, shift in enumerate(reversed(range(0, 8 * words.dtype.itemsize // bits * bits, bits))):
        offset = run * len(words) - first  # The run starts at this row of `codes`.
        start, end = max(offset, 0), min(offset + len(words), count)
        if start < end:
            codes[start:end] = words[start - offset : end - offset] >> shift & (1 << bits) - 1
    return codes
