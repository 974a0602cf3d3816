"""Measure the importance matrix on a calibration set."""

from quantmill import files
from quantmill.corpus import windows
from quantmill.jobs.harness import Job, main
from quantmill.methods import stock
from quantmill.records.results import CorpusResult, ImatrixResult


def run(job: Job) -> ImatrixResult:
    corpus = job.result("corpus", CorpusResult)
    with job.output() as path:
        text = windows.load(job.file("corpus"))
        warnings = stock.importance_matrix(job.engine, job.file("reference"), text, corpus.bos, path)
        return ImatrixResult(
            sha256=files.sha256(path),
            tokens=corpus.samples * corpus.length,
            engine=job.engine.info,
            warnings=[f"{job.spec.key['model']}: {warning}" for warning in warnings],
        )


if __name__ == "__main__":
    main(run)
