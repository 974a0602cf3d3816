"""catalog.csv: one line per variant."""

import csv
import io
from typing import Any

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
_DIVERGENCE = ("kld", "kld_stderr", "kld_p99", "top1", "perplexity", "tokens")
_TASK = ("metric", "score", "stderr", "n", "rank", "at_chance")
_SPEED = ("prefill_tps", "prefill_stdev_tps", "decode_tps", "decode_stdev_tps")
_FIT = ("verdict", "decode_tps", "prefill_tps", "speed_source")


def render(catalog: Catalog) -> str:
    rows = [_cells(entry) for entry in catalog.variants]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cells(entry: Entry) -> dict[str, Any]:
    cells = {column: getattr(entry, column) for column in _FIRST}
    cells["flags"] = " ".join(flag.code for flag in entry.flags)
    for column in ("version", "commit", "backend"):
        cells[f"engine_{column}"] = getattr(entry.engine, column, None)
    for corpus, divergence in entry.divergence.items():
        cells |= {f"{corpus}.{column}": getattr(divergence, column) for column in _DIVERGENCE}
    for name, task in entry.tasks.items():
        cells |= {f"tasks.{name}.{column}": getattr(task, column) for column in _TASK}
        cells |= {f"tasks.{name}.difference_{column}": value for column, value in task.difference or ()}
    for run in entry.long_context:
        cells[f"long_context.{run.cache_type}.kld"] = run.kld
        cells |= {f"long_context.{run.cache_type}.retrieval@{found.depth:g}": found.score for found in run.retrieval}
    for speed in entry.headline_speeds():
        cells["speed_hardware"] = speed.hardware.describe()
        cells |= {"speed_runtime": speed.engine.runtime, "speed_note": speed.note}
        cells["speed_missing_cpu_features"] = " ".join(speed.engine.missing_cpu_features)
        cells |= {f"depth_{speed.depth}.{column}": getattr(speed, column) for column in _SPEED}
        if speed.hardware.offload:
            cells[f"depth_{speed.depth}.offload"] = f"partial: {speed.hardware.offload}"
        if speed.fastest:
            cells[f"depth_{speed.depth}.settings"] = f"fastest: {speed.settings.describe()}"
    for speed in entry.source_speed:
        cells |= {f"depth_{speed.depth}.source_{column}": getattr(speed, column) for column in _SPEED}
    for fit in entry.fit:
        cells |= {f"fit.{fit.gpus}@{fit.context}.{column}": getattr(fit, column) for column in _FIT}
    return {column: _inert(cell) for column, cell in cells.items()}


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
