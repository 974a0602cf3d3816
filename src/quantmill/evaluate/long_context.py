"""This measurement shows what a long context and a quantized KV cache cost each file."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from quantmill import text
from quantmill.config.gguf_types import CACHE_BITS
from quantmill.corpus import windows
from quantmill.evaluate import likelihood, retrieval, scorer
from quantmill.evaluate.divergence import against_reference, scored_windows
from quantmill.fit.anatomy import anatomy
from quantmill.jobs.backend import CACHE_TYPES
from quantmill.jobs.costs import Cost
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, HeaderUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.maths.tally import Scores, Tally
from quantmill.records.accuracy import LongContextResult, Span
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Row
from quantmill.records.outline import Outline
from quantmill.runtimes.llamacpp.runtime import open_runtime


class LongContextMeasurement(Measurement):
    name, position, requires = "long_context", 2, frozenset([CACHE_TYPES])

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        if not (wanted := file.evaluate.long_context):
            return {}
        inputs = file.inputs | against_reference(file.model, wanted.built_name) | {"outline": file.model.outline}
        caches = dict.fromkeys(wanted.cache_types)
        return {self.name: [file.add("long_context", [cache], {"depths": wanted.depths}, **inputs) for cache in caches]}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [
            {self.name: [run for link in row.long_context if (run := link.find(LongContextResult))]} for row in rows
        ]

    def columns(self, entry: Entry) -> dict[str, Any]:
        cells = {}
        for run in entry.long_context:
            cells[f"long_context.{run.cache_type}.kld"] = run.kld
            cells |= {
                f"long_context.{run.cache_type}.retrieval@{found.depth:g}": found.score for found in run.retrieval
            }
        return cells

    def tables(self, entries: Sequence[Entry]) -> list[text.Table]:
        return [_table(entries)] if any(entry.long_context for entry in entries) else []

    def figures(self, entry: Entry) -> dict[str, tuple[float, float | None]]:
        return {
            f"KLD with a long {run.cache_type} cache": (run.kld, run.kld_stderr)
            for run in entry.long_context
            if run.kld is not None
        }


def _table(entries: Sequence[Entry]) -> text.Table:
    runs = [(entry.name, run) for entry in entries for run in entry.long_context]
    notes = [f"No {run.cache_type} cache: {run.skipped}." for _, run in runs if run.skipped]
    if not (measured := [(name, run) for name, run in runs if not run.skipped]):
        return text.Table("Long context", [], (), list(dict.fromkeys(notes)))
    first = measured[0][1]
    header = ["Variant", "Cache", "KLD", *(f"KLD {span.start}-{span.end}" for span in first.positions)]
    header += [f"Found at {found.depth:.0%}" for found in first.retrieval]
    notes.append(f"KLD is from the reference with an f16 cache, by position in texts of {first.length:,} tokens.")
    notes += [f"Found: the share of {found.n} facts at that depth that it repeats." for found in first.retrieval]
    rows = [header, *([name, run.cache_type, *_cells(run)] for name, run in measured)]
    return text.Table("Long context", rows, (0, 1), list(dict.fromkeys(notes)))


def _cells(run: LongContextResult) -> list[str]:
    klds = [text.with_error(run.kld or 0, run.kld_stderr), *(f"{span.kld:.3g}" for span in run.positions)]
    return klds + [f"{found.score:.0%}" for found in run.retrieval]


def _measure(job: Job) -> LongContextResult:
    """Measure a file's divergence by position, and its retrieval by depth, with one type of cache."""
    cache, texts = job.spec.key["cache"], [window.tokens for window in windows.load(job.file("corpus"))]
    result = partial(LongContextResult, cache_type=cache, length=len(texts[0]), engine=job.engine.info)
    if CACHE_BITS[cache] < 16 and not anatomy(job.result("outline", Outline)).quantizable_cache:
        return result(skipped="the model's heads do not divide into the cache's blocks")
    size = likelihood.cache_size_for([likelihood.LikelihoodRequest(texts[0], 1)])
    sizes = {"length": size.tokens, "sequences": size.sequences}
    with open_runtime(job.engine, job.file("file"), **sizes, shared=True, check=False, cache_type=cache) as runtime:
        encode = partial(runtime.tokenize, add_special=False)
        found = retrieval.measure(runtime, texts, job.spec.settings["depths"], encode, size)
        scored = scorer.compare([runtime], scored_windows(job), job.file("reference_scores"), job.threads)
        overall, spans = _by_position(scored, len(texts[0]))
    return result(kld=overall["kld"], kld_stderr=overall["kld_stderr"], positions=spans, retrieval=found)


def _by_position(scored: Iterable[tuple[scorer.Passage, Scores]], length: int) -> tuple[dict[str, Any], list[Span]]:
    """Sum up the scores of all positions, and of each of four spans that double in length."""
    overall, tallies = Tally(), defaultdict[tuple[int, int], Tally](Tally)
    for passage, scores in scored:
        overall.add(passage.document, scores)
        for start, end in itertools.pairwise([0, length // 8, length // 4, length // 2, length]):
            inside = (start <= passage.positions) & (passage.positions < end)
            if inside.any():
                tallies[start, end].add(passage.document, Scores._make(values[inside] for values in scores))
    spans = []
    for (start, end), tally in sorted(tallies.items()):
        own = tally.figures()
        spans.append(Span(start=start, end=end, kld=own["kld"], kld_stderr=own["kld_stderr"], top1=own["top1"]))
    return overall.figures(), spans


REGISTERED = (
    LongContextMeasurement(),
    JobKind(
        "long_context",
        ("model", "variant", "cache"),
        _measure,
        LongContextResult,
        lambda work: Cost(0, work.loaded_bytes, 3 * work.running_seconds(work.tokens)),
        gpu=GpuUse.WHOLE_MODEL,
        reads_header=lambda _: HeaderUse.TOKENIZER,
    ),
)
