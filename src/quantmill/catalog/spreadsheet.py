"""catalog.csv: one line per variant."""

import csv
import io
from typing import Any

from quantmill.catalog.models import Catalog, Entry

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
_SPEED = ("prefill_tps", "prefill_stdev_tps", "decode_tps", "decode_stdev_tps")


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
    for speed in entry.speed:
        cells["speed_hardware"] = speed.hardware.describe()
        cells["speed_missing_cpu_features"] = " ".join(speed.engine.missing_cpu_features)
        cells |= {f"depth_{speed.depth}.{column}": getattr(speed, column) for column in _SPEED}
        if speed.hardware.offload:
            cells[f"depth_{speed.depth}.offload"] = f"partial: {speed.hardware.offload}"
    return cells
