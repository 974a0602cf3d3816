"""This measurement gives each file's KL divergence from the reference on the evaluation sets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantmill import paths
from quantmill.backends import placement, transformers
from quantmill.config.accuracy import Gates
from quantmill.config.corpora import DEFAULT_EVALUATION
from quantmill.corpus import windows
from quantmill.corpus.windows import Window
from quantmill.errors import QuantmillError
from quantmill.evaluate import scorer
from quantmill.jobs.costs import PYTHON_BYTES, Cost, Workload
from quantmill.jobs.graph import PlannedFile, PlannedModel
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, HeaderUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.model import folder
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Link, Row, Spec
from quantmill.records.outline import Outline
from quantmill.records.results import CorpusResult, Divergence, EngineInfo, WeightsResult
from quantmill.runtimes.llamacpp.runtime import open_scorers
from quantmill.runtimes.runtime import Runtime
from quantmill.schema import Strict

_COLUMNS = ("kld", "kld_stderr", "kld_median", "kld_p99", "kld_p999", "top1", "perplexity", "tokens", "documents")
_SKETCH_BYTES = 4100


class WalkResult(Strict):
    sets: dict[str, Divergence]  # The file has their sketches in the order of their names.


class DivergenceMeasurement(Measurement):
    name, position = "divergence", 0

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        jobs = {}
        for corpus in file.evaluate.divergence:
            inputs = against_reference(file.model, corpus)
            jobs[corpus] = (
                file.add("divergence", [corpus], **file.inputs, **inputs)
                if file.variant
                else inputs["reference_scores"]
            )
        return {self.name: jobs}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [
            {self.name: {name: found for name, link in row.divergence.items() if (found := link.find(Divergence))}}
            for row in rows
        ]

    def rejections(self, entry: Entry, gates: Gates) -> Iterator[str]:
        return beyond_gates(entry.divergence, gates)

    def columns(self, entry: Entry) -> dict[str, Any]:
        return {
            f"{corpus}.{name}": getattr(found, name) for corpus, found in entry.divergence.items() for name in _COLUMNS
        }

    def figures(self, entry: Entry) -> dict[str, tuple[float, float | None]]:
        return {f"KLD on {corpus}": (found.kld, found.kld_stderr) for corpus, found in entry.divergence.items()}


def beyond_gates(by_corpus: Mapping[str, Divergence], gates: Gates, where: str = "") -> Iterator[str]:
    """Yield a reason for each gate that these figures miss, which names the corpus on which they miss it by most."""
    judged = {f"{name}{where}": found for name, found in by_corpus.items() if gates.corpus in (None, name)}
    if not judged:
        return
    kld, corpus = max((found.kld, name) for name, found in judged.items())
    if gates.max_kld is not None and kld > gates.max_kld:
        yield f"its KLD on {corpus} is {kld:.3g}, above gates.max_kld of {gates.max_kld:g}"
    p99, corpus = max((found.kld_p99, name) for name, found in judged.items())
    if gates.max_kld_p99 is not None and p99 > gates.max_kld_p99:
        yield f"its KLD p99 on {corpus} is {p99:.3g}, above gates.max_kld_p99 of {gates.max_kld_p99:g}"
    top1, corpus = min((found.top1, name) for name, found in judged.items())
    if gates.min_top1 is not None and top1 < gates.min_top1:
        yield f"its top-1 on {corpus} is {top1:.4g}, below gates.min_top1 of {gates.min_top1:g}"


def against_reference(model: PlannedModel, name: str, *, held_out: bool = False) -> dict[str, Link]:
    """Return the jobs that give a corpus and the reference's distributions on it, adding the latter to the plan.

    With `held_out`, only the windows that calibration holds out are scored.
    """
    corpus = {"corpus": model.corpora[name]}
    source = {"weights": model.weights, "outline": model.outline} if model.config.stand_in else {}
    source |= {} if model.is_converted else {"weights": model.weights}
    together = [own for own in DEFAULT_EVALUATION if own in model.plan.config.evaluate.divergence]
    if model.config.stand_in and not held_out and name in together:
        sets = {f"set_{number}": model.corpora[own] for number, own in enumerate(together)}
        walk = model.add("reference_walk", [], **sets, **model.proven, **source)
        return corpus | {"reference_scores": model.add("reference_scores", [name], **corpus, walk=walk)}
    key, settings = (f"{name}@held-out", {"held_out": True}) if held_out else (name, {})
    return corpus | {
        "reference_scores": model.add("reference_scores", [key], settings, **corpus, **model.proven, **source)
    }


def scored_windows(job: Job) -> Iterator[Window]:
    """Read the windows that a job scores, one at a time."""
    corpus, every = job.result("corpus", CorpusResult), windows.read(job.file("corpus"))
    is_held_out = job.spec.settings.get("held_out")
    chosen = windows.held_out(corpus.samples, corpus.length)
    for index, window in enumerate(_with_documents(every, corpus)):
        if index in chosen or not is_held_out:
            yield window


def _with_documents(every: Iterable[Window], corpus: CorpusResult) -> Iterator[Window]:
    for index, window in enumerate(every):
        yield window.model_copy(update={"document": corpus.groups[index]}) if corpus.groups else window


def longest_window(job: Job) -> int:
    """Return the context that a job needs. A corpus's `length` may be far more, which would waste memory and time."""
    return max(len(window.tokens) for window in scored_windows(job))


