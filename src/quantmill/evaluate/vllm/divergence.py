"""This job compares the likeliest tokens that vLLM reports at each position of a text with the reference's."""

import numpy as np
from tqdm import tqdm

from quantmill.backends import vllm
from quantmill.corpus import windows
from quantmill.evaluate import divergence, scorer
from quantmill.jobs.harness import Job
from quantmill.maths import divergence as maths
from quantmill.records.results import CorpusResult
from quantmill.records.vllm import LOAD, DivergenceResult, LoadResult, TruncatedDivergence
from quantmill.runtimes.vllm import client

_WINDOWS_AT_ONCE = 2


def compare(job: Job) -> DivergenceResult:
    """Measure a file's divergence in vLLM, if it was loaded there."""
    if job.result(LOAD, LoadResult).status != "loaded":
        return DivergenceResult(found=None)
    corpus, reference = job.result("corpus", CorpusResult), divergence.reference_scores(job)
    tokens = [window.tokens for window in windows.load(job.file("corpus"))]
    shape = (len(tokens), len(tokens[0]) - 1)
    vocabulary = vllm.text_config(job)["vocab_size"]
    dtype, logprobs = scorer.stored_dtype(reference, shape, vocabulary), min(job.spec.settings["logprobs"], vocabulary)
    klds, agreed, nll, covered = np.zeros((4, *shape))
    with vllm.load(job, len(tokens[0]) + 1, _WINDOWS_AT_ONCE, scores=True) as loaded:
        outputs = loaded.client.run((client.scoring(window, logprobs) for window in tokens), _WINDOWS_AT_ONCE)
        for output in tqdm(outputs, "Scoring", len(tokens), unit="window"):
            window, (ids, log_probs) = output.request, output.prompt_scores(shape[1])
            sketch = np.fromfile(reference, dtype, shape[1], offset=window * shape[1] * dtype.itemsize)
            klds[window], covered[window] = maths.truncated_kld(sketch, ids[:, 1:], log_probs[:, 1:])
            agreed[window], nll[window] = maths.same_listed_top(sketch, ids[:, 1:], log_probs[:, 1:]), -log_probs[:, 0]
    found = TruncatedDivergence(
        **scorer.summary(klds, agreed, nll, corpus.groups),
        corpus_sha256=corpus.sha256,
        engine=loaded.engine,
        logprobs=logprobs,
        covered=float(covered.mean()),
    )
    return DivergenceResult(found=found)
