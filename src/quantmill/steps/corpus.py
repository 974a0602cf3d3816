"""Cut a corpus into windows of one model's tokens, generating those that the model writes itself."""

from collections import Counter

import numpy as np

from quantmill import files
from quantmill.config.models import Corpus
from quantmill.corpus import build, carried, generate, windows
from quantmill.errors import QuantmillError
from quantmill.jobs.harness import Job, main
from quantmill.jobs.running import source_tokenizer
from quantmill.model import tokenizer
from quantmill.records.results import CorpusResult, SourceShare
from quantmill.runtimes.llamacpp.runtime import open_runtime


def run(job: Job) -> CorpusResult:
    with source_tokenizer(job) as encoder:
        if 0 < encoder.context < (length := job.spec.settings["length"]):  # the plan knows that of other sources
            raise QuantmillError(
                f"windows of {length} tokens are more than the model's context of {encoder.context}; lower `length`"
            )
        if "carried" in job.spec.settings:
            with job.output() as path:
                return carried.take(job.spec, encoder.template_tokens(), path)
        return _build(job, encoder)


def _build(job: Job, encoder: tokenizer.Tokenizer) -> CorpusResult:
    corpus, length = Corpus.model_validate(job.spec.settings["corpus"]), job.spec.settings["length"]

    def generated(index: int, count: int) -> list[list[int]]:
        split, random = corpus.sources[index].split, np.random.default_rng([corpus.seed, index])
        sequences = generate.batch_size(count, length)
        with open_runtime(job.engine, job.file("reference"), length=length, sequences=sequences) as runtime:
            ends = runtime.end_tokens()
            return list(
                generate.windows(runtime, encoder, ends, split=split, count=count, length=length, random=random)
            )

    built, warnings = build.build(job.spec.key["corpus"], corpus, length, job.file("documents"), encoder, generated)
    counts = Counter(window.source for window in built)
    with job.output() as path:
        windows.save(built, path)
        return CorpusResult(
            sha256=files.sha256(path),
            samples=len(built),
            length=length,
            seed=corpus.seed,
            bos=encoder.bos,
            sources=[SourceShare(source=source.label, windows=counts[i]) for i, source in enumerate(corpus.sources)],
            template_tokens=encoder.template_tokens(),
            warnings=warnings,
        )


if __name__ == "__main__":
    main(run)
