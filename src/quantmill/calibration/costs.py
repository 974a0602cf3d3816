"""These estimates give the disk, memory and time of a calibration, whole or by ranges of blocks."""

from quantmill.backends.placement import reading_seconds
from quantmill.calibration.memory import (
    Arrangement,
    calibration_footprint,
    first_tokens,
    forward_windows,
    hessian_entries,
)
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.sweep import LENGTH, WINDOWS
from quantmill.corpus.windows import held_out
from quantmill.jobs.costs import Cost, Workload
from quantmill.records.jobs import Spec

_START_SECONDS = 20
_FLOAT32_SLOWDOWN = 8  # A GPU is assumed to take this much longer over experts that have no copy in bfloat16.
_CPU_SHARE = 0.55  # A CPU takes this share of llama.cpp's time for the products of a walk.
_HESSIAN_SHARE = 0.7  # Adding a token to the Hessians takes this share of the work of passing it through the model.
_FINISHING = (500, 3e-9)  # Factors and trials take these bytes of a GPU's memory, and these seconds, for each weight.
_SKETCH_BYTES = 4 * 64 * 64  # The sketch of the head or the embeddings takes this much for each column.


def gathers(spec: Spec) -> bool:
    """Say whether other jobs do this one's work on the blocks."""
    return "blocks_0" in spec.parents


def forwards(work: Workload) -> Cost:
    seconds = _START_SECONDS + block_fraction(work) * (_passing_seconds(work, work.tokens, 0) + reading_seconds(work))
    state_bytes = 2 * work.counts.hidden * work.tokens
    return _walk_cost(work, state_bytes, seconds, state_bytes)


def backwards(work: Workload) -> Cost:
    tokens, state_bytes = _held_out_tokens(work), 2 * work.counts.hidden
    seconds = _START_SECONDS + max(block_fraction(work), _outer_fraction(work)) * _passing_seconds(work, 0, tokens)
    seconds += 2 * block_fraction(work) * reading_seconds(work)
    scratch_bytes = state_bytes * (work.tokens + len(_blocks(work)) * tokens)
    return _walk_cost(work, state_bytes * tokens, seconds, scratch_bytes)


def calibration(work: Workload) -> Cost:
    tokens, blocks = _held_out_tokens(work), _blocks(work)
    # First tokens pass through only half of the blocks.
    whole_seconds = _passing_seconds(work, work.tokens - tokens, tokens + first_tokens(work.tokens) // 2)
    whole_seconds += _HESSIAN_SHARE * (work.tokens - tokens) * _product_seconds(work) + 2 * reading_seconds(work)
    whole_seconds += work.solving_seconds(*_FINISHING) if work.gpu else 8 * work.rounding_seconds
    hessian_bytes = sum(hessian_entries(work.shapes.blocks[index].matrices, tokens) for index in blocks)
    stored_bytes = hessian_bytes + _sample_bytes(work, blocks)
    # Each block's input Hessians wait in bfloat16 for the way back, on which its statistics replace them.
    waiting_bytes = 2 * sum(hessian_entries(work.shapes.blocks[index].matrices, 0) for index in blocks)
    kept_tokens = tokens + first_tokens(work.tokens) // 2
    scratch_bytes = 2 * work.counts.hidden * (2 * work.tokens + len(blocks) * kept_tokens)
    scratch_bytes += max(hessian_bytes // 2, waiting_bytes - stored_bytes)
    scratch_bytes += work.counts.hidden * (2 * _SKETCH_BYTES + 16 * work.counts.hidden)  # So do the head's figures.
    seconds = _START_SECONDS + whole_seconds * (block_fraction(work) or _outer_fraction(work))
    if "share" not in work.spec.settings:  # The reference runs the sweep over first tokens.
        seconds += reading_seconds(work) + _passing_seconds(work, WINDOWS * LENGTH, 0)
    return _walk_cost(work, stored_bytes, seconds, scratch_bytes)


def token_seconds(work: Workload) -> float:
    in_float32 = work.gpu and any(block.uncopied for block in work.shapes.blocks)
    return work.token_seconds * (_FLOAT32_SLOWDOWN if in_float32 else 1)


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


def _arrangement(work: Workload) -> Arrangement:
    return calibration_footprint(work.shapes, _held_out_tokens(work), work.length).planned(work)


def _walk_cost(work: Workload, disk_bytes: int, seconds: float, scratch_bytes: int) -> Cost:
    found = _arrangement(work)
    return Cost(disk_bytes, found.peak_bytes, seconds, scratch_bytes, found.host_bytes)


def _product_seconds(work: Workload) -> float:
    """Estimate the time for one token's products with the weights. Paged experts are multiplied in bfloat16."""
    if not work.gpu:
        return _CPU_SHARE * work.token_seconds
    return work.token_seconds if _arrangement(work).host_bytes else token_seconds(work)


def _passing_seconds(work: Workload, forward_tokens: int, returning_tokens: int) -> float:
    """Estimate the time to pass some tokens through all blocks, and others twice forwards and once back."""
    found, seconds = _arrangement(work), (forward_tokens + 3 * returning_tokens) * _product_seconds(work)
    if not (work.gpu and found.host_bytes):
        return seconds
    batches = forward_tokens / forward_windows(work.shapes, found.windows, paged=True) / work.length
    return seconds + (batches + 3 * returning_tokens / found.windows / work.length) * work.turn_seconds
