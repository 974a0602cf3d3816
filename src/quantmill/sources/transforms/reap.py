"""This module ranks a model's experts by REAP's saliency, and writes the model without the least salient.

An expert's saliency is the mean, over the tokens that are routed to it, of its gate weight times its output's norm.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from quantmill.calibration import memory
from quantmill.calibration.walk import HIDDEN, CalibrationWalk, batched
from quantmill.errors import QuantmillError
from quantmill.model import experts
from quantmill.model.folder import read_json
from quantmill.model.shards import Shards
from quantmill.model.streamed import StreamedModel, empty_model
from quantmill.records.experts import Usage

_NUMBERED = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def measure(model: StreamedModel, windows: Sequence[Sequence[int]], scratch: Path) -> dict[str, Usage]:
    """Walk the model once, and return how each block's experts were used, by the block's name."""
    total, found = experts.count(read_json(model.checkpoint.folder / "config.json")), {}
    shapes = memory.shapes_of(model, [{}] * (1 + len(model.decoder_blocks)))
    together = memory.forward_footprint(shapes, len(windows[0])).fit(model, None)
    walk = CalibrationWalk(model, windows, batched(range(len(windows)), together), scratch)
    walk.embed()
    for index, block in enumerate(tqdm(walk.layers.blocks, "Ranking experts", unit="block")):
        stacks = [own for name, own in model.blocks[block].named_modules() if name.rpartition(".")[2] == "experts"]
        sums = torch.zeros(2, total, device=model.device)
        for stack in stacks:
            _watch(stack, sums)
        walk.forward(range(index, index + 1))
        walk.discard(HIDDEN, index)
        for stack in stacks:
            del stack.forward
            tokens, weighted = sums.cpu()
            if not weighted.isfinite().all():
                raise QuantmillError(f"the experts of {block} overflow on this text; check the model's weights")
            found[block] = Usage(tokens=tokens.long().tolist(), saliency=(weighted / tokens.clamp(min=1)).tolist())
    if not (found and all(any(usage.tokens) for usage in found.values())):
        raise QuantmillError("transformers runs this model's experts in a way that cannot be watched; do not prune it")
    return found


def _watch(stack: nn.Module, sums: Tensor) -> None:
    """Make a block's experts take each of a token's choices as a token of its own, which shows their outputs apart."""
    original = stack.forward

    def forward(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        active, places = chosen.shape[-1], chosen.flatten()
        outputs = original(hidden.repeat_interleave(active, 0), places[:, None], weights.reshape(-1, 1))
        norms = outputs.float().norm(dim=-1)
        sums.index_add_(1, places, torch.stack([torch.ones_like(norms), norms]))
        return outputs.view(len(hidden), active, -1).sum(1)  # type: ignore[no-any-return]

    stack.forward = forward


def choose(scores: Sequence[float], left: int, groups: int) -> list[int]:
    """Return the best experts of each group, in their order."""
    size = len(scores) // groups
    ranked = (sorted(range(first, first + size), key=lambda at: -scores[at]) for first in range(0, len(scores), size))
    return sorted(expert for group in ranked for expert in group[: left // groups])


def write(model: StreamedModel, kept: Mapping[str, Sequence[int]], target: Path, *, trust_remote_code: bool) -> None:
    """Copy the model a tensor at a time, with only these experts of each block."""
    checkpoint, shards = model.checkpoint, Shards(target)
    config = experts.pruned_config(read_json(checkpoint.folder / "config.json"), len(next(iter(kept.values()))))
    smaller, whole = _shapes(checkpoint.folder, config, trust_remote_code), model.module.state_dict()
    for name, keys in tqdm(model.sources.items(), "Pruning", unit="tensor"):
        if smaller[name] == whole[name].shape:
            for key in keys:
                shards.add(key, checkpoint.plain(key))
            continue
        own = next(list(some) for block, some in kept.items() if name.startswith(f"{block}."))
        for key in keys:
            if not (numbered := _NUMBERED.search(key)):
                tensor = checkpoint.plain(key)
                shards.add(
                    key, tensor.index_select(tensor.shape.index(_count(whole[name], smaller[name])), torch.tensor(own))
                )
            elif int(numbered[0]) in own:
                shards.add(_NUMBERED.sub(str(own.index(int(numbered[0]))), key), checkpoint.plain(key))
    shards.finish(checkpoint.folder, None)
    written = experts.pruned_config(read_json(target / "config.json"), experts.count(config))
    (target / "config.json").write_text(json.dumps(written, indent=2) + "\n")


def _count(whole: Tensor, smaller: torch.Size) -> int:
    return next(before for before, after in zip(whole.shape, smaller, strict=True) if before != after)


def _shapes(source: Path, config: Mapping[str, Any], trust_remote_code: bool) -> dict[str, torch.Size]:
    """Return the shapes of the model with this config. Those that differ from the source's go by expert."""
    with tempfile.TemporaryDirectory() as scratch:
        for code in source.glob("*.py"):
            shutil.copy(code, scratch)
        Path(scratch, "config.json").write_text(json.dumps(config))
        return {
            name: each.shape for name, each in empty_model(Path(scratch), trust_remote_code, None).state_dict().items()
        }
