"""This job compares the likeliest tokens that vLLM reports at each position of a text with the reference's."""

from collections.abc import Iterator

from tqdm import tqdm

from quantmill.backends import vllm
from quantmill.evaluate import divergence, scorer
from quantmill.jobs.harness import Job
from quantmill.maths import divergence as maths
from quantmill.maths.tally import Scores, Tally
from quantmill.records.results import CorpusResult
from quantmill.records.vllm import LOAD, DivergenceResult, LoadResult, TruncatedDivergence
from quantmill.runtimes.vllm import client

_WINDOWS_AT_ONCE = 2


def compare(job: Job) -> DivergenceResult:
    """Measure a file's divergence in vLLM, if it was loaded there."""
    if job.result(LOAD, LoadResult).status != "loaded":
        return DivergenceResult(found=None)
    corpus, reference = job.result("corpus", CorpusResult), divergence.reference_scores(job)
    vocabulary = vllm.text_config(job)["vocab_size"]
    sketches, logprobs = scorer.Sketches(reference, vocabulary), min(job.spec.settings["logprobs"], vocabulary)
    running: dict[int, scorer.Passage] = {}

    def requests() -> Iterator[client.VllmRequest]:
        for number, passage in enumerate(scorer.passages(divergence.scored_windows(job))):
            running[number] = passage
            yield client.scoring(passage.tokens, logprobs)

    tally, covered = Tally(), 0.0
    with (
        vllm.load(job, divergence.longest_window(job) + 1, _WINDOWS_AT_ONCE, scores=True) as loaded,
        tqdm(desc="Scoring", total=sketches.count, unit="token") as progress,
    ):
        for output in loaded.client.run(requests(), _WINDOWS_AT_ONCE):
            passage = running.pop(output.request)
            ids, log_probs = output.prompt_scores(len(passage.tokens) - 1)
            ids, log_probs = ids[passage.positions], log_probs[passage.positions]
            sketch = sketches.read(passage.first, len(ids))
            klds, shared = maths.truncated_kld(sketch, ids[:, 1:], log_probs[:, 1:])
            agreed = maths.same_listed_top(sketch, ids[:, 1:], log_probs[:, 1:])
            tally.add(passage.document, Scores(klds, agreed, -log_probs[:, 0]))
            covered += float(shared.sum())
            progress.update(len(ids))
    figures = tally.figures()
    sketches.check_count(figures["tokens"])
    found = TruncatedDivergence(
        **figures,
        corpus_sha256=corpus.sha256,
        engine=loaded.engine,
        logprobs=logprobs,
        covered=covered / figures["tokens"],
    )
    return DivergenceResult(found=found)