def _expected_tokens(job: Job) -> int:
    """Estimate how many positions a job scores."""
    corpus = job.result("corpus", CorpusResult)
    if job.spec.settings.get("held_out"):
        return len(windows.held_out(corpus.samples, corpus.length)) * corpus.length
    return corpus.scored_tokens or corpus.samples * corpus.length


def _walks(spec: Spec) -> bool:
    """Say whether the job scores the source's weights, which the conversion check has shown to be the reference."""
    return "outline" in spec.parents


@contextmanager
def _open_reference(job: Job, length: int) -> Iterator[tuple[Sequence[Runtime], EngineInfo]]:
    if transformers.is_unconverted(job.spec):
        from quantmill.runtimes.transformers.whole_model import engine_info

        yield [transformers.reference_runtime(job)], engine_info(transformers.measuring_dtype(job, "reference"))
        return
    if not _walks(job.spec):
        with open_scorers(job.engine, job.file("reference"), length) as runtimes:
            yield runtimes, job.engine.info
        return
    from quantmill.runtimes.transformers import walked, whole_model

    weights, size = job.result("weights", WeightsResult), job.result("outline", Outline).vocabulary
    with folder.view(weights, job.spec.key["model"], weights=True) as source:
        runtime = walked.WalkedRuntime(source, trust_remote_code=weights.trust_remote_code, vocab_size=size)
        yield [runtime], whole_model.engine_info(None).model_copy(update={"backend": runtime.model.device.upper()})


def _sketch_reference(job: Job) -> Divergence:
    """Sketch the unquantized model's next-token distributions on an evaluation set."""
    if "walk" in job.spec.parents:
        return _take_part(job)
    corpus = job.result("corpus", CorpusResult)
    with job.output() as path, _open_reference(job, longest_window(job)) as (runtimes, engine):
        figures = scorer.score_reference(runtimes, scored_windows(job), path, job.threads, _expected_tokens(job))
        return Divergence(**figures, corpus_sha256=corpus.sha256, engine=engine)


