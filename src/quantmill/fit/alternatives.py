"""This module finds the changes that would make a model fit, and the best file after each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from quantmill.config import hardware
from quantmill.config.hardware import Device
from quantmill.fit import choice, constants, host, memory, offload
from quantmill.fit.advice import CandidateFile
from quantmill.fit.anatomy import Anatomy
from quantmill.fit.setup import Setup


class Remedy(NamedTuple):
    kind: str  # This names the thing that is changed, such as "cache".
    change: str
    candidate: CandidateFile
    setup: Setup


def best(model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup) -> CandidateFile | None:
    """Return the file to run, if the machine surely holds any of these."""
    chosen = choice.best(choice.options(model, ranked, setup))
    return next(candidate for candidate in ranked if candidate.name == chosen.name) if chosen else None


def find(model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup, table: Sequence[Device]) -> list[Remedy]:
    """For each thing that can be changed, return the least change after which a file fits, and the best such file."""
    found: dict[str, Remedy] = {}
    for kind, change, changed in _changes(model, ranked, setup, table):
        if kind not in found and (remedy := after(model, ranked, kind, change, changed)):
            found[kind] = remedy if setup.ram_gib else _without_ram(remedy)
    return list(found.values())


def with_ram(model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup) -> Remedy | None:
    """For a machine whose RAM is not given, return the better file that enough of it would run at a usable speed."""
    if setup.ram_gib or setup.offloads or not setup.can_offload:
        return None
    found = after(model, ranked, "offload", "", replace(setup, ram_gib=host.USUAL_GIB[-1]))
    if not (found and found.setup.offloads):
        return None
    is_usable = offload.decode_tps(model, found.candidate.sizes, found.setup) >= setup.min_tps
    return _without_ram(found) if is_usable else None


def _without_ram(remedy: Remedy) -> Remedy:
    """Take back the RAM that was assumed, so that the verdict says how much is needed."""
    return remedy._replace(setup=replace(remedy.setup, ram_gib=None))


def after(model: Anatomy, ranked: Sequence[CandidateFile], kind: str, change: str, changed: Setup) -> Remedy | None:
    """Return the file to run after a change, with the offload that it needs."""
    candidate = best(model, ranked, changed)
    if candidate is None:
        return None
    settled = offload.settle(model, candidate.sizes, changed)
    words = [offload.describe(model, settled) if settled != changed else "", change]
    return Remedy(kind, " and ".join(filter(None, words)) or "nothing on the CPU", candidate, settled)


def _changes(
    model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup, table: Sequence[Device]
) -> Iterator[tuple[str, str, Setup]]:
    """Yield the changes to try. Of those of one kind, the preferred comes first."""
    # Only a file's groups can keep it from running where a larger file does.
    by_size = sorted(ranked, key=lambda candidate: -candidate.sizes.file_bytes)
    smallest = list({candidate.sizes.group_size: candidate for candidate in by_size}.values())

    def runs(changed: Setup) -> bool:
        return any(offload.runs(model, candidate.sizes, changed) for candidate in smallest)

    for cache in setup.server.small_caches:
        yield "cache", f"a {cache} cache", replace(setup, cache_type=cache)
    step = constants.CONTEXT_STEP
    if steps := memory.most((setup.context - 1) // step, lambda count: runs(replace(setup, context=count * step))):
        yield "context", f"a context of {steps * step} tokens", replace(setup, context=steps * step)
    if count := memory.most(setup.sequences - 1, lambda count: runs(replace(setup, sequences=count))):
        yield "sequences", f"{count} sequence{'s' * (count > 1)} at once", replace(setup, sequences=count)
    if setup.can_offload:
        yield from _offloads(model, ranked, setup)

    own = setup.devices[0]
    alike = [device for device in table if (device.backend, device.unified) == (own.backend, own.unified)]
    cards: list[tuple[Device, ...]]
    cards = [(device,) for device in sorted(alike, key=lambda device: (device.memory_gib, -device.bandwidth_gbs))]
    largest = [own, cards[-1][0]] if cards and not own.unified else []
    cards += [(device,) * count for device in largest for count in range(2, constants.MOST_CARDS + 1)]
    if enough := next((devices for devices in cards if runs(replace(setup, devices=devices))), None):
        yield "devices", hardware.describe(enough), replace(setup, devices=enough)


def _offloads(model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup) -> Iterator[tuple[str, str, Setup]]:
    """Yield the setup with another offload than the one that was asked for, and then with more RAM."""
    free = replace(setup, gpu_layers=None, cpu_experts=0)
    smallest = min(ranked, key=lambda candidate: candidate.sizes.file_bytes)
    if not setup.ram_gib:
        wanted = with_ram(model, ranked, free)
        if gib := _usual_ram(model, wanted.candidate if wanted else smallest, free):
            yield "offload", "", replace(free, ram_gib=gib)
        return
    if setup.offloads:
        yield "offload", "", free
    for own in (setup, free):
        if (gib := _usual_ram(model, smallest, own)) > setup.ram_gib:
            yield "ram", f"{gib} GB of RAM", replace(own, ram_gib=gib)


def _usual_ram(model: Anatomy, candidate: CandidateFile, setup: Setup) -> int:
    """Return the least usual size of RAM with which a file runs, or 0 if there is none."""
    settled = offload.settle(model, candidate.sizes, replace(setup, ram_gib=host.USUAL_GIB[-1]))
    enough = (gib for gib in host.USUAL_GIB if memory.fits(model, candidate.sizes, replace(settled, ram_gib=gib)))
    return next(enough, 0)
