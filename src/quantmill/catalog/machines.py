"""This module adds the speeds that other machines measured to a catalog."""

from collections.abc import Sequence
from pathlib import Path

from quantmill.records.catalog import Catalog, Entry
from quantmill.records.jobs import Row

_TIMED = ("model", "name", "method", "type", "status", "tensor_types", "bpw", "speed", "serving")


def speeds_alone(path: str, rows: Sequence[Row]) -> Catalog:
    """Return what `merge` reads of another machine's catalog. The rest may be private, so a release leaves it out."""
    other, ours = Catalog.load(Path(path).expanduser()), {(row.model, row.name) for row in rows}
    timed = [
        Entry(**{name: getattr(entry, name) for name in _TIMED}, calibration=None, error=None, flags=[], divergence={})
        for entry in other.variants
        if (entry.model, entry.name) in ours
    ]
    return Catalog(quantmill=other.quantmill, models=[], variants=timed, warnings=[])


def merge(catalog: Catalog, others: Sequence[str]) -> Catalog:
    """Add the speeds of matching rows. Speed depends on tensor types and not on values, so the files may differ."""
    entries, warnings = {(entry.model, entry.name): entry for entry in catalog.variants}, []
    for name in others:
        shared = [row for row in Catalog.load(Path(name).expanduser()).variants if (row.model, row.name) in entries]
        if not any(row.speed or row.serving for row in shared):
            warnings.append(f"{Path(name).name} has no speeds for any row of this catalog")
        for theirs in shared:
            ours = entries[theirs.model, theirs.name]
            if (ours.tensor_types, ours.bpw) == (theirs.tensor_types, theirs.bpw):
                speed = ours.speed + [run for run in theirs.speed if run not in ours.speed]
                serving = ours.serving + [run for run in theirs.serving if run not in ours.serving]
                entries[ours.model, ours.name] = ours.model_copy(update={"speed": speed, "serving": serving})
            elif ours.path and (theirs.speed or theirs.serving):
                warnings.append(
                    f"{ours.model}: {Path(name).name} timed a {ours.name} of other types, which is left out"
                )
    return catalog.model_copy(update={"variants": list(entries.values()), "warnings": catalog.warnings + warnings})
