"""Measure the importance matrix on a calibration set."""

from quantmill import files
from quantmill.corpus import windows
from quantmill.methods import stock
from quantmill.records.results import CorpusResult, ImatrixResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> ImatrixResult:
    corpus = job.result("corpus", CorpusResult)
    with job.output() as path:
        stock.importance_matrix(job.engine, job.file("reference"), windows.load(job.file("corpus")), corpus.bos, path)
        return ImatrixResult(sha256=files.sha256(path), tokens=corpus.samples * corpus.length, engine=job.engine.info)


if __name__ == "__main__":
    main(run)
