"""This module turns the targets of `quantmill make` into variants: a tuned file, and a stock one to compare it with."""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

from quantmill import text
from quantmill.config import config_file, expansion, hardware
from quantmill.config.gguf_types import FLOAT_TYPES
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import FitTarget
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, memory
from quantmill.fit.setup import Setup
from quantmill.jobs.sizes import SizedModel

USUAL_TYPE, USUAL_CONTEXT = "Q4_K_M", 8192
# A target that is a size or a GPU is compared with the largest of these types that meets it.
LADDER = [
    *("IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_M", "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_M", "Q3_K_M", "Q3_K_L"),
    *("IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
]

Entry = dict[str, Any]


class MakeTarget(NamedTuple):
    """A target is the key and the value that a tuned variant would have in a config, such as `size: 12GB`."""

    key: str
    value: Any

    @property
    def fit(self) -> FitTarget | None:
        return FitTarget.model_validate(self.value) if self.key == "fit" else None

    def __str__(self) -> str:
        if fit := self.fit:
            return f'--gpu "{fit.gpu}" --context {fit.context}'
        return f"--{'quant' if self.key == 'match' else self.key} {self.value}"


def asked(arguments: argparse.Namespace) -> list[MakeTarget]:
    if arguments.context and not arguments.gpu:
        raise QuantmillError('--context needs a device to fit the file to; add one, such as --gpu "RTX 4090"')
    kinds = [kind.upper() for word in arguments.quant for kind in word.replace(",", " ").split() or [word]]
    found = [MakeTarget("match", kind) for kind in dict.fromkeys(kinds)]
    found += [MakeTarget("size", size) for size in dict.fromkeys(arguments.size)]
    if arguments.gpu:  # As for `quantmill fit`, several devices make one machine.
        found.append(
            MakeTarget("fit", {"gpu": " + ".join(arguments.gpu), "context": arguments.context or USUAL_CONTEXT})
        )
    return found or [MakeTarget("match", USUAL_TYPE)]


def entries(target: MakeTarget, model: SizedModel | None, *, stock_only: bool) -> Iterator[Entry]:
    """Yield the config's entries for a target, the stock one first. Only a size or a GPU needs the model's sizes."""
    kind = _stock_type(target, model, stock_only) if model and target.key != "match" else target.value
    yield {"method": "stock", "type": kind}
    if not (stock_only or target.value in FLOAT_TYPES):
        yield {"method": "tuned", target.key: target.value}


def _stock_type(target: MakeTarget, model: SizedModel, stock_only: bool) -> str:
    """Return the largest stock type that meets a size or fits a GPU. To compare with, the smallest one will do."""
    if not model.outline and stock_only:
        raise QuantmillError(f"{target}: the sizes of stock files are unknown, as {model.problem}; use --quant")
    if not target.fit:
        fitting = [kind for kind in LADDER if model.recipe_bytes(kind) <= parse_bytes(target.value)]
    elif model.outline:
        setup = Setup.of(target.fit, hardware.resolve(target.fit.gpu, model.devices))
        fitting = [kind for kind in LADDER if memory.fits(anatomy.anatomy(model.outline), model.stock[kind], setup)]
    else:
        fitting = [USUAL_TYPE]
    smallest = min(LADDER, key=model.recipe_bytes)
    if stock_only and not fitting:
        size = text.size(model.recipe_bytes(smallest))
        raise QuantmillError(f"{target} is too small: the smallest stock file, {smallest}, has {size}; allow more")
    # Where several types fall back to the same size, the last of them is the best.
    return max(reversed(fitting), key=model.recipe_bytes, default=smallest)


def name_of(entry: Entry, raw: dict[str, Any]) -> str:
    """Return the name that an entry has in the catalog of this config."""
    return expansion.variants(config_file.parse(raw | {"variants": [entry]}))[0].name
