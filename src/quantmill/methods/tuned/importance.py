"""An importance matrix can come from a calibration's statistics, so that stock files need no pass of their own."""

from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.calibration.store import Statistics
from quantmill.config.expansion import Variant
from quantmill.jobs.costs import LIBRARY_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.methods.statistics import add_calibration
from quantmill.records.jobs import Link
from quantmill.records.results import CorpusResult, ImatrixResult
from quantmill.runtimes.llamacpp import importance

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel


def add(model: "PlannedModel", variant: Variant) -> Link:
    parents = model.calibration(variant) | model.proven | {"statistics": add_calibration(model, variant)}
    return model.add("shared_imatrix", [str(variant.calibration)], **parents)


def _write(job: Job) -> ImatrixResult:
    """Write the matrix of the blocks' tensors. As with llama-imatrix, the head and the embeddings have none."""
    statistics, corpus = Statistics.load(job.file("statistics")), job.result("corpus", CorpusResult)
    names = (name for name in statistics.tensors if name.startswith("blk."))
    entries = {name: [array.numpy() for array in statistics.squares(name)] for name in names}
    with job.output() as path:
        importance.write(path, entries, job.spec.key["corpus"], corpus.samples, corpus.length)
        warnings = importance.check(job.engine, job.file("reference"), path)
        return ImatrixResult(
            sha256=files.sha256(path),
            tokens=corpus.samples * corpus.length,
            engine=job.engine.info,
            warnings=[f"{job.spec.key['model']}: {warning}" for warning in warnings],
        )


def _cost(work: Workload) -> Cost:
    size_bytes = work.counts.parameters // 500
    return Cost(size_bytes, LIBRARY_BYTES + 3 * size_bytes, 5)


REGISTERED = (
    JobKind(
        "shared_imatrix",
        ("model", "corpus"),
        _write,
        ImatrixResult,
        _cost,
        outputs=(paths.SHARED_IMATRIX,),
        most_cores=1,
    ),
)
