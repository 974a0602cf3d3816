"""This module finds how little of a file has to stay in the host's RAM for the GPUs to hold the rest."""

from dataclasses import replace

from quantmill.fit import memory, speed
from quantmill.fit.anatomy import Anatomy, Sizes
from quantmill.fit.setup import Setup


def least(model: Anatomy, sizes: Sizes, setup: Setup) -> Setup:
    """Return the setup with the least offload, whatever RAM that takes. It is unchanged if no offload is enough.

    A token reads few of the experts, so they go first. Whole layers follow only once all experts have gone.
    """

    def fits(changed: Setup) -> bool:
        return memory.fits(model, sizes, replace(changed, ram_gib=None))

    if fits(setup):
        return setup
    depth = len(model.layers) - 1
    all_experts = replace(setup, cpu_experts=depth if model.experts else 0)
    if model.experts and fits(all_experts):
        on_gpu = memory.most(depth - 1, lambda count: fits(replace(setup, cpu_experts=depth - count)))
        return replace(setup, cpu_experts=depth - on_gpu)
    layers = memory.most(depth, lambda count: fits(replace(all_experts, gpu_layers=count)))
    return replace(all_experts, gpu_layers=layers) if layers else setup


def settle(model: Anatomy, sizes: Sizes, setup: Setup) -> Setup:
    """Return the setup that a file is run with. If RAM is given and no offload is, it gets the least that it needs."""
    return least(model, sizes, setup) if setup.ram_gib and setup.can_offload and not setup.offloads else setup


def runs(model: Anatomy, sizes: Sizes, setup: Setup) -> bool:
    """Say whether the GPUs and the host together surely hold a file."""
    return memory.fits(model, sizes, settle(model, sizes, setup))


def decode_tps(model: Anatomy, sizes: Sizes, setup: Setup) -> float:
    """Estimate the speed of each sequence with a full context, and with the offload that the setup has."""
    return speed.Estimator(model, sizes, setup, memory.place(model, sizes, setup)).decode_tps(setup.context)


def describe(model: Anatomy, setup: Setup) -> str:
    """Word a setup's offload, as in "the experts of 12 layers on the CPU". The text is empty if there is none."""
    parts = []
    if setup.cpu_experts:
        parts.append(f"the experts of {setup.cpu_experts} layer{'s' * (setup.cpu_experts > 1)} on the CPU")
    if setup.gpu_layers is not None:
        depth = len(model.layers) - 1
        on_gpu = min(max(setup.gpu_layers - 1, 0), depth)  # llama.cpp counts the head as the first.
        parts.append(f"{on_gpu} of {depth} layers on the GPU")
    return ", ".join(parts)
