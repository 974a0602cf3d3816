"""Scales for activations and for the cache must span the largest magnitudes that calibration text gives them."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from quantmill.calibration.walk import CalibrationWalk
from quantmill.errors import QuantmillError
from quantmill.methods.safetensors.refusals import NO_OWN_CACHE
from quantmill.model import caches


@dataclass
class Peaks:
    inputs: dict[str, Tensor] = field(default_factory=dict)  # The keys are parameters, whose experts share a peak.
    cached: dict[str, Tensor] = field(default_factory=dict)  # Each attention layer has those of its keys and values.


def measure(walk: CalibrationWalk, index: int, watched: Collection[str], *, cache: bool) -> Peaks:
    """Run a block, which the caller holds and has folded, or the head. `watched` names the parameters to watch."""
    found, part = Peaks(), walk.parts[index]
    layers = caches.attention_layers(walk.model.blocks[part], part) if cache and part else {}

    def watch(parameter: str, _matrix: int, inputs: Tensor) -> None:
        if parameter in watched and inputs.is_floating_point() and inputs.numel():
            peak = inputs.abs().amax()
            found.inputs[parameter] = torch.maximum(found.inputs.get(parameter, peak), peak)

    def note(layer: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        peaks = torch.stack([keys.abs().amax(), values.abs().amax()])
        found.cached[layer] = torch.maximum(found.cached.get(layer, peaks), peaks)
        return keys, values

    if any(not (hasattr(layer, "k_proj") or hasattr(layer, "qkv_proj")) for layer in layers.values()):
        raise QuantmillError(NO_OWN_CACHE)
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(caches.intercept(layer, partial(note, name)))
        if watched or layers:
            walk.observe(index, watch, walk.batches)
    if layers.keys() - found.cached.keys():
        raise QuantmillError(NO_OWN_CACHE)
    return found
