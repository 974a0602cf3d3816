"""Gathering the records that belong to the plan. Any other record is ignored."""

from collections import Counter, defaultdict
from functools import cache
from importlib.metadata import version
from typing import Any

from quantmill import paths
from quantmill.catalog import accuracy, flags
from quantmill.config.variants import GGUF, SAFETENSORS
from quantmill.records.accuracy import ChatResult, LongContextResult, TaskDataResult, TaskResult
from quantmill.records.catalog import Catalog, CorpusEntry, Entry, Flag, ModelEntry, Tuning
from quantmill.records.jobs import Link, Manifest
from quantmill.records.results import (
    AllocateResult,
    CorpusResult,
    Divergence,
    FileResult,
    ImatrixResult,
    OverlapResult,
    ParityResult,
    SpeedResult,
)


def collect(manifest: Manifest, *, with_files: bool = True) -> Catalog:
    """`with_files`, a row whose file is gone counts as missing."""
    specs = {spec.link.fingerprint: spec for spec in manifest.jobs}

    @cache
    def cause(fingerprint: str) -> str | None:
        """Why a job has no result: the failure of an ancestor, or else its own."""
        spec = specs[fingerprint]
        if spec.link.is_done():
            return None
        inherited = next(filter(None, (cause(parent.fingerprint) for parent in spec.parents.values())), None)
        own = spec.link.error()
        return inherited or (own and f"{spec.step}: {own}")

    made = [
        row.file.find(FileResult) if not with_files or row.file.artifact.exists() else None for row in manifest.rows
    ]
    references = {row.model: file for row, file in zip(manifest.rows, made, strict=True) if not row.variant}
    twins = defaultdict(list)
    for row, file in zip(manifest.rows, made, strict=True):
        if file:
            twins[row.model, file.tensors_sha256].append(row.name)

    entries = []
    for row, file, tasks in zip(manifest.rows, made, accuracy.task_entries(manifest.rows), strict=True):
        links = row.links()
        error = next(filter(None, (cause(link.fingerprint) for link in links)), None)
        complete = file is not None and all(link.is_done() for link in links)
        speed, before = _speeds(row.speed, *row.other_speeds), _speeds(row.source_speed, *row.other_source_speeds)
        divergence = {name: found for name, link in row.divergence.items() if (found := link.find(Divergence))}
        chat = row.chat.find(ChatResult) if row.chat else None
        rejections = list(accuracy.rejections(manifest.gates, divergence, tasks))
        raised = [
            *(flags.of_file(row, file, twins[row.model, file.tensors_sha256]) if file else ()),
            *(flags.of_origin(row, file, manifest.pins[row.model], references[row.model], divergence) if file else ()),
            *accuracy.flags(tasks, chat),
        ]
        entries.append(
            Entry(
                model=row.model,
                name=row.name,
                method=row.variant.method if row.variant else paths.REFERENCE_NAME,
                format=SAFETENSORS if row.reload else GGUF,
                type=row.variant.type if row.variant and not row.reload else file.type if file else None,
                tuning=_tuning(row.allocation) if row.allocation else None,
                calibration=row.variant.calibration if row.variant else None,
                status="failed" if error else "ok" if complete else "missing",
                error=error,
                flags=raised
                + [Flag(code="rejected", message="rejected, as " + " and ".join(rejections))] * bool(rejections),
                rejected=bool(rejections),
                divergence=divergence,
                tasks=tasks,
                long_context=[run for link in row.long_context if (run := link.find(LongContextResult))],
                chat=chat if chat and chat.has_template else None,
                speed=speed.runs,
                source_speed=before.runs,
                skipped_speed=speed.skipped,
                **(_file_fields(row.file, file) if file else {}),
            )
        )

    models, warnings = _models(manifest)
    return Catalog(quantmill=version("quantmill"), models=models, variants=entries, warnings=warnings)


def _speeds(*links: Link | None) -> SpeedResult:
    found = [result for link in links if link and (result := link.find(SpeedResult))]
    return SpeedResult(
        runs=[run for result in found for run in result.runs],
        skipped=[skip for result in found for skip in result.skipped],
    )


def _file_fields(link: Link, file: FileResult) -> dict[str, Any]:
    return {
        "path": str(link.artifact),
        "bytes": file.bytes,
        "bpw": file.bpw,
        "sha256": file.sha256,
        "tensor_types": dict(Counter(file.tensor_types.values()).most_common()),
        "engine": file.engine,
        "quantization": file.quantization,
    }


def _tuning(link: Link) -> Tuning | None:
    if (found := link.find(AllocateResult)) is None:
        return None
    return Tuning(allocation=str(link.artifact), **found.model_dump(include=set(Tuning.model_fields)))


def _models(manifest: Manifest) -> tuple[list[ModelEntry], list[str]]:
    corpora: dict[str, dict[str, CorpusEntry]] = defaultdict(dict)
    warnings: list[str] = []
    for link in (spec.link for spec in manifest.jobs):
        if link.step == "corpus" and (corpus := link.find(CorpusResult)):
            fields = {name: value for name, value in corpus if name in CorpusEntry.model_fields}
            corpora[link.key["model"]][link.key["corpus"]] = CorpusEntry(path=str(link.artifact), **fields)
            warnings += corpus.warnings
        elif link.step == "overlap" and (overlap := link.find(OverlapResult)):
            warnings += overlap.warnings
        elif link.step == "imatrix" and (matrix := link.find(ImatrixResult)):
            warnings += matrix.warnings
        elif link.step == "task_data" and (data := link.find(TaskDataResult)):
            warnings += data.warnings
        elif link.step in ("task", "execute") and (task := link.find(TaskResult)):
            warnings += task.warnings
    models = []
    for row in manifest.rows:
        if row.variant is None:
            pin, file = manifest.pins[row.model], row.file.find(FileResult)
            models.append(
                ModelEntry(
                    name=row.model,
                    source=pin.source,
                    commit=pin.commit,
                    shape=pin.shape,
                    parameters=file.parameters if file else None,
                    parity=row.parity.find(ParityResult) if row.parity else None,
                    corpora=corpora[row.model],
                )
            )
    return models, list(dict.fromkeys(warnings))
