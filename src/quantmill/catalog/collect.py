"""Gathering the records that belong to the plan. Any other record is ignored."""

from collections import Counter, defaultdict
from functools import cache
from importlib.metadata import version
from typing import Any

from quantmill import paths
from quantmill.catalog import accuracy
from quantmill.records.accuracy import ChatResult, LongContextResult, TaskDataResult, TaskResult
from quantmill.records.catalog import Catalog, CorpusEntry, Entry, Flag, ModelEntry, Tuning
from quantmill.records.jobs import Link, Manifest, Row
from quantmill.records.results import (
    AllocateResult,
    CorpusResult,
    Divergence,
    FileResult,
    OverlapResult,
    ParityResult,
    SpeedResult,
)


def collect(manifest: Manifest) -> Catalog:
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

    made = [row.file.find(FileResult) if row.file.artifact.is_file() else None for row in manifest.rows]
    twins = defaultdict(list)
    for row, file in zip(manifest.rows, made, strict=True):
        if file:
            twins[row.model, file.tensors_sha256].append(_name(row))

    entries = []
    for row, file, tasks in zip(manifest.rows, made, accuracy.task_entries(manifest.rows), strict=True):
        links = row.links()
        error = next(filter(None, (cause(link.fingerprint) for link in links)), None)
        complete = file is not None and all(link.is_done() for link in links)
        speed = row.speed.find(SpeedResult) if row.speed else None
        divergence = {name: found for name, link in row.divergence.items() if (found := link.find(Divergence))}
        chat = row.chat.find(ChatResult) if row.chat else None
        rejections = list(accuracy.rejections(manifest.gates, divergence, tasks))
        flags = [
            *(_flags(row, file, twins[row.model, file.tensors_sha256]) if file else ()),
            *accuracy.flags(tasks, chat),
        ]
        entries.append(
            Entry(
                model=row.model,
                name=_name(row),
                method=row.variant.method if row.variant else paths.REFERENCE_NAME,
                type=row.variant.type if row.variant else file.type if file else None,
                tuning=_tuning(row.allocation) if row.allocation else None,
                calibration=row.variant.calibration if row.variant else None,
                status="failed" if error else "ok" if complete else "missing",
                error=error,
                flags=flags
                + [Flag(code="rejected", message="rejected, as " + " and ".join(rejections))] * bool(rejections),
                rejected=bool(rejections),
                divergence=divergence,
                tasks=tasks,
                long_context=[run for link in row.long_context if (run := link.find(LongContextResult))],
                chat=chat if chat and chat.has_template else None,
                speed=speed.runs if speed else [],
                skipped_speed=speed.skipped if speed else [],
                **(_file_fields(row.file, file) if file else {}),
            )
        )

    models, warnings = _models(manifest)
    return Catalog(quantmill=version("quantmill"), models=models, variants=entries, warnings=warnings)


def _name(row: Row) -> str:
    return row.variant.name if row.variant else paths.REFERENCE_NAME


def _file_fields(link: Link, file: FileResult) -> dict[str, Any]:
    return {
        "path": str(link.artifact),
        "bytes": file.bytes,
        "bpw": file.bpw,
        "sha256": file.sha256,
        "tensor_types": dict(Counter(file.tensor_types.values()).most_common()),
        "engine": file.engine,
    }


def _tuning(link: Link) -> Tuning | None:
    if (found := link.find(AllocateResult)) is None:
        return None
    return Tuning(allocation=str(link.artifact), **found.model_dump(include=set(Tuning.model_fields)))


def _tuning_flags(found: AllocateResult) -> list[Flag]:
    flags = []
    if found.short:
        flags.append(Flag(code="short", message=f"no higher types fit, so it is more than 0.5% below {found.target}"))
    if names := found.unmeasured_tensors:
        message = (
            f"calibration never saw {len(names)} of its matrices used, such as {names[0]}; their types are guessed"
        )
        flags.append(Flag(code="unmeasured", message=message))
    if found.unreached_experts:
        experts = {(name.split(".")[1], expert) for name, some in found.unreached_experts.items() for expert in some}
        message = (
            f"calibration never reached {len(experts)} experts, so they are rounded blindly; use more or wider text"
        )
        flags.append(Flag(code="unreached", message=message))
    return flags


def _flags(row: Row, file: FileResult, twins: list[str]) -> list[Flag]:
    flags = []
    if (parity := row.parity.find(ParityResult)) and parity.mismatch:
        flags.append(Flag(code="mismatch", message=f"the GGUF is not the same model as its source: {parity.mismatch}"))
    if file.fallback_tensors:
        total = sum(kind != "F32" for kind in file.tensor_types.values())
        used = ", ".join(sorted({file.tensor_types[name] for name in file.fallback_tensors}))
        message = f"{len(file.fallback_tensors)} of {total} matrices fell back to {used}"
        flags.append(Flag(code="fallback", message=f"{message}, as their rows do not divide into blocks"))
    if row.allocation and (allocated := row.allocation.find(AllocateResult)):
        flags += _tuning_flags(allocated)
    if others := [name for name in twins if name != _name(row)]:
        flags.append(Flag(code="identical", message=f"its tensors are identical to those of {', '.join(others)}"))
    return flags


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
                    parity=row.parity.find(ParityResult),
                    corpora=corpora[row.model],
                )
            )
    return models, list(dict.fromkeys(warnings))
