"""This module turns the targets of `quantmill make` into variants: a tuned file, and another to compare it with."""

import argparse
import re
from typing import Any, NamedTuple

from quantmill import text
from quantmill.cli.draft import DraftConfig, Entry, absolute
from quantmill.config import hardware
from quantmill.config.gguf_types import FLOAT_TYPES
from quantmill.config.methods import MLX, known_methods
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import FitTarget
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, memory, offload
from quantmill.fit.anatomy import Anatomy, Sizes
from quantmill.fit.setup import Setup
from quantmill.jobs.sizes import SizedModel

USUAL_TYPE, USUAL_CONTEXT = "Q4_K_M", 8192
USUAL_MLX_BPW = 4.5  # mlx-lm's own 4-bit files have this many, with their scales.
_RIVAL = "theirs"
# A target that is a size or a GPU is compared with the largest of these types that meets it.
LADDER = [
    *("IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_M", "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_M", "Q3_K_M", "Q3_K_L"),
    *("IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
]


class MakeTarget(NamedTuple):
    """A target is the key and the value that a tuned variant would have, such as `size: 12GB`, or a file to `beat`."""

    key: str
    value: Any

    @property
    def fit(self) -> FitTarget | None:
        return FitTarget.model_validate(self.value) if self.key == "fit" else None

    @property
    def needs_sizes(self) -> bool:
        """Say whether its stock file is chosen by size."""
        return self.key in ("size", "bpw", "fit")

    def __str__(self) -> str:
        if fit := self.fit:
            ram = f" --ram {self.value['ram']}" if fit.ram else ""
            return f'--gpu "{fit.gpu}"{ram} --context {fit.context}'
        if self.key == "bpw":
            return f"--quant {self.value:g}bpw"
        return f"--{'quant' if self.key == 'match' else self.key} {self.value}"


class Made(NamedTuple):
    target: MakeTarget
    names: list[str]  # These are the target's rows. If there are two, the second is compared with the first.


def parse_kld(word: str) -> float:
    if not re.fullmatch(r"\s*\d*\.?\d+(e-?\d)?\s*", word, re.IGNORECASE) or not float(word):
        raise ValueError(f'"{word}" is not a KLD; write a number above 0, such as 0.05')
    return float(word)


def asked(arguments: argparse.Namespace) -> list[MakeTarget]:
    for flag in ("context", "ram"):
        if getattr(arguments, flag) and not arguments.gpu:
            raise QuantmillError(f'--{flag} needs a device to fit the file to; add one, such as --gpu "RTX 4090"')
    is_mlx = arguments.format == MLX
    kinds = [kind.upper() for word in arguments.quant for kind in word.replace(",", " ").split() or [word]]
    found = [_quant(kind, is_mlx=is_mlx) for kind in dict.fromkeys(kinds)]
    for key, values in {"size": arguments.size, "kld": arguments.kld, "beat": map(absolute, arguments.beat)}.items():
        found += [MakeTarget(key, value) for value in dict.fromkeys(values)]
    if arguments.gpu:  # As for `quantmill fit`, several devices make one machine.
        ram = {"ram": arguments.ram} if arguments.ram else {}
        machine = {"gpu": " + ".join(arguments.gpu), **ram, "context": arguments.context or USUAL_CONTEXT}
        found.append(MakeTarget("fit", machine))
    return found or [MakeTarget("bpw", USUAL_MLX_BPW) if is_mlx else MakeTarget("match", USUAL_TYPE)]


def _quant(kind: str, *, is_mlx: bool) -> MakeTarget:
    if bits := re.fullmatch(r"([1-9]\d?(?:\.\d+)?)BPW", kind):
        return MakeTarget("bpw", float(bits[1]))
    if is_mlx:
        raise QuantmillError(f'--quant: an MLX file has no type "{kind}"; give its bits per weight, such as 4.5bpw')
    return MakeTarget("match", kind)


def style(arguments: argparse.Namespace) -> Entry:
    """Return the keys that the flags give to each tuned entry, and refuse the flags that do not go together."""
    is_mlx = arguments.format == MLX
    keys = {"kld": "kld", "beat": "match", "effort": "effort", "tokens": "tokens", "gpu": "fit"}
    for flag in (flag for flag in keys if getattr(arguments, flag) not in (None, [], "normal")):
        if arguments.stock and flag != "gpu":
            raise QuantmillError(f"--{flag} needs a tuned file, and --stock makes none; leave one of them out")
        if keys[flag] not in known_methods()["tuned"][arguments.format].keys:
            raise QuantmillError(f"--{flag} does not apply to --format {arguments.format}; leave one of them out")
    if is_mlx and arguments.stock:
        raise QuantmillError("--stock makes llama.cpp's own GGUF; leave it out for --format mlx")
    if arguments.tokens and arguments.effort == "normal":
        raise QuantmillError("--tokens is the text that --effort high trains on; leave one of the two flags out")
    found = {
        "format": MLX if is_mlx else None,
        "effort": "high" if arguments.effort == "high" or arguments.tokens else None,
        "tokens": arguments.tokens,
    }
    return {key: value for key, value in found.items() if value}


def add(draft: DraftConfig, target: MakeTarget, keys: Entry, model: SizedModel | None, *, stock_only: bool) -> Made:
    """Add a target's entries to a project. `keys` are those of a tuned one. Only some targets need a `model`."""
    names, aim = [], {target.key: target.value}
    is_tuned = not (stock_only or target.value in FLOAT_TYPES)
    if target.key == "beat":
        names.append(draft.add_existing(target.value, _RIVAL))
        aim = {"match": names[0]}
    elif target.key == "match" or (model and target.needs_sizes):
        kind = _stock_type(target, model, stock_only) if model and target.needs_sizes else target.value
        corpus = {"calibration": keys["calibration"]} if "calibration" in keys else {}
        names.append(draft.add({"method": "stock", "type": kind, **corpus}))
    if is_tuned:
        names.append(draft.add({"method": "tuned", **aim, **keys}))
    return Made(target, names)


def runs(model: Anatomy, sizes: Sizes, setup: Setup) -> bool:
    """Say whether a stock file meets a machine as a tuned one must, with nothing but experts in the host's RAM."""
    return offload.runs(model, sizes, setup) if model.experts else memory.fits(model, sizes, setup)


def _stock_type(target: MakeTarget, model: SizedModel, stock_only: bool) -> str:
    """Return the largest stock type that meets a size or fits a GPU. To compare with, the smallest one will do."""
    if not model.outline and stock_only:
        raise QuantmillError(f"{target}: the sizes of stock files are unknown, as {model.problem}; use --quant")
    if not target.fit:
        most_bytes = target.value * model.parameters / 8 if target.key == "bpw" else parse_bytes(target.value)
        fitting = [kind for kind in LADDER if model.recipe_bytes(kind) <= most_bytes]
    elif model.outline:
        setup = Setup.of(target.fit, hardware.resolve(target.fit.gpu, model.devices))
        fitting = [kind for kind in LADDER if runs(anatomy.anatomy(model.outline), model.stock[kind], setup)]
    else:
        fitting = [USUAL_TYPE]
    smallest = min(LADDER, key=model.recipe_bytes)
    if stock_only and not fitting:
        size = text.size(model.recipe_bytes(smallest))
        raise QuantmillError(f"{target} is too small: the smallest stock file, {smallest}, has {size}; allow more")
    # Where several types fall back to the same size, the last of them is the best.
    return max(reversed(fitting), key=model.recipe_bytes, default=smallest)
