"""The plan fills in the keys of a model that say how its costliest passes are done, where the config leaves them out.

A choice goes into the plan's own copy of the config, so a release repeats it. Once a result rests on it, it is kept.
"""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from quantmill.config.expansion import Variant
from quantmill.config.models import STAND_IN_BITS, Config, Model
from quantmill.errors import QuantmillError
from quantmill.fit import host
from quantmill.jobs.pins import Pins
from quantmill.jobs.sizes import SizedModel
from quantmill.model import walkable
from quantmill.plan import kept_models
from quantmill.records.jobs import Manifest
from quantmill.records.lock import ModelPin
from quantmill.records.steps import job_kinds
from quantmill.system import slurm
from quantmill.system.machine import Machine, this_machine

_ANSWER_GATES = ("max_task_drop", "min_agreement", "min_tool_calls")  # These need the reference's own answers.
_MATRIX_STEPS = ("imatrix", "shared_imatrix")
_MOST_GROWTH = 4  # A reference is at most this many times as large as its source.


def settle(config: Config, pins: Pins, machine: Machine | None = None) -> Config:
    """Return the config with each model's `stand_in`, `hollow` and `imatrix`. The variants get the last too."""
    last, models = kept_models.last_plan(), []
    earlier = dict(zip(last.pins, last.config["models"], strict=False)) if last else {}
    for model in config.models:
        name = model.catalog_name
        open_variants = [variant for variant in pins.variants[name] if _leaves_matrix_open(config, variant)]
        chosen: dict[str, Any] = {}
        if model.stand_in is None:
            chosen["stand_in"] = _stand_in(config, model, pins.models[name], machine)
            if last and _has_run(
                last, name, ("reference_scores", "reference_walk", "imatrix", "corpus", "evaluation_text")
            ):
                chosen["stand_in"] = earlier[name].get("stand_in") or (chosen["stand_in"] and False)
        if model.hollow is None and (model.stand_in or chosen.get("stand_in")):
            chosen["hollow"] = _can_be_hollow(pins.models[name]) or None
            if last and _has_run(last, name, ["parity"]):
                chosen["hollow"] = earlier[name].get("hollow") or (chosen["hollow"] and False)
        if model.imatrix is None and open_variants:
            can_share = _can_share(model, pins.models[name], open_variants, pins.variants[name])
            chosen["imatrix"] = "shared" if can_share else None
            if last and _has_run(last, name, _MATRIX_STEPS):
                chosen["imatrix"] = earlier[name].get("imatrix") or (chosen["imatrix"] and "own")
            elif can_share and _has_only_own_matrices(name):  # The stock files have been out of the config for a while.
                chosen["imatrix"] = "own"
        models.append(model.model_copy(update={key: value for key, value in chosen.items() if value is not None}))
        if matrix := models[-1].imatrix:
            pins.variants[name] = [
                variant.model_copy(update={"imatrix": matrix}) if variant in open_variants else variant
                for variant in pins.variants[name]
            ]
    return config.model_copy(update={"models": models})


def _has_run(last: Manifest, name: str, steps: Collection[str]) -> bool:
    """Say whether a job of these steps has finished that had the model's reference, or its stand-in, as a parent.

    Any record in the job's place counts, because a migration gives records other fingerprints than the last plan's.
    """
    own = (spec for spec in last.jobs if spec.step in steps and spec.key.get("model") == name)
    return any("reference" in spec.parents and Path(spec.link.record).exists() for spec in own)


def _has_only_own_matrices(name: str) -> bool:
    """Say whether llama-imatrix has measured this model, and no calibration has given it an importance matrix."""
    own, shared = (Path(job_kinds()[step].record.format(model=name, corpus="")).parent for step in _MATRIX_STEPS)
    return any(own.glob("*.json")) and not any(shared.glob("*.json"))


def _leaves_matrix_open(config: Config, variant: Variant) -> bool:
    """Say whether this is a stock file with an importance matrix, whose entry does not say where that comes from."""
    entries = config.variants if variant.owner is None else config.models[variant.owner].variants or []
    is_given = "imatrix" in entries[variant.entry].model_fields_set
    return variant.method == "stock" and bool(variant.calibration) and not is_given


def _can_share(model: Model, pin: ModelPin, stock: Sequence[Variant], every: Sequence[Variant]) -> bool:
    """Say whether tuned files are calibrated on the text of these stock files, and get all that llama-imatrix would."""
    calibrated = [(own.calibration, own.pruning) for own in every if own.method == "tuned" and not own.pad]
    if pin.is_gguf or model.calibration_images or any((v.calibration, v.pruning) not in calibrated for v in stock):
        return False
    sized = SizedModel(pin, [], None, {}, [])
    # transformers multiplies with no counterpart of the two halves of latent attention, or of one of Llama 4's experts.
    has_halves = any("attn_k_b" in name for block in sized.shapes.blocks for name in block.matrices)
    return bool(sized.outline) and sized.shapes.pageable and not has_halves


def _stand_in(config: Config, model: Model, pin: ModelPin, machine: Machine | None) -> str | None:
    """Return the largest type that the machine holds, if it cannot hold the reference and can do without it."""
    room_bytes = _room_bytes(machine)
    if pin.is_gguf or model.reference != "gguf" or _MOST_GROWTH * pin.weight_bytes <= room_bytes:
        return None
    if any(getattr(config.gates, gate) is not None for gate in _ANSWER_GATES):
        return None
    try:
        walkable.check(pin)
    except QuantmillError:
        return None
    sized = SizedModel(pin, [], None, {}, [])
    if sized.reference_bytes > room_bytes and not machine and shutil.which("sinfo"):  # Jobs may go to larger nodes.
        room_bytes = max([room_bytes, *(node.memory_mb * 2**20 for node in slurm.nodes(needed=False) or ())])
    if sized.reference_bytes <= room_bytes:
        return None
    fitting = (kind for kind, bits in STAND_IN_BITS.items() if sized.parameters * bits / 8 <= room_bytes)
    return next(fitting, [*STAND_IN_BITS][-1])


def _can_be_hollow(pin: ModelPin) -> bool:
    """Say whether this is a mixture of experts without an encoder, which a reference would hold at twice its size."""
    if pin.shape.quantization != "fp8" or pin.shape.towers:
        return False
    shapes = SizedModel(pin, [], None, {}, []).shapes
    return shapes.pageable and sum(bool(block.experts) for block in shapes.blocks) > 1


def _room_bytes(machine: Machine | None) -> float:
    """Return the size of the largest file that a machine runs without reading it from disk again and again."""
    if machine:
        return machine.ram_bytes + machine.gpu_room_bytes
    here = this_machine()
    return host.capacity_bytes(here.ram_bytes / 2**30) + here.gpu_room_bytes
