"""This measurement sets each file against the baseline at its size, and against every rival. It has no jobs.

The baseline is the lowest line through a model's stock and existing GGUFs, with size on one axis and log KLD on the
other. A file's KLD here is the geometric mean over the evaluation sets that its calibration did not see.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from quantmill import paths, text
from quantmill.config.methods import EXISTING, GGUF, STOCK
from quantmill.evaluate import comparison
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.measurement import Measurement
from quantmill.records.catalog import Against, AgainstStock, Comparison, Entry, Ratio
from quantmill.records.jobs import Row

Point = tuple[float, float]  # This is a file's bytes and its log KLD.

_LEAST_WEIGHT = 1e-3  # A file that differs from one on the line by a longer header is set against that file alone.


def compare(point: Point, curve: Sequence[Point]) -> AgainstStock | None:
    """Set a point against the lowest line through others. The line is never extended beyond them."""
    if not curve:
        return None
    (size, loss), smallest, largest = point, min(curve)[0], max(curve)[0]
    nearest = min(max(size, smallest), largest)
    is_on_curve = abs(nearest - size) <= comparison.SAME_SIZE * nearest
    ratio = math.exp(loss - _lowest(nearest, curve)) if is_on_curve else None
    turned = [(other_loss, other_size) for other_size, other_loss in curve]
    saved_bytes = round(_lowest(loss, turned) - size) if min(turned)[0] <= loss <= max(turned)[0] else None
    return None if ratio is None and saved_bytes is None else AgainstStock(kld_ratio=ratio, bytes_saved=saved_bytes)


def _lowest(x: float, points: Sequence[Point]) -> float:
    return _height(line(x, points), points)


def line(x: float, points: Sequence[Point]) -> dict[int, float]:
    """Find the lowest of the points at or before x, and of the lines across x. Return the weights of its points."""
    lines = [{index: 1.0} for index, (start, _) in enumerate(points) if start <= x]
    for left, (start, _) in enumerate(points):
        for right, (end, _) in enumerate(points):
            if start < x < end:
                share = (x - start) / (end - start)
                lines.append({left: 1 - share, right: share})
    return min(lines, key=lambda weights: _height(weights, points))


def _height(weights: dict[int, float], points: Sequence[Point]) -> float:
    return sum(weight * points[index][1] for index, weight in weights.items())


def is_baseline(entry: Entry) -> bool:
    """Say whether a row is a GGUF that users could have without quantmill's own methods."""
    return entry.method in (STOCK, EXISTING) and entry.format == GGUF and not entry.pruned_experts


def compared(entries: Sequence[Entry]) -> list[Entry]:
    """Return one model's rows, each set against the baseline and against every `existing` row."""
    rivals, rows = [entry for entry in entries if entry.method == EXISTING], []
    for entry in entries:
        others = [] if entry.method == paths.REFERENCE_NAME else [rival for rival in rivals if rival is not entry]
        against = (comparison.between(entry, rival) for rival in others)
        rows.append(entry.model_copy(update={"against_stock": of(entry, entries), "against": [*filter(None, against)]}))
    return rows


def of(entry: Entry, entries: Sequence[Entry]) -> AgainstStock | None:
    """Set a row against the baseline of its model's rows. An existing file is set against the line of the others."""
    corpora = comparison.unseen_corpora([entry])
    point = _point(entry, corpora)
    if not point:
        return None
    rows, curve = [], []
    for other in filter(is_baseline, entries):
        if (other is not entry or other.method == STOCK) and (own := _point(other, corpora)):
            rows.append(other)
            curve.append(own)
    found = compare(point, curve)
    if not (found and found.kld_ratio):
        return found
    weights = line(max(point[0], min(curve)[0]), curve)
    mixture = [(rows[index], weight) for index, weight in weights.items() if weight > _LEAST_WEIGHT]
    if len(mixture) == 1:
        mixture = [(mixture[0][0], 1.0)]
    return AgainstStock(
        **dict(comparison.ratio(entry, mixture, corpora)),
        by_corpus={corpus: comparison.ratio(entry, mixture, [corpus]) for corpus in corpora},
        bytes_saved=found.bytes_saved,
        baseline={row.name: weight for row, weight in mixture},
    )


def _point(entry: Entry, corpora: Sequence[str]) -> Point | None:
    loss = comparison.log_kld(entry, corpora)
    return (entry.bytes, loss) if entry.bytes and loss is not None else None


def worth_showing(entry: Entry) -> AgainstStock | None:
    """Return a row's comparison with the baseline, unless the row is itself the baseline at its size."""
    found = entry.against_stock
    return found if found and entry.name not in found.baseline else None


