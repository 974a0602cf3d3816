"""This measurement sets each file against the best stock file of its size. It has no jobs of its own.

The stock curve is the lowest line through a model's stock files, with size on one axis and log KLD on the other. A
file's KLD here is the geometric mean over the evaluation sets that its calibration did not see.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from quantmill import text
from quantmill.config.methods import STOCK
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.measurement import Measurement
from quantmill.records.catalog import AgainstStock, Entry
from quantmill.records.jobs import Row

_SAME_SIZE = 0.005  # A file that matches a stock type may be smaller than the stock file by this share.

Point = tuple[float, float]  # This is a file's bytes and its log KLD.


def compare(point: Point, stock: Sequence[Point]) -> AgainstStock | None:
    """Set a file against the stock curve. The curve is never extended beyond the stock files."""
    if not stock:
        return None
    (size, loss), smallest, largest = point, min(stock)[0], max(stock)[0]
    nearest = min(max(size, smallest), largest)
    ratio = math.exp(loss - _lowest(nearest, stock)) if abs(nearest - size) <= _SAME_SIZE * nearest else None
    turned = [(other_loss, other_size) for other_size, other_loss in stock]
    saved_bytes = round(_lowest(loss, turned) - size) if min(turned)[0] <= loss <= max(turned)[0] else None
    return None if ratio is None and saved_bytes is None else AgainstStock(kld_ratio=ratio, bytes_saved=saved_bytes)


def _lowest(x: float, points: Sequence[Point]) -> float:
    """Return the lowest y of a point at or before x, or of a line from such a point to one after x."""
    before, after = [point for point in points if point[0] <= x], [point for point in points if point[0] > x]
    lines = (y0 + (y1 - y0) * (x - x0) / (x1 - x0) for x0, y0 in before for x1, y1 in after)
    return min([*(y for _, y in before), *lines])


def unseen_corpora(entries: Sequence[Entry]) -> list[str]:
    """List the evaluation sets that can compare these files: all were measured on them, and none was calibrated."""
    return [
        corpus
        for corpus in (entries[0].divergence if entries else ())
        if all(corpus in entry.divergence and corpus not in entry.seen_corpora for entry in entries)
    ]


def of(entry: Entry, entries: Sequence[Entry]) -> AgainstStock | None:
    """Set a row against the stock files among its model's rows, on the sets that its calibration did not see."""
    corpora = unseen_corpora([entry])
    stock = [other for other in entries if other.method == STOCK and not other.pruned_experts]
    point, curve = _point(entry, corpora), (_point(other, corpora) for other in stock)
    return compare(point, [each for each in curve if each]) if point else None


def _point(entry: Entry, corpora: Sequence[str]) -> Point | None:
    klds = [entry.divergence[corpus].kld if corpus in entry.divergence else 0 for corpus in corpora]
    return (entry.bytes, fmean(map(math.log, klds))) if entry.bytes and klds and min(klds) > 0 else None


class AgainstStockMeasurement(Measurement):
    name, position = "against_stock", 0

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        return {}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{} for _ in rows]  # The catalog calls `of` once it has all the rows.

    def columns(self, entry: Entry) -> dict[str, Any]:
        return {f"{self.name}.{name}": value for name, value in entry.against_stock or ()}

    def tables(self, entries: Sequence[Entry]) -> list[text.Table]:
        compared = [(entry, entry.against_stock) for entry in entries if entry.against_stock]
        if all(entry.method == STOCK and not entry.pruned_experts for entry, _ in compared):
            return []
        rows = [["Variant", "KLD over stock's", "Saved at equal KLD"]]
        for entry, found in compared:
            rows.append([entry.name, f"{found.kld_ratio:.2f}" if found.kld_ratio else "", text.size(found.bytes_saved)])
        note = (
            "Each file is set against the best of this catalog's stock files at its size, interpolated between them. "
            "A cell is empty where no stock files lie on both sides."
        )
        return [text.Table("Against stock files", rows, (0,), [note])]


REGISTERED = (AgainstStockMeasurement(),)
