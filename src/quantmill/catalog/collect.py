"""This module gathers the records that belong to the plan into a catalog. It ignores any other record."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quantmill.catalog import flags, objections
from quantmill.config import type_lists
from quantmill.evaluate import against_stock
from quantmill.jobs.measurement import shown_measurements
from quantmill.records import file_history, hub_names
from quantmill.records.catalog import AdapterEntry, Catalog, CorpusEntry, Entry, Flag, Given, ModelEntry, Tuning
from quantmill.records.headers import HeaderResult
from quantmill.records.jobs import Link, Manifest, Row
from quantmill.records.results import (
    AllocateResult,
    CorpusResult,
    FileResult,
    ImatrixResult,
    ParityResult,
)


def collect(manifest: Manifest, *, with_files: bool = True) -> Catalog:
    """Return the catalog of the plan. If `with_files` is set, a row whose file is lost counts as missing."""
    specs = {spec.link.fingerprint: spec for spec in manifest.jobs}

    @cache
    def cause(fingerprint: str) -> str | None:
        """Say why a job has no result, which is the failure of an ancestor or else its own."""
        spec = specs[fingerprint]
        if spec.link.is_done():
            return None
        inherited = next(filter(None, (cause(parent.fingerprint) for parent in spec.parents.values())), None)
        own = spec.link.error()
        return inherited or (own and f"{spec.step}: {own}")

    def is_kept(job: Link) -> bool:
        return (
            not with_files or job.artifact.exists() or manifest.is_expendable(job) or bool(file_history.only_copy(job))
        )

    made = [_as_edited(row) if is_kept(row.file) else None for row in manifest.rows]
    references = {row.model: file for row, file in zip(manifest.rows, made, strict=True) if not row.variant}
    twins = defaultdict(list)
    for row, file in zip(manifest.rows, made, strict=True):
        if file:
            twins[row.model, file.tensors_sha256].append(row.name)

    publish, overlaps = manifest.publish, objections.overlaps(manifest)
    measurements, by_model = shown_measurements(), defaultdict[str, list[Entry]](list)
    results = zip(*(measurement.collect(manifest.rows) for measurement in measurements), strict=True)
    for row, file, measured in zip(manifest.rows, made, results, strict=True):
        links = row.links()
        error = next(filter(None, (cause(link.fingerprint) for link in links)), None)
        complete = file is not None and all(link.is_done() for link in links)
        entry = Entry(
            model=row.model,
            name=row.name,
            method=row.method,
            format=row.format,
            on_disk=bool(file) and (not with_files or row.file.artifact.exists()),
            type=row.variant.type if row.variant and not row.variant.scheme else file.type if file else None,
            tuning=_tuning(row.allocation, row.file) if row.allocation else None,
            calibration=row.variant.calibration if row.variant else None,
            calibration_images=manifest.calibration_images(row.file),
            status="failed" if error else "ok" if complete else "missing",
            error=error,
            flags=[],
            pruned_experts=manifest.pruned_experts(row.file),
            padded_widths=manifest.padded_widths(row.file),
            seen_corpora=objections.seen_corpora(row, overlaps),
            **_given(row),
            **{name: value for fields in measured for name, value in fields.items()},
            **(_file_fields(row.file, file) if file else {}),
        )
        raised = []
        if file:
            raised += flags.of_file(row, file, twins[row.model, file.tensors_sha256])
            raised += flags.of_origin(row, file, manifest.pins[row.model], references[row.model], entry.divergence)
        if left := entry.pruned_experts:
            message = f"it keeps {left.kept} of each layer's {left.of} experts, as ranked on {left.calibration}"
            raised.append(Flag(code="pruned", message=f"{message}, and may have lost skills which that text lacks"))
        if seen := ", ".join(entry.seen_corpora):
            message = f"its calibration saw text of {seen}, so its figures there flatter it and prove nothing"
            raised.append(Flag(code="seen", message=message))
        raised += [flag for measurement in measurements for flag in measurement.flags(entry)]
        entry = entry.model_copy(update={"flags": raised})
        reasons = [why for measurement in measurements for why in measurement.rejections(entry, manifest.gates)]
        if row.variant:  # A model's first row is its reference.
            reasons += objections.failed_checks(entry, by_model[row.model][0])
        if reasons:
            rejection = Flag(code="rejected", message="rejected, as " + " and ".join(reasons))
            entry = entry.model_copy(update={"flags": [*raised, rejection], "rejected": True})
        by_model[row.model].append(entry.model_copy(update={"published": publish and hub_names.place(entry, publish)}))

    entries = [entry for own in by_model.values() for entry in against_stock.compared(own)]
    models, warnings = _models(manifest, by_model)
    return Catalog(quantmill=version("quantmill"), models=models, variants=entries, warnings=warnings)


def _as_edited(row: Row) -> FileResult | None:
    file, edited = row.file.find(FileResult), row.header and row.header.find(HeaderResult)
    return file.model_copy(update={"bytes": edited.bytes, "sha256": edited.sha256}) if file and edited else file


def _given(row: Row) -> dict[str, Any]:
    found = {}
    if row.variant and row.imatrix and (matrix := row.imatrix.find(ImatrixResult)):
        found["imatrix"] = Given(name=Path(row.variant.imatrix).name, sha256=matrix.sha256)
    if row.variant and row.variant.tensor_types:
        digest = hashlib.sha256(type_lists.text_of(row.variant.type_rules).encode()).hexdigest()
        found["type_list"] = Given(name=Path(row.variant.tensor_types).name, sha256=digest)
    return found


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


def _tuning(link: Link, made: Link) -> Tuning | None:
    if (found := link.find(AllocateResult)) is None:
        return None
    effort = file.effort if (file := made.find(FileResult)) else []
    return Tuning(allocation=str(link.artifact), effort=effort, **found.model_dump(include=set(Tuning.model_fields)))


def _models(manifest: Manifest, rows: Mapping[str, Sequence[Entry]]) -> tuple[list[ModelEntry], list[str]]:
    corpora: dict[str, dict[str, CorpusEntry]] = defaultdict(dict)
    warnings: list[str] = []
    for link in (spec.link for spec in manifest.jobs):
        if "warnings" in link.kind.result.model_fields and link.key and (result := link.find(link.kind.result)):
            warnings += dict(result)["warnings"]
            if isinstance(result, CorpusResult) and link.step == "corpus":
                fields = {name: value for name, value in result if name in CorpusEntry.model_fields}
                corpora[link.key["model"]][link.key["corpus"]] = CorpusEntry(path=str(link.artifact), **fields)
    models, has_gates = [], bool(manifest.gates.model_dump(exclude_defaults=True))
    for row in manifest.rows:
        if row.variant is None:
            pin = manifest.edits[row.model].source if row.model in manifest.edits else manifest.pins[row.model]
            file = row.file.find(FileResult)
            adapter = manifest.adapters.get(row.model)
            models.append(
                ModelEntry(
                    name=row.model,
                    source=pin.source,
                    commit=pin.commit,
                    adapter=AdapterEntry(source=adapter.source, commit=adapter.commit) if adapter else None,
                    shape=pin.shape,
                    parameters=file.parameters if file else None,
                    parity=row.parity.find(ParityResult) if row.parity else None,
                    corpora=corpora[row.model],
                    smallest_passing=objections.smallest_passing(rows[row.model]) if has_gates else None,
                )
            )
    return models, list(dict.fromkeys(warnings))
