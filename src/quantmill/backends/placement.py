"""This module decides whether transformers loads a model whole or walks it. Plans use it, so it imports no torch."""

import math

from quantmill.jobs.costs import TORCH_BYTES, Workload
from quantmill.model import shapes
from quantmill.model.shapes import PAGED_GROWTH
from quantmill.records.jobs import Spec
from quantmill.runtimes.runtime import BATCH_TOKENS, PASS_TOKENS
from quantmill.system.machine import Machine

_RAM_SHARE = 0.8  # The weights may take this much of the host's memory.
_CORE_WEIGHTS_PER_SECOND = 1e8  # Weights are read and unpacked to float32 at this rate.
_MOST_READING_CORES = 8


def generates(spec: Spec) -> bool:
    """Say whether the job has the model write, which takes a pass through all its weights for every token."""
    return spec.step in ("chat", "corpus") or bool(spec.settings.get("generates"))


def is_walked(parameters: int, machine: Machine, *, generating: bool = False) -> bool:
    """Say whether the model is too large to load. transformers unpacks any checkpoint to 16 bits a weight.

    A walk on a GPU is faster than moving weights there for each batch, so only generation spills to the host.
    """
    host_bytes = _RAM_SHARE * machine.ram_bytes if generating or not machine.gpu_bytes else 0
    return 2 * parameters > machine.gpu_room_bytes + host_bytes


def runs_in_float32(parameters: int, machine: Machine) -> bool:
    """Say whether the job's memory has ample room for float32, which most CPUs run far faster than 16 bits."""
    return not machine.gpu_bytes and 8 * parameters < machine.ram_bytes


def paged_bytes(work: Workload) -> int:
    """Return the size of the experts that stay on the host, if a model that only runs has no room on the GPU."""
    is_cramped = work.gpu and not shapes.has_room(work.counts.outer, work.counts.block, work.room_bytes)
    return work.shapes.paged_bytes if is_cramped else 0


def walk_bytes(work: Workload) -> int:
    """Estimate the memory of a walk: what lies outside the blocks, one block, and the hidden states of a pass."""
    part = max(work.shapes.blocks, key=lambda block: block.held_bytes)
    held_bytes = part.held_bytes
    if host_bytes := paged_bytes(work):
        held_bytes = host_bytes + max(block.resident_bytes for block in work.shapes.blocks)
    widths = (min(work.shapes.active_experts, n) * (rows + columns) for n, rows, columns in part.matrices.values())
    states = PASS_TOKENS * work.counts.hidden + max(BATCH_TOKENS, work.length) * sum(widths)
    return TORCH_BYTES + held_bytes + 4 * (work.counts.outer + states)


def walk_seconds(work: Workload, tokens: float) -> float:
    """Estimate the time to read the weights for each pass of these tokens, and to fetch any experts that are paged."""
    batches = math.ceil(tokens / (PAGED_GROWTH * BATCH_TOKENS)) if paged_bytes(work) else 0
    return math.ceil(tokens / PASS_TOKENS) * reading_seconds(work) + batches * work.turn_seconds


def reading_seconds(work: Workload) -> float:
    """Estimate the time to read and unpack every block of the source once."""
    unpacking_seconds = work.counts.parameters / _CORE_WEIGHTS_PER_SECOND / min(work.cores, _MOST_READING_CORES)
    return unpacking_seconds + work.paging_seconds(work.source_bytes)
