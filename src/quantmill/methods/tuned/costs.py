"""These estimates give the disk, memory and time of rounding a tuned GGUF, whole or by ranges of blocks."""

from quantmill.backends.placement import reading_seconds
from quantmill.calibration.costs import block_fraction
from quantmill.calibration.sweep import LENGTH, WINDOWS
from quantmill.jobs.costs import LIBRARY_BYTES, PYTHON_BYTES, Cost, Workload
from quantmill.methods.hollow import has_holes
from quantmill.methods.tuned.memory import BATCH_BYTES, BYTES_PER_WEIGHT, rounding_bytes
from quantmill.model.shapes import ModelShapes

_IDLE_BYTES = PYTHON_BYTES + LIBRARY_BYTES
# The solver touches these bytes of a GPU's memory for each weight. Its launches take at most an H100's whole time.
_SOLVING = (1200, 3.7e-9)


def rounding(work: Workload) -> Cost:
    part = block_fraction(work)
    peak_bytes = rounding_peak_bytes(
        work.shapes, min(work.limit_bytes or work.room_bytes, work.room_bytes), gpu=work.gpu
    )
    memory_bytes = work.bounded(peak_bytes if part else _IDLE_BYTES)
    solving_seconds = work.solving_seconds(*_SOLVING) if work.gpu else 2 * work.rounding_seconds
    loading_seconds = reading_seconds(work) if has_holes(work.spec) else work.paging_seconds(2 * work.counts.parameters)
    seconds = 4 + (part or 1) * work.copying_seconds + part * (loading_seconds + solving_seconds)
    if "share" not in work.spec.settings:  # The file runs the sweep over first tokens.
        seconds += work.running_seconds(WINDOWS * LENGTH)
    return Cost(int((part or 1) * work.file_bytes), memory_bytes, seconds)


def rounding_peak_bytes(shapes: ModelShapes, limit_bytes: int | None, *, gpu: bool) -> int:
    """Estimate the memory of a rounding job. A GPU takes larger batches than a CPU, as far as the limit allows."""
    room_bytes = limit_bytes - _IDLE_BYTES if limit_bytes else BATCH_BYTES["gpu"]
    parameters = sum(part.parameters for part in [shapes.outer, *shapes.blocks])
    batch_bytes = min(BATCH_BYTES["gpu"], BYTES_PER_WEIGHT * parameters, room_bytes)
    return _IDLE_BYTES + max(rounding_bytes(shapes), batch_bytes if gpu else 0)
