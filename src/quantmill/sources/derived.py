"""This module has what the jobs share that derive one model from another, as by pruning or padding it."""

from quantmill.errors import QuantmillError
from quantmill.jobs.costs import TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.records.results import FileResult, WeightsResult
from quantmill.sources import conversion


def convert(job: Job, role: str, fault: str, key: str) -> FileResult:
    """Convert the job's weights, and prove the result against the model that the parent `role` has for transformers."""
    from quantmill.evaluate import parity

    made, model = conversion.convert(job), job.result(role, WeightsResult)
    mismatch = parity.check(job.engine, job.spec.link.artifact, model, job.spec.key["model"]).mismatch
    if mismatch and not job.spec.settings["allow_mismatch"]:
        raise QuantmillError(f"{fault}: {mismatch}. Remove `{key}`")
    return made


def copying_cost(work: Workload) -> Cost:
    return Cost(work.file_bytes, TORCH_BYTES + 8 * work.counts.largest, 10 + 2 * work.copying_seconds)


def conversion_cost(work: Workload) -> Cost:
    copying, proving = copying_cost(work), conversion.parity_cost(work)
    return Cost(copying.disk_bytes, max(copying.memory_bytes, proving.memory_bytes), copying.seconds + proving.seconds)
