"""Measure a file's divergence by position, and its retrieval by depth, with one type of cache."""

from functools import partial

from quantmill.config.gguf_types import CACHE_BITS
from quantmill.corpus import windows
from quantmill.evaluate import divergence, likelihood, retrieval
from quantmill.fit.anatomy import anatomy
from quantmill.jobs.harness import Job, main
from quantmill.maths.divergence import mean_and_stderr
from quantmill.records.accuracy import LongContextResult
from quantmill.records.outline import Outline
from quantmill.runtimes.llamacpp.runtime import open_runtime


def run(job: Job) -> LongContextResult:
    cache, texts = job.spec.key["cache"], [window.tokens for window in windows.load(job.file("corpus"))]
    result = partial(LongContextResult, cache_type=cache, length=len(texts[0]), engine=job.engine.info)
    if CACHE_BITS[cache] < 16 and not anatomy(job.result("outline", Outline)).quantizable_cache:
        return result(skipped="the model's heads do not divide into the cache's blocks")
    room = likelihood.cache_size_for([likelihood.Request(texts[0], 1)])
    sizes = {"length": room.tokens, "sequences": room.sequences}
    with open_runtime(job.engine, job.file("file"), **sizes, shared=True, check=False, cache_type=cache) as runtime:
        encode = partial(runtime.tokenize, add_special=False)
        found = retrieval.measure(runtime, texts, job.spec.settings["depths"], encode, room)
        klds, agreed, _ = divergence.compare([runtime], texts, job.file("reference_scores"), job.threads)
    kld, stderr = mean_and_stderr(klds)
    return result(kld=kld, kld_stderr=stderr, positions=divergence.by_position(klds, agreed), retrieval=found)


if __name__ == "__main__":
    main(run)
