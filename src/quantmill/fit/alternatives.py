"""This module finds the changes that would make a model fit, and the best file after each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from quantmill.config import hardware
from quantmill.config.hardware import Device
from quantmill.fit import constants, host, memory
from quantmill.fit.advice import CandidateFile
from quantmill.fit.anatomy import Anatomy
from quantmill.fit.setup import Setup


class Remedy(NamedTuple):
    kind: str  # This names the thing that is changed, such as "cache".
    change: str
    candidate: CandidateFile
    setup: Setup


def best(model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup) -> CandidateFile | None:
    """Return the first of these files that surely fits."""
    return next((candidate for candidate in ranked if memory.fits(model, candidate.sizes, setup)), None)


def find(model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup, table: Sequence[Device]) -> list[Remedy]:
    """For each thing that can be changed, return the least change after which a file fits, and the best such file."""
    found: dict[str, Remedy] = {}
    for kind, change, changed in _changes(model, ranked, setup, table):
        if kind not in found and (candidate := best(model, ranked, changed)):
            found[kind] = Remedy(kind, change, candidate, changed)
    return list(found.values())


def _changes(
    model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup, table: Sequence[Device]
) -> Iterator[tuple[str, str, Setup]]:
    """Yield the changes to try. Of those of one kind, the preferred comes first."""
    for cache in setup.server.small_caches:
        yield "cache", f"a {cache} cache", replace(setup, cache_type=cache)
    if context := max(memory.longest_context(model, candidate.sizes, setup) for candidate in ranked):
        yield "context", f"a context of {context} tokens", replace(setup, context=context)
    if count := memory.most(setup.sequences - 1, lambda n: bool(best(model, ranked, replace(setup, sequences=n)))):
        yield "sequences", f"{count} sequence{'s' * (count > 1)} at once", replace(setup, sequences=count)
    yield from _offloads(model, ranked, setup)

    own = setup.devices[0]
    alike = [device for device in table if (device.backend, device.unified) == (own.backend, own.unified)]
    cards: list[tuple[Device, ...]]
    cards = [(device,) for device in sorted(alike, key=lambda device: (device.memory_gib, -device.bandwidth_gbs))]
    largest = [own, cards[-1][0]] if cards and not own.unified else []
    for devices in cards + [(device,) * count for device in largest for count in range(2, constants.MOST_CARDS + 1)]:
        yield "devices", hardware.describe(devices), replace(setup, devices=devices)


def _offloads(model: Anatomy, ranked: Sequence[CandidateFile], setup: Setup) -> Iterator[tuple[str, str, Setup]]:
    """Yield ways to keep a part in the host's RAM, and then the same with more RAM.

    A token reads few experts, so they go there for the best file that the RAM is known to hold. Otherwise the smallest
    file is taken, which needs the least RAM and is slowed the least.
    """
    smallest = min(ranked, key=lambda candidate: candidate.sizes.file_bytes)
    for candidate in ranked if setup.ram_gib and model.experts else ():
        found = _least_offload(model, candidate, setup)
        if found and found[1].gpu_layers == setup.gpu_layers and memory.fits(model, candidate.sizes, found[1]):
            yield "offload", *found
            return
    if not (found := _least_offload(model, smallest, setup)):
        return
    change, changed = found
    if memory.fits(model, smallest.sizes, changed):
        yield "offload", change, changed
        return
    for gib in host.USUAL_GIB:
        yield "ram", " and ".join(filter(None, [change, f"{gib} GB of RAM"])), replace(changed, ram_gib=gib)


def _least_offload(model: Anatomy, candidate: CandidateFile, setup: Setup) -> tuple[str, Setup] | None:
    """Return the setup that moves the least to the host for the GPUs to hold the rest, whatever RAM that takes."""

    def fits(changed: Setup) -> bool:
        return memory.fits(model, candidate.sizes, replace(changed, ram_gib=None))

    depth = len(model.layers) - 1
    if fits(setup):
        return "", setup
    if spare := memory.most(depth, lambda count: fits(replace(setup, cpu_experts=depth + 1 - count))):
        return f"the experts of {depth + 1 - spare} layers on the CPU", replace(setup, cpu_experts=depth + 1 - spare)
    if layers := memory.most(depth, lambda count: fits(replace(setup, gpu_layers=count))):
        return f"{layers} of {depth + 1} layers on the GPU", replace(setup, gpu_layers=layers)
    return None
