"""This module chooses the file to run on a machine, and the files that trade its quality for speed or the reverse."""

from collections.abc import Sequence
from typing import NamedTuple

from quantmill.fit import constants, memory, offload
from quantmill.fit.advice import CandidateFile
from quantmill.fit.anatomy import Anatomy
from quantmill.fit.setup import Setup


class Option(NamedTuple):
    """This is a file that a machine surely holds."""

    name: str
    near_lossless: bool
    needs_ram: bool  # It runs only with an offload that was not asked for.
    decode_tps: float
    is_usable: bool  # It needs no RAM, or is fast enough with it.


def options(model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup) -> list[Option]:
    """Return those of the files that the machine holds, in their order, which is from the best to the worst."""
    found = []
    for candidate in ranked:
        settled = offload.settle(model, candidate.sizes, setup)
        if memory.fits(model, candidate.sizes, settled):
            needs_ram, decode_tps = settled != setup, offload.decode_tps(model, candidate.sizes, settled)
            is_usable = not needs_ram or decode_tps >= setup.min_tps
            found.append(Option(candidate.name, candidate.near_lossless, needs_ram, decode_tps, is_usable))
    return found


def best(found: Sequence[Option]) -> Option | None:
    """Return the best option at a usable speed, or the best of the fastest if none has one.

    A file that the GPUs hold alone, and that is hard to tell from the original, is not given up for a slower one.
    """
    alone = _alone(found)
    if alone and alone.near_lossless:
        return alone
    usable = [option for option in found if option.is_usable]
    if usable or not found:
        return next(iter(usable), None)
    fastest_tps = max(option.decode_tps for option in found)
    return next(option for option in found if option.decode_tps >= constants.NEARLY_AS_FAST * fastest_tps)


def trades(found: Sequence[Option], chosen: Option) -> list[Option]:
    """Return the fastest of the better options, the best that is clearly faster, and the best that needs no RAM."""
    place = found.index(chosen)
    better = [option for option in found[:place] if option.needs_ram]
    worse = found[place + 1 :] if chosen.needs_ram else []
    faster = (option for option in worse if constants.NEARLY_AS_FAST * option.decode_tps > chosen.decode_tps)
    wanted = [max(better, key=lambda option: option.decode_tps, default=None), next(faster, None), _alone(worse)]
    return [option for option in found if option in wanted]


def _alone(found: Sequence[Option]) -> Option | None:
    return next((option for option in found if not option.needs_ram), None)
