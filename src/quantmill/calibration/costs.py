"""These estimates give the disk, memory and time of a calibration, whole or by ranges of blocks."""

from quantmill.backends import placement
from quantmill.calibration.memory import calibration_footprint, first_tokens, hessian_entries
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.sweep import LENGTH, WINDOWS
from quantmill.corpus.windows import held_out
from quantmill.jobs.costs import Cost, Workload
from quantmill.records.jobs import Spec

_START_SECONDS = 20
_FLOAT32_SLOWDOWN = 8  # A GPU is assumed to take this much longer over experts that have no copy in bfloat16.
_SKETCH_BYTES = 4 * 64 * 64  # The sketch of the head or the embeddings takes this much for each column.


def gathers(spec: Spec) -> bool:
    """Say whether other jobs do this one's work on the blocks."""
    return "blocks_0" in spec.parents


def forwards(work: Workload) -> Cost:
    seconds = _START_SECONDS + block_fraction(work) * (0.5 * work.tokens * token_seconds(work) + reading_seconds(work))
    state_bytes = 2 * work.counts.hidden * work.tokens
    return Cost(state_bytes, _walk_bytes(work), seconds, state_bytes)


def backwards(work: Workload) -> Cost:
    tokens, state_bytes = _held_out_tokens(work), 2 * work.counts.hidden
    seconds = _START_SECONDS + 1.5 * max(block_fraction(work), _outer_fraction(work)) * tokens * token_seconds(work)
    seconds += 2 * block_fraction(work) * reading_seconds(work)
    scratch_bytes = state_bytes * (work.tokens + len(_blocks(work)) * tokens)
    return Cost(state_bytes * tokens, _walk_bytes(work), seconds, scratch_bytes)


def calibration(work: Workload) -> Cost:
    whole_seconds = 1.2 * work.tokens * token_seconds(work) + work.rounding_seconds * (0.5 if work.gpu else 8)
    whole_seconds += 2 * reading_seconds(work) + 0.6 * first_tokens(work.tokens) * token_seconds(work)
    tokens, blocks = _held_out_tokens(work), _blocks(work)
    hessian_bytes = sum(hessian_entries(work.shapes.blocks[index].matrices, tokens) for index in blocks)
    stored_bytes = hessian_bytes + _sample_bytes(work, blocks)
    # Each block's input Hessians wait in bfloat16 for the way back, on which its statistics replace them.
    waiting_bytes = 2 * sum(hessian_entries(work.shapes.blocks[index].matrices, 0) for index in blocks)
    kept_tokens = tokens + first_tokens(work.tokens) // 2  # First tokens pass through only half of the blocks.
    scratch_bytes = 2 * work.counts.hidden * (2 * work.tokens + len(blocks) * kept_tokens)
    scratch_bytes += max(hessian_bytes // 2, waiting_bytes - stored_bytes)
    scratch_bytes += work.counts.hidden * (2 * _SKETCH_BYTES + 16 * work.counts.hidden)  # So do the head's figures.
    seconds = _START_SECONDS + whole_seconds * (block_fraction(work) or _outer_fraction(work))
    if "share" not in work.spec.settings:  # The reference runs the sweep over first tokens.
        seconds += reading_seconds(work) + 0.5 * WINDOWS * LENGTH * token_seconds(work)
    return Cost(stored_bytes, _walk_bytes(work), seconds, scratch_bytes)


def token_seconds(work: Workload) -> float:
    in_float32 = work.gpu and any(block.uncopied for block in work.shapes.blocks)
    return work.token_seconds * (_FLOAT32_SLOWDOWN if in_float32 else 1)


def reading_seconds(work: Workload) -> float:
    """Estimate the time to read and unpack every block once, which on a GPU is much of a walk."""
    return placement.walk_seconds(work, 1)


def _sample_bytes(work: Workload, blocks: range) -> int:
    """Count the rows of each matrix that are kept for trials, in bfloat16."""
    shapes = (shape for index in blocks for shape in work.shapes.blocks[index].matrices.values())
    return sum(2 * max(64, 8 * count) * columns for count, _, columns in shapes)


def _blocks(work: Workload) -> range:
    return range(0) if gathers(work.spec) else BlockRange.of_job(work.spec.settings).blocks(len(work.shapes.blocks))


def block_fraction(work: Workload) -> float:
    return len(_blocks(work)) / len(work.shapes.blocks)


def _outer_fraction(work: Workload) -> float:
    return work.counts.outer / work.counts.active


def _held_out_tokens(work: Workload) -> int:
    return len(held_out(work.tokens // work.length, work.length)) * work.length


def _walk_bytes(work: Workload) -> int:
    shapes = work.shapes
    return calibration_footprint(shapes, _held_out_tokens(work), work.length).planned_bytes(work)
