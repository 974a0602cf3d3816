"""Compare a variant's next-token distributions with the reference's."""

from quantmill.corpus import windows
from quantmill.errors import QuantmillError
from quantmill.evaluate import divergence
from quantmill.jobs.harness import Job, main
from quantmill.jobs.running import EvaluatedModel
from quantmill.records.results import CorpusResult, Divergence


def run(job: Job) -> Divergence:
    corpus, reference = job.result("corpus", CorpusResult), job.file("reference_scores")
    if job.result("reference_scores", Divergence).corpus_sha256 != corpus.sha256:
        raise QuantmillError(f"{reference} was scored on another build of the corpus; delete it and run again")
    tokens = [window.tokens for window in windows.load(job.file("corpus"))]
    subject = EvaluatedModel(job)
    with subject.scorers(corpus.length) as runtimes:
        figures = divergence.score_variant(runtimes, tokens, reference, job.threads)
    return Divergence(**figures, corpus_sha256=corpus.sha256, engine=subject.info)


if __name__ == "__main__":
    main(run)