class AgainstStockMeasurement(Measurement):
    name, position = "against_stock", 0

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        return {}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{} for _ in rows]  # The catalog calls `compared` once it has all the rows.

    def columns(self, entry: Entry) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        if found := entry.against_stock:
            cells |= {f"{self.name}.bytes_saved": found.bytes_saved} | _columns(self.name, found)
        for rival in entry.against:
            prefix = f"against.{rival.name}"
            cells |= {f"{prefix}.size_ratio": rival.size_ratio, f"{prefix}.trade_off": rival.trade_off}
            cells |= _columns(prefix, rival)
        return cells

    def tables(self, entries: Sequence[Entry]) -> Iterator[text.Table]:
        shown = [(entry.name, found) for entry in entries if (found := worth_showing(entry))]
        if shown:
            yield _baseline_table(shown)
        pairs = [(entry.name, rival) for entry in entries for rival in entry.against]
        if pairs:
            yield _rival_table(pairs)


def _columns(prefix: str, found: Ratio) -> dict[str, Any]:
    low, high = found.kld_ratio_interval or (None, None)
    verdict = found.verdict if found.kld_ratio_interval else None
    own = {"kld_ratio": found.kld_ratio, "kld_ratio_low": low, "kld_ratio_high": high, "verdict": verdict}
    cells = {f"{prefix}.{name}": value for name, value in own.items()}
    for corpus, ratio in found.by_corpus.items() if isinstance(found, Comparison) else ():
        cells |= _columns(f"{prefix}.by_corpus.{corpus}", ratio)
    return cells


def _baseline_table(shown: Sequence[tuple[str, AgainstStock]]) -> text.Table:
    rows = [["Variant", "Baseline", "KLD ratio", "Saved at equal KLD"]]
    for name, found in shown:
        is_tie = found.kld_ratio_interval and found.verdict == "same"
        saved = "" if is_tie else text.size(found.bytes_saved)
        rows.append([name, " to ".join(found.baseline), comparison.cell(found), saved])
    note = (
        "The baseline is the best of this catalog's stock and existing GGUFs at a file's size, interpolated between "
        "them. A cell is empty where none lie on both sides, and a tie saves nothing."
    )
    return _with_texts(text.Table("Against stock files", rows, (0, 1, 2), [note]), [found for _, found in shown])


def _rival_table(pairs: Sequence[tuple[str, Against]]) -> text.Table:
    rows = [["Variant", "Against", "KLD ratio", "Size ratio", "Result"]]
    for name, found in pairs:
        rows.append([name, found.name, comparison.cell(found), f"{found.size_ratio:.3f}", _result(found)])
    note = "An existing file's calibration is not known, so it may have seen the text."
    table = text.Table("Against existing files", rows, (0, 1, 2, 4), [note])
    return _with_texts(table, [found for _, found in pairs])


def _result(found: Against) -> str:
    if found.trade_off:
        return "closer, but larger" if found.verdict == "better" else "smaller, but further"
    return {"better": "wins", "worse": "loses", "same": "tie" if found.kld_ratio_interval else ""}[found.verdict]


def _with_texts(table: text.Table, comparisons: Sequence[Comparison]) -> text.Table:
    """Say what a table's ratios are. Where they are means, add a column that names the texts with a loss or a tie."""
    notes = ["A KLD ratio below 1 is better. Its 95% interval, in brackets, comes from resampling whole documents."]
    by_corpus = [pair for found in comparisons for pair in found.by_corpus.items()]
    if lacking := dict.fromkeys(corpus for corpus, own in by_corpus if own.kld_ratio and not own.kld_ratio_interval):
        notes.append(f"There is no interval on {', '.join(lacking)}; measure on more than one document for that.")
    if all(len(found.by_corpus) <= 1 for found in comparisons):
        return table._replace(notes=[*notes, *table.notes])
    notes.append("It is the geometric mean over the texts that the files' calibration did not see.")
    cells = ["By text", *map(_by_text, comparisons)]
    rows = [[*row, cell] for row, cell in zip(table.rows, cells, strict=True)]
    return text.Table(table.title, rows, (*table.left, -1), [*notes, *table.notes])


def _by_text(found: Comparison) -> str:
    parts = []
    for verdict, words in (("better", "better"), ("same", comparison.NO_DIFFERENCE), ("worse", "worse")):
        names = [name for name, own in found.by_corpus.items() if own.verdict == verdict and own.kld_ratio_interval]
        if len(names) == len(found.by_corpus) > 1:
            return f"{words} on every text"
        if names:
            parts.append(f"{words} on {', '.join(names)}")
    return "; ".join(parts)


REGISTERED = (AgainstStockMeasurement(),)
