"""This module estimates the disk, memory and time of the tuned method's jobs, whole or by shares."""

from quantmill.corpus.windows import held_out
from quantmill.evaluate.first_tokens import LENGTH, WINDOWS
from quantmill.jobs.costs import LIBRARY_BYTES, PYTHON_BYTES, Cost, Workload
from quantmill.methods.tuned.memory import (
    BATCH_BYTES,
    BYTES_PER_WEIGHT,
    CHECKED_EVERY,
    DISTILLING_STEPS,
    calibration_footprint,
    first_tokens,
    hessian_entries,
    rounding_bytes,
    sequential_footprint,
)
from quantmill.methods.tuned.shares import Share
from quantmill.model.shapes import ModelShapes
from quantmill.records.jobs import Spec
from quantmill.runtimes.transformers import placement

_START_SECONDS = 20
_IDLE_BYTES = PYTHON_BYTES + LIBRARY_BYTES
_FLOAT32_SLOWDOWN = 8  # A GPU is assumed to take this much longer over experts that have no copy in bfloat16.
_SKETCH_BYTES = 4 * 64 * 64  # The sketch of the head or the embeddings takes this much for each column.


def gathers(spec: Spec) -> bool:
    """Say whether other jobs do this one's work on the blocks."""
    return "blocks_0" in spec.parents


def forwards(work: Workload) -> Cost:
    seconds = _START_SECONDS + _fraction(work) * (0.5 * work.tokens * _token_seconds(work) + _reading_seconds(work))
    return Cost(state_bytes := 2 * work.counts.hidden * work.tokens, _walk_bytes(work), seconds, state_bytes)


def backwards(work: Workload) -> Cost:
    tokens, state_bytes = _held_out_tokens(work), 2 * work.counts.hidden
    seconds = _START_SECONDS + 1.5 * max(_fraction(work), _outer_fraction(work)) * tokens * _token_seconds(work)
    seconds += 2 * _fraction(work) * _reading_seconds(work)
    scratch_bytes = state_bytes * (work.tokens + len(_blocks(work)) * tokens)
    return Cost(state_bytes * tokens, _walk_bytes(work), seconds, scratch_bytes)


def calibration(work: Workload) -> Cost:
    whole_seconds = 1.2 * work.tokens * _token_seconds(work) + work.rounding_seconds * (0.5 if work.gpu else 8)
    whole_seconds += 2 * _reading_seconds(work) + 0.6 * first_tokens(work.tokens) * _token_seconds(work)
    tokens, blocks = _held_out_tokens(work), _blocks(work)
    stored_bytes = sum(hessian_entries(work.shapes.blocks[index].matrices, tokens) for index in blocks)
    # Each block's input Hessians wait in bfloat16 for the way back, on which its statistics replace them.
    waiting_bytes = 2 * sum(hessian_entries(work.shapes.blocks[index].matrices, 0) for index in blocks)
    scratch_bytes = 2 * work.counts.hidden * (2 * work.tokens + len(blocks) * (tokens + first_tokens(work.tokens)))
    scratch_bytes += max(stored_bytes // 2, waiting_bytes - stored_bytes)
    scratch_bytes += work.counts.hidden * (2 * _SKETCH_BYTES + 16 * work.counts.hidden)  # So do the head's figures.
    seconds = _START_SECONDS + whole_seconds * (_fraction(work) or _outer_fraction(work))
    if "share" not in work.spec.settings:  # The reference runs the sweep over first tokens.
        seconds += _reading_seconds(work) + 0.5 * WINDOWS * LENGTH * _token_seconds(work)
    return Cost(stored_bytes, _walk_bytes(work), seconds, scratch_bytes)


def rounding(work: Workload) -> Cost:
    part = _fraction(work)
    peak_bytes = rounding_peak_bytes(work.shapes, work.limit_bytes, gpu=work.gpu)
    memory_bytes = work.bounded(peak_bytes if part else _IDLE_BYTES)
    seconds = 4 + (part or 1) * work.copying_seconds + part * work.rounding_seconds * (0.3 if work.gpu else 2)
    if "share" not in work.spec.settings:  # The file runs that sweep.
        seconds += work.running_seconds(WINDOWS * LENGTH)
    if work.spec.settings.get("effort") == "high":
        memory_bytes = sequential_footprint(work.shapes, work.length, eager=work.shapes.eager).planned_bytes(work)
        seconds += 5 * work.tokens * _token_seconds(work) + 2 * DISTILLING_STEPS * _reading_seconds(work)
        states = 3 + len(work.shapes.blocks) / CHECKED_EVERY  # The checked windows are the most at once.
        scratch_bytes = 2 * work.counts.parameters + int(2 * states * work.counts.hidden * work.tokens)
        return Cost(work.file_bytes, memory_bytes, seconds, scratch_bytes)
    return Cost(int((part or 1) * work.file_bytes), memory_bytes, seconds)


def rounding_peak_bytes(shapes: ModelShapes, limit_bytes: int | None, *, gpu: bool) -> int:
    """Estimate the memory of a rounding job. A GPU takes larger batches than a CPU, as far as the limit allows."""
    room_bytes = limit_bytes - _IDLE_BYTES if limit_bytes else BATCH_BYTES["gpu"]
    parameters = sum(part.parameters for part in [shapes.outer, *shapes.blocks])
    batch_bytes = min(BATCH_BYTES["gpu"], BYTES_PER_WEIGHT * parameters, room_bytes)
    return _IDLE_BYTES + max(rounding_bytes(shapes), gpu * batch_bytes)


def _token_seconds(work: Workload) -> float:
    in_float32 = work.gpu and any(block.uncopied for block in work.shapes.blocks)
    return work.token_seconds * (_FLOAT32_SLOWDOWN if in_float32 else 1)


def _reading_seconds(work: Workload) -> float:
    """Estimate the time to read and unpack every block once, which on a GPU is much of a walk."""
    return placement.walk_seconds(work, 1)


def _blocks(work: Workload) -> range:
    return range(0) if gathers(work.spec) else Share.of_job(work.spec).blocks(len(work.shapes.blocks))


def _fraction(work: Workload) -> float:
    return len(_blocks(work)) / len(work.shapes.blocks)


def _outer_fraction(work: Workload) -> float:
    return work.counts.outer / work.counts.active


def _held_out_tokens(work: Workload) -> int:
    return len(held_out(work.tokens // work.length, work.length)) * work.length


def _walk_bytes(work: Workload) -> int:
    shapes = work.shapes
    return calibration_footprint(shapes, _held_out_tokens(work), work.length, eager=shapes.eager).planned_bytes(work)
