"""These jobs build the calibration and evaluation sets, and check that the two do not overlap."""

import math
import platform
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from quantmill import files, paths
from quantmill.backends import transformers
from quantmill.config.corpora import Corpus
from quantmill.corpus import build, carried, generate, local, overlap, sampler, windows
from quantmill.errors import QuantmillError
from quantmill.jobs.costs import LIBRARY_BYTES, TORCH_BYTES, Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.tokenizers import source_tokenizer
from quantmill.model import tokenizer
from quantmill.records.jobs import Spec
from quantmill.records.results import (
    CorpusResult,
    DocumentsResult,
    FileResult,
    OverlapResult,
    SourceShare,
)
from quantmill.runtimes.llamacpp.runtime import open_runtime
from quantmill.runtimes.runtime import Runtime


def draw_documents(job: Job) -> DocumentsResult:
    """Draw a corpus's documents from its files and datasets. This does not depend on a model."""
    corpus = Corpus.model_validate(job.spec.settings["corpus"])
    left_out: dict[int, Counter[str]] = {}
    with job.output() as path:
        sampler.save(sampler.draw(corpus, job.spec.settings["commits"], left_out), path)
        warnings = [
            f"corpora.{job.spec.key['corpus']}.sources[{index}] holds more than is read: {local.listing(counts)}"
            for index, counts in left_out.items()
            if counts
        ]
        return DocumentsResult(sha256=files.sha256(path), python=platform.python_version(), warnings=warnings)


def cut_windows(job: Job) -> CorpusResult:
    """Cut a corpus into windows of one model's tokens, generating those that the model writes itself."""
    with source_tokenizer(job, uses_torch=transformers.is_unconverted(job.spec)) as encoder:
        if (
            0 < encoder.context < (length := job.spec.settings["length"])
        ):  # The plan checks this for all but GGUF sources.
            raise QuantmillError(
                f"windows of {length} tokens are more than the model's context of {encoder.context}; lower `length`"
            )
        if "carried" in job.spec.settings:
            with job.output() as path:
                return carried.take(job.spec, None if job.edits.is_revised else encoder.template_tokens(), path)
        return _build(job, encoder)


def _gains_from_blas(job: Job) -> bool:
    """Say whether the engine has BLAS but no kernels for this CPU, as the packaged one does. Experts never use BLAS."""
    engine, tensors = job.engine, job.result("reference", FileResult).tensor_types
    return (
        engine.uses_blas and "AVX2" in engine.info.missing_cpu_features and not any("_exps" in name for name in tensors)
    )


def _open_writer(job: Job, length: int, sequences: int) -> AbstractContextManager[Runtime]:
    """Open the reference, or its stand-in, for it to write text."""
    if not transformers.is_unconverted(job.spec):
        return open_runtime(job.engine, job.file("reference"), length=length, sequences=sequences)
    if (runtime := transformers.reference_runtime(job)).walks:
        raise QuantmillError(
            "the model is too large for transformers to write text with on this hardware; "
            "calibrate and evaluate on corpora without `builtin: generated`"
        )
    return nullcontext(runtime)


def _build(job: Job, encoder: tokenizer.Tokenizer) -> CorpusResult:
    corpus, length = Corpus.model_validate(job.spec.settings["corpus"]), job.spec.settings["length"]

    def generated(index: int, count: int) -> list[list[int]]:
        split, random = corpus.sources[index].split_name, np.random.default_rng([corpus.seed, index])
        size = generate.batch_size(count, length)
        is_gguf = not transformers.is_unconverted(job.spec)
        padded = generate.padded_size(size, length) if is_gguf and _gains_from_blas(job) else 0
        with _open_writer(job, length, padded or size) as runtime:
            options: dict[str, Any] = {"split": split, "count": count, "length": length, "sequences": padded}
            return list(generate.windows(runtime, encoder, runtime.end_tokens(), random=random, **options))

    name = job.spec.key["corpus"]
    built, warnings, groups = build.build(name, corpus, length, job.file("documents"), encoder, generated)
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
            template_sha256=encoder.template_sha256,
            groups=groups,
        )


def check_overlap(job: Job) -> OverlapResult:
    """Warn if an evaluation set shares text with a calibration set."""
    tokens = {role: [window.tokens for window in windows.load(job.file(role))] for role in job.spec.parents}
    evaluation, template = tokens.pop("corpus"), job.result("corpus", CorpusResult).template_tokens
    shares = {
        job.spec.parents[role].key["corpus"]: overlap.shared_share(evaluation, calibration, template)
        for role, calibration in tokens.items()
    }
    warnings = [
        f"{job.spec.key['model']}: evaluation set {job.spec.key['corpus']} overlaps calibration set {name} in "
        f"{share:.0%} of its tokens, which flatters the variants calibrated on it; evaluate on other text"
        for name, share in shares.items()
        if share >= overlap.NOTABLE_SHARE
    ]
    return OverlapResult(shares=shares, warnings=warnings)


def _generated_share(spec: Spec) -> float:
    """Return the share of a corpus's windows that the model has to write."""
    corpus = Corpus.model_validate(spec.settings["corpus"])
    generated = sum(source.weight for source in corpus.sources if source.builtin == "generated")
    return 0 if "carried" in spec.settings else generated / sum(source.weight for source in corpus.sources)


def _corpus_cost(work: Workload) -> Cost:
    """A generated token takes as long as two that are read, because many windows are written at once."""
    generated = work.tokens * _generated_share(work.spec)
    if not (count := math.ceil(generated / work.length)):
        return Cost(8 * work.tokens, LIBRARY_BYTES, 7)
    steps = generated / generate.batch_size(count, work.length)
    held_bytes = work.loaded_bytes if transformers.is_unconverted(work.spec) else TORCH_BYTES + work.file_bytes
    return Cost(8 * work.tokens, held_bytes, 5 + work.running_seconds(2 * generated, passes=steps))


REGISTERED = (
    JobKind("documents", ("corpus",), draw_documents, DocumentsResult, trivial, outputs=(paths.DOCUMENTS,), local=True),
    JobKind(
        "corpus",
        ("model", "corpus"),
        cut_windows,
        CorpusResult,
        _corpus_cost,
        outputs=(paths.CORPUS,),
        gpu=lambda spec: GpuUse.WHOLE_MODEL if _generated_share(spec) else GpuUse.NONE,
        most_cores=1,
        reads_weights=False,
    ),
    JobKind("overlap", ("model", "corpus"), check_overlap, OverlapResult, trivial, local=True),
)
