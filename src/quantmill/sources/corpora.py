"""These jobs build the calibration and evaluation sets, and check that the two do not overlap."""

import itertools
import platform
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from quantmill import files, paths
from quantmill.backends import transformers
from quantmill.config.corpora import Corpus
from quantmill.corpus import carried, local, overlap, sampler, windows
from quantmill.corpus.build import Builder, BuiltCorpus, Shortage
from quantmill.corpus.documents import Document
from quantmill.errors import QuantmillError
from quantmill.jobs.costs import LIBRARY_BYTES, Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.tokenizers import source_tokenizer
from quantmill.model.tokenizer import Tokenizer
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.results import (
    CorpusResult,
    DocumentsResult,
    OverlapResult,
    SourceShare,
)
from quantmill.schema import Strict
from quantmill.sources import generation

_EVALUATION_TEXT = paths.RESULTS + "/models/{model}/evaluation-text.jsonl"


class EvaluationTextResult(Strict):
    corpora: dict[str, CorpusResult]  # The file has their windows in the order of their names.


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
    name, settings = job.spec.key["corpus"], job.spec.settings
    if settings.get("part"):
        return _take_part(job, name)
    with source_tokenizer(job, uses_torch=transformers.is_unconverted(job.spec)) as encoder, job.output() as path:
        length = _length(settings, encoder)
        if "carried" in settings:
            return carried.take(job.spec, None if job.edits.is_revised else encoder.template_tokens(), path)
        corpus, documents = Corpus.model_validate(settings["corpus"]), partial(sampler.load, job.file("documents"))
        builder = Builder(name, corpus, length, documents, encoder, _shortage(job, corpus), settings.get("most_tokens"))
        generation.write(job, builder.drafts)
        return _save(builder.finish(), corpus, encoder, path)


def write_evaluation_text(job: Job) -> EvaluationTextResult:
    """Build all sets of the default evaluation together, so that the model writes them in full batches."""
    corpora = {name: Corpus.model_validate(own["corpus"]) for name, own in job.spec.settings.items()}
    with source_tokenizer(job, uses_torch=transformers.is_unconverted(job.spec)) as encoder, job.output() as path:
        builders = {
            name: Builder(name, corpus, _length(job.spec.settings[name], encoder), partial(_drawn, corpus), encoder)
            for name, corpus in corpora.items()
        }
        generation.write(job, [draft for builder in builders.values() for draft in builder.drafts])
        results, parts = {}, []
        for name in sorted(corpora):
            results[name] = _save(builders[name].finish(), corpora[name], encoder, path)
            parts.append(path.read_bytes())
        path.write_bytes(b"".join(parts))
        return EvaluationTextResult(corpora=results)


def _take_part(job: Job, name: str) -> CorpusResult:
    """Copy one set out of the default evaluation's text."""
    results = job.result("documents", EvaluationTextResult).corpora
    start = sum(result.samples for other, result in results.items() if other < name)
    with job.file("documents").open("rb") as whole, job.output() as path:
        path.write_bytes(b"".join(itertools.islice(whole, start, start + results[name].samples)))
    return results[name]


def _drawn(corpus: Corpus, index: int) -> list[Document]:
    return [document for source, document in sampler.draw(corpus, {}, {}) if source == index]


def _length(settings: dict[str, Any], encoder: Tokenizer) -> int:
    """Hold windows to the context of a GGUF source. The plan has done so for any other."""
    length: int = settings["length"]
    if not 0 < encoder.context < length:
        return length
    if settings["corpus"].get("score") == "replies":
        return encoder.context
    raise QuantmillError(
        f"windows of {length} tokens are more than the model's context of {encoder.context}; lower `length`"
    )


def _shortage(job: Job, corpus: Corpus) -> Shortage:
    if job.spec.settings.get("fill"):
        return "fill"
    if "samples" in job.spec.settings["corpus"] or all(source.builtin for source in corpus.sources):
        return "error"
    # A spec leaves out a value that equals its default, so only the config tells whether the user gave it.
    written = Manifest.load().config.get("corpora", {}).get(job.spec.key["corpus"], {"samples": None})
    return "error" if "samples" in written else "shrink"


def _save(built: BuiltCorpus, corpus: Corpus, encoder: Tokenizer, path: Path) -> CorpusResult:
    windows.save(built.windows, path)
    counts, lengths = Counter(window.source for window in built.windows), [len(own.tokens) for own in built.windows]
    return CorpusResult(
        sha256=files.sha256(path),
        samples=len(lengths),
        length=max(lengths),
        seed=corpus.seed,
        bos=encoder.bos,
        sources=[SourceShare(source=source.label, windows=counts[i]) for i, source in enumerate(corpus.sources)],
        template_tokens=encoder.template_tokens(),
        warnings=built.warnings,
        template_sha256=encoder.template_sha256,
        groups=built.groups,
        score=corpus.score,
        tokens=sum(lengths),
        scored_tokens=sum(int(windows.scored_mask(window).sum()) for window in built.windows),
    )


def check_overlap(job: Job) -> OverlapResult:
    """Warn if an evaluation set shares text with a calibration set."""
    tokens = {role: overlap.scored_runs(windows.load(job.file(role))) for role in job.spec.parents}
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
    if spec.settings.keys() & {"carried", "part"}:
        return 0
    sources = Corpus.model_validate(spec.settings["corpus"]).sources
    return sum(own.weight for own in sources if own.builtin == "generated") / sum(own.weight for own in sources)


def _corpus_cost(work: Workload) -> Cost:
    if work.spec.settings.get("part"):
        return trivial(work)
    generated = work.tokens * _generated_share(work.spec)
    if not generated:
        return Cost(8 * work.tokens, LIBRARY_BYTES, 7)
    return generation.cost(work, work.tokens, generated, work.length)


def _evaluation_cost(work: Workload) -> Cost:
    """Half of these tokens are prompts and passages, which the model only reads."""
    sets = [(Corpus.model_validate(own["corpus"]), own["length"]) for own in work.spec.settings.values()]
    tokens = sum(corpus.expected_tokens(length) for corpus, length in sets)
    return generation.cost(work, tokens, tokens / 2, min(length for _, length in sets))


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
    JobKind(
        "evaluation_text",
        ("model",),
        write_evaluation_text,
        EvaluationTextResult,
        _evaluation_cost,
        outputs=(_EVALUATION_TEXT,),
        gpu=GpuUse.WHOLE_MODEL,
        reads_weights=False,
    ),
    JobKind("overlap", ("model", "corpus"), check_overlap, OverlapResult, trivial, local=True),
)