def _walk_reference(job: Job) -> WalkResult:
    """Score all sets of the default evaluation at once, since a walk takes as long for a few tokens as for many."""
    sets = [link for role, link in job.spec.parents.items() if role.startswith("set_")]
    sets.sort(key=lambda link: link.key["corpus"])
    corpora = [list(_with_documents(windows.read(link.artifact), link.load(CorpusResult))) for link in sets]
    longest = max(len(window.tokens) for own in corpora for window in own)
    with job.output() as path, _open_reference(job, longest) as ((runtime,), engine):
        found = scorer.score_together(runtime, corpora, path, job.threads)
    return WalkResult(
        sets={
            link.key["corpus"]: Divergence(**figures, corpus_sha256=link.load(CorpusResult).sha256, engine=engine)
            for link, figures in zip(sets, found, strict=True)
        }
    )


def _take_part(job: Job) -> Divergence:
    """Copy the sketches of one set out of those of the walk."""
    sets, name = job.result("walk", WalkResult).sets, job.spec.key["corpus"]
    position_bytes = job.file("walk").stat().st_size // sum(own.tokens for own in sets.values())
    with job.file("walk").open("rb") as whole, job.output() as path:
        whole.seek(position_bytes * sum(own.tokens for other, own in sets.items() if other < name))
        path.write_bytes(whole.read(position_bytes * sets[name].tokens))
    return sets[name]


def reference_scores(job: Job) -> Path:
    """Return the file with the reference's distributions on the job's corpus."""
    path = job.file("reference_scores")
    if job.result("reference_scores", Divergence).corpus_sha256 != job.result("corpus", CorpusResult).sha256:
        raise QuantmillError(f"{path} was scored on another build of the corpus; delete it and run again")
    return path


def _compare(job: Job) -> Divergence:
    """Compare a variant's next-token distributions with the reference's."""
    corpus, reference = job.result("corpus", CorpusResult), reference_scores(job)
    with job.backend.scorers(job, longest_window(job)) as runtimes:
        figures = scorer.score_variant(runtimes, scored_windows(job), reference, job.threads)
    return Divergence(**figures, corpus_sha256=corpus.sha256, engine=job.backend.info(job))


def _cost(work: Workload) -> Cost:
    """Estimate the cost of scoring, in which two runtimes work side by side and each has logits of its own."""
    return Cost(0, work.loaded_bytes + 3 * work.logit_bytes // 2, 1.2 * work.running_seconds(work.tokens))


def _reference_cost(work: Workload) -> Cost:
    sketch_bytes = work.tokens * min(_SKETCH_BYTES, work.counts.vocabulary // 5)
    if "walk" in work.spec.parents:
        return Cost(sketch_bytes, PYTHON_BYTES + sketch_bytes, 1)
    if _walks(work.spec):
        seconds = 10 + placement.walk_seconds(work, work.tokens) + 2 * work.tokens * work.token_seconds
        memory_bytes = placement.walk_bytes(work) + 3 * work.logit_bytes
        return Cost(sketch_bytes, memory_bytes, seconds, paged_bytes=placement.paged_bytes(work))
    return _cost(work)._replace(disk_bytes=sketch_bytes, seconds=1.5 * work.running_seconds(work.tokens))


def _reference_gpu(spec: Spec) -> GpuUse:
    if "walk" in spec.parents:
        return GpuUse.NONE
    return GpuUse.ONE if _walks(spec) else GpuUse.WHOLE_MODEL


REGISTERED = (
    DivergenceMeasurement(),
    JobKind(
        "reference_scores",
        ("model", "corpus"),
        _sketch_reference,
        Divergence,
        _reference_cost,
        outputs=(paths.REFERENCE_SCORES,),
        gpu=_reference_gpu,
        intermediate=True,
    ),
    JobKind(
        "reference_walk",
        ("model",),
        _walk_reference,
        WalkResult,
        _reference_cost,
        outputs=(paths.RESULTS + "/models/{model}/reference-walk.bin",),
        gpu=GpuUse.ONE,
        intermediate=True,
    ),
    JobKind(
        "divergence",
        ("model", "variant", "corpus"),
        _compare,
        Divergence,
        _cost,
        gpu=GpuUse.WHOLE_MODEL,
        reads_header=lambda _: HeaderUse.ARCHITECTURE,
    ),
)
