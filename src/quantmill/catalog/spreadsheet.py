"""catalog.csv: one line per variant."""

import csv
import io
from typing import Any

from quantmill.jobs.measurement import shown_measurements
from quantmill.records.catalog import Catalog, Entry

_FIRST = (
    "model",
    "name",
    "method",
    "format",
    "type",
    "calibration",
    "status",
    "error",
    "path",
    "bytes",
    "bpw",
    "sha256",
)
_FIT = ("verdict", "decode_tps", "prefill_tps", "speed_source", "offload")


def render(catalog: Catalog) -> str:
    rows = [_cells(entry) for entry in catalog.variants]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cells(entry: Entry) -> dict[str, Any]:
    cells = {column: getattr(entry, column) for column in _FIRST}
    cells["flags"] = " ".join(dict.fromkeys(flag.code for flag in entry.flags))
    for column in ("version", "commit", "backend"):
        cells[f"engine_{column}"] = getattr(entry.engine, column, None)
    for measurement in shown_measurements():
        cells |= measurement.columns(entry)
    for fit in entry.fit:
        own = {"verdict": fit.verdict} if fit.verdict == "does not fit" else dict(fit)
        for column in _FIT:  # The catalog's own machine comes first, and a target may repeat it with other RAM.
            cells.setdefault(f"fit.{fit.gpus}@{fit.context}.{column}", own.get(column))
    return {column: _inert(cell) for column, cell in cells.items()}


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
