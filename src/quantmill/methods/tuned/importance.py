"""This module takes an importance matrix from a tuned calibration, so that stock files need no pass of their own."""

from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.config.expansion import Variant
from quantmill.jobs.costs import LIBRARY_BYTES, Cost
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.methods.tuned.method import add_calibration
from quantmill.methods.tuned.statistics import Statistics
from quantmill.records.jobs import Link
from quantmill.records.results import CorpusResult, ImatrixResult
from quantmill.runtimes.llamacpp import importance

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel


def add(model: "PlannedModel", variant: Variant) -> Link:
    parents = model.calibration(variant) | model.proven | {"statistics": add_calibration(model, variant)[0]}
    return model.add("shared_imatrix", [str(variant.calibration)], **parents)


def _write(job: Job) -> ImatrixResult:
    """Write the matrix of the blocks' tensors. As with llama-imatrix, the head and the embeddings have none."""
    statistics, corpus = Statistics.load(job.file("statistics")), job.result("corpus", CorpusResult)
    names = (name for name in statistics.tensors if name.startswith("blk."))
    entries = {name: [array.numpy() for array in statistics.importance(name)] for name in names}
    with job.output() as path:
        importance.write(path, entries, job.spec.key["corpus"], corpus.samples, corpus.length)
        warnings = importance.check(job.engine, job.file("reference"), path)
        return ImatrixResult(
            sha256=files.sha256(path),
            tokens=corpus.samples * corpus.length,
            engine=job.engine.info,
            warnings=[f"{job.spec.key['model']}: {warning}" for warning in warnings],
        )


REGISTERED = (
    JobKind(
        "shared_imatrix",
        ("model", "corpus"),
        _write,
        ImatrixResult,
        lambda work: Cost(size_bytes := work.counts.parameters // 500, LIBRARY_BYTES + 3 * size_bytes, 5),
        outputs=(paths.SHARED_IMATRIX,),
        most_cores=1,
    ),
)
