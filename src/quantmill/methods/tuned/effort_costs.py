"""These estimates give the memory, disk and time of `effort: high`. Plans use them too, so they need no torch."""

import math
from typing import NamedTuple

from quantmill.backends.placement import reading_seconds
from quantmill.calibration.costs import token_seconds
from quantmill.calibration.memory import LOGIT_TOKENS, Footprint, forward_footprint, token_bytes
from quantmill.corpus.windows import MOST_HELD_OUT_TOKENS
from quantmill.jobs.costs import Cost, Workload
from quantmill.methods.tuned import costs
from quantmill.methods.tuned.memory import rounding_bytes
from quantmill.model.shapes import ModelShapes, PartShapes

PART_TOKENS = 2**18  # The teacher is walked for this many tokens at a time.
REFITTED = ".ffn_down"

_MOST_REFIT_TOKENS = 2**20  # The refit keeps three hidden states of each token on disk.
_FEWEST_STEP_TOKENS, _MOST_STEPS = 2048, 1024
_BATCH_TOKENS = {False: 1024, True: 16384}  # A CPU wants a batch in its cache, and a GPU wants few launches.
_RESIDENT_BYTES = 1.4  # The student takes this much for each weight of a K or IQ type.
_START_SECONDS = 20
# For each token, the stages take as long as this many forward passes.
_REFIT_PASSES, _TRAINING_PASSES = 4, 4
_UNPACKED_PER_SECOND = 3e7  # The gguf package decodes this many weights.
_PCIE_BYTES_PER_SECOND = 1e10


class TrainingPlan(NamedTuple):
    step_windows: int
    batch_windows: int
    recomputes: bool  # Only the blocks' inputs are kept for the way back.
    resident_bytes: int  # The device has this room for the student's matrices.
    peak_bytes: int


def refit_tokens(model: ModelShapes, tokens: int) -> int:
    """Return how much of the training text the refit takes. A mixture of experts gains too little from one."""
    return 0 if any(block.experts for block in model.blocks) else min(tokens, _MOST_REFIT_TOKENS)


def refit_footprint(model: ModelShapes, length: int) -> Footprint:
    """Count a block as a walk does, with the gradient and the Hessians of its down projections."""

    def sums_bytes(block: PartShapes) -> int:
        shapes = [shape for name, shape in block.matrices.items() if REFITTED in name]
        return sum(4 * rows * columns + 15 * columns**2 for _, rows, columns in shapes)

    walk = forward_footprint(model, length)
    block_bytes = walk.block_bytes + max(map(sums_bytes, model.blocks))
    return walk._replace(
        fixed_bytes=max(walk.fixed_bytes, block_bytes + rounding_bytes(model)), block_bytes=block_bytes
    )


def training_footprint(model: ModelShapes, length: int) -> Footprint:
    """Count the least that training takes: two copies of the head, one matrix, and the input of every block."""
    matrices = [shape for block in model.blocks for shape in block.matrices.values()]
    largest = max(rows * columns for _, rows, columns in matrices)
    held_bytes = 4 * model.outer.parameters + 12 * largest + 20 * LOGIT_TOKENS * model.vocabulary
    width = model.outer.parameters // model.vocabulary
    each_bytes = token_bytes(model, length, eager=model.eager) + 4 * width * len(model.blocks)

    def with_student(walk: Footprint) -> Footprint:
        loading_bytes = walk.fixed_bytes + 2 * model.outer.parameters
        return walk._replace(fixed_bytes=loading_bytes, block_bytes=held_bytes, token_bytes=each_bytes)

    walk = forward_footprint(model, length)
    return with_student(walk)._replace(paged=walk.paged and with_student(walk.paged))


def plan_training(model: ModelShapes, length: int, tokens: int, room_bytes: int, *, gpu: bool) -> TrainingPlan:
    """Give the room first to the student's matrices, then to keeping activations, and then to larger batches."""
    step_windows = math.ceil(max(_FEWEST_STEP_TOKENS, tokens // _MOST_STEPS) / length)
    least = training_footprint(model, length)
    if least.paged and least.peak_bytes(1) > room_bytes:
        least = least.paged._replace(host_bytes=0)
    student_bytes = int(_RESIDENT_BYTES * sum(block.parameters for block in model.blocks))
    resident_bytes = max(0, min(student_bytes, room_bytes - least.peak_bytes(1)))
    kept = least._replace(token_bytes=len(model.blocks) * token_bytes(model, length, eager=model.eager) // 2)
    recomputes = kept.peak_bytes(1) + resident_bytes > room_bytes
    chosen = least if recomputes else kept
    counts = range(min(step_windows, _BATCH_TOKENS[gpu] // length), 1, -1)
    windows = next((count for count in counts if chosen.peak_bytes(count) + resident_bytes <= room_bytes), 1)
    return TrainingPlan(step_windows, windows, recomputes, resident_bytes, chosen.peak_bytes(windows) + resident_bytes)


def refit_share(model: ModelShapes, tokens: int) -> float:
    """Return the refit's share of the time of both stages."""
    refit_passes = _REFIT_PASSES * refit_tokens(model, tokens)
    return refit_passes / (refit_passes + _TRAINING_PASSES * tokens)


def teaching(work: Workload) -> Cost:
    seconds = _START_SECONDS + work.tokens * token_seconds(work) + _parts(work.tokens) * reading_seconds(work)
    state_bytes, memory_bytes = 2 * work.counts.hidden, forward_footprint(work.shapes, work.length).planned_bytes(work)
    return Cost(state_bytes * work.tokens, memory_bytes, seconds, state_bytes * min(work.tokens, PART_TOKENS))


def tuning(work: Workload) -> Cost:
    """Estimate a `tuned` job, which with high effort goes on from its rounding to a refit and to training."""
    rounding = costs.rounding(work)
    if work.spec.settings.get("effort") != "high":
        return rounding
    room_bytes = min(work.room_bytes, work.limit_bytes or work.room_bytes)
    plan = plan_training(work.shapes, work.length, work.tokens, room_bytes, gpu=work.gpu)
    refitted = refit_tokens(work.shapes, work.tokens)
    stages = 2 if refitted else 1
    seconds = rounding.seconds + (_REFIT_PASSES * refitted + _TRAINING_PASSES * work.tokens) * token_seconds(work)
    seconds += stages * (reading_seconds(work) + work.counts.parameters / _UNPACKED_PER_SECOND)
    seconds += (1 + stages) * (work.running_seconds(MOST_HELD_OUT_TOKENS) + work.copying_seconds)
    walked_bytes = max(0, work.counts.parameters - work.counts.outer - int(plan.resident_bytes / _RESIDENT_BYTES))
    is_cached = work.gpu and walked_bytes < work.machine.ram_bytes
    fetching_seconds = walked_bytes / _PCIE_BYTES_PER_SECOND if is_cached else work.paging_seconds(walked_bytes)
    seconds += 3 * fetching_seconds * work.tokens / (plan.batch_windows * work.length)
    refit_bytes = refit_footprint(work.shapes, work.length).planned_bytes(work) if refitted else 0
    memory_bytes = max(refit_bytes, work.bounded(plan.peak_bytes))
    scratch_bytes = work.file_bytes + max(8 * work.counts.hidden * refitted, walked_bytes)
    return Cost(work.file_bytes, max(rounding.memory_bytes, memory_bytes), seconds, scratch_bytes)


def _parts(tokens: int) -> int:
    return math.ceil(tokens / PART_TOKENS)
