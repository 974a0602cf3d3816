"""Sketch the unquantized model's next-token distributions on an evaluation set."""

from quantmill.corpus import windows
from quantmill.evaluate import divergence
from quantmill.jobs.harness import Job, main
from quantmill.records.results import CorpusResult, Divergence
from quantmill.runtimes.llamacpp.runtime import open_scorers


def run(job: Job) -> Divergence:
    corpus = job.result("corpus", CorpusResult)
    tokens = [window.tokens for window in windows.load(job.file("corpus"))]
    with job.output() as path, open_scorers(job.engine, job.file("reference"), corpus.length) as runtimes:
        figures = divergence.score_reference(runtimes, tokens, path, job.threads)
        return Divergence(**figures, corpus_sha256=corpus.sha256, engine=job.engine.info)


if __name__ == "__main__":
    main(run)
