"""This measurement sets each file against the best stock file of its size. It has no jobs of its own.

The stock curve is the lowest line through a model's stock files, with size on one axis and log KLD on the other. A
file's KLD here is the geometric mean over the evaluation sets that its calibration did not see.
"""

import math
from collections.abc import Sequence
from typing import Any

from quantmill import text
from quantmill.config.methods import STOCK
from quantmill.evaluate import comparison
from quantmill.evaluate.comparison import unseen_corpora as unseen_corpora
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


def _line(x: float, points: Sequence[Point]) -> dict[int, float]:
    """Return the weights of the one or two points, by their indices, that give the lowest line at x."""
    before = [index for index, point in enumerate(points) if point[0] <= x]
    lines = [{index: 1.0} for index in before]
    for left in before:
        for right, (after, _) in enumerate(points):
            if points[left][0] < x < after:
                share = (x - points[left][0]) / (after - points[left][0])
                lines.append({left: 1 - share, right: share})
    return min(lines, key=lambda line: sum(weight * points[index][1] for index, weight in line.items()))


def is_baseline(entry: Entry) -> bool:
    """Say whether a row is one that users could have without quantmill's own methods."""
    return entry.method in (STOCK, "existing") and not entry.pruned_experts


def compared(entries: Sequence[Entry]) -> list[Entry]:
    """Return one model's rows, each set against the baseline and against every `existing` row."""
    rivals, rows = [entry for entry in entries if entry.method == "existing"], []
    for entry in entries:
        against = (comparison.between(entry, rival) for rival in rivals if rival is not entry)
        rows.append(entry.model_copy(update={"against_stock": of(entry, entries), "against": [*filter(None, against)]}))
    return rows


def of(entry: Entry, entries: Sequence[Entry]) -> AgainstStock | None:
    """Set a row against the baseline of its model's rows, on the sets that its calibration did not see."""
    corpora = unseen_corpora([entry])
    others = [other for other in entries if is_baseline(other) and (other is not entry or other.method == STOCK)]
    others = [other for other in others if _point(other, corpora)]
    point, curve = _point(entry, corpora), [found for other in others if (found := _point(other, corpora))]
    found = compare(point, curve) if point else None
    if not (point and found and found.kld_ratio):
        return found
    line = [(others[index], weight) for index, weight in _line(max(point[0], min(curve)[0]), curve).items()]
    return AgainstStock(
        **dict(comparison.ratio(entry, line, corpora)),
        by_corpus={corpus: comparison.ratio(entry, line, [corpus]) for corpus in corpora},
        bytes_saved=found.bytes_saved,
        baseline={row.name: weight for row, weight in line},
    )


def _point(entry: Entry, corpora: Sequence[str]) -> Point | None:
    loss = comparison.log_kld(entry, corpora)
    return (entry.bytes, loss) if entry.bytes and loss is not None else None


class AgainstStockMeasurement(Measurement):
    name, position = "against_stock", 0

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        return {}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{} for _ in rows]  # The catalog calls `of` once it has all the rows.

    def columns(self, entry: Entry) -> dict[str, Any]:
        return {
            f"{self.name}.{name}": value
            for name, value in entry.against_stock or ()
            if name in ("kld_ratio", "bytes_saved")
        }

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
