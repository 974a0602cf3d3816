"""This job merges an adapter into its base. Every later job of the model reads the result as its weights."""

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.jobs.costs import TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.model import file_selection, folder, weight_files
from quantmill.records.lock import ModelPin
from quantmill.records.results import WeightsResult


def merge(job: Job) -> WeightsResult:
    """Merge a LoRA adapter into its base model, one tensor at a time."""
    from quantmill.sources.transforms import lora

    base, adapter = job.result("weights", WeightsResult), job.result("download", ModelPin)
    place, trusted = folder.locate(adapter, list(adapter.files)), base.trust_remote_code
    weight_files.check(place / name for name in adapter.weight_files)
    with folder.view(base, job.spec.key["model"], weights=True) as source, job.output() as path:
        try:
            lora.merge(source, place, list(adapter.files), path, trust_remote_code=trusted)
        except QuantmillError as error:
            raise QuantmillError(f"{adapter.source} cannot be merged into {base.pin.source}: {error}") from error
    return WeightsResult(pin=file_selection.pin_local(str(job.spec.link.artifact)), trust_remote_code=trusted)


def _cost(work: Workload) -> Cost:
    """Stacked experts are merged a block at a time, in float32."""
    counts = work.counts
    held_bytes = max(block.held_bytes for block in work.shapes.blocks) if counts.active < counts.parameters else 0
    return Cost(2 * counts.parameters, TORCH_BYTES + held_bytes + 12 * counts.largest, 10 + 2 * work.copying_seconds)


REGISTERED = (
    JobKind("merge", ("model",), merge, WeightsResult, _cost, outputs=(paths.MERGED,), most_cores=4, intermediate=True),
)
