"""This module lays out the chart of KLD against size. It becomes an SVG, since a model card runs no scripts."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from quantmill import paths, text
from quantmill.catalog import quality, texts
from quantmill.config.methods import EXISTING
from quantmill.evaluate.against_stock import is_baseline
from quantmill.records.catalog import Entry

# The picture is narrow, so that its text can still be read when a phone scales it down.
_LEFT, _RIGHT, _TOP, _LEAST_HEIGHT = 56, 360, 12, 260
_LINE, _LETTER = 16, 7.5  # A line of names is this high, and a letter about this wide.
_MARGIN = 1.5  # The axis of KLD reaches this factor beyond the points.


class Point(NamedTuple):
    name: str
    group: str  # This is "own", "rival" or "other".
    x: float
    y: float
    bar: list[float]  # These are the heights of the interval's ends.


def layout(entries: Sequence[Entry], own: Collection[str]) -> dict[str, Any] | None:
    """Return what assets/chart.svg.jinja draws: these files and the baseline's, on text that no calibration saw."""
    corpora, scored = texts.averaged(entries), []
    for entry in entries:
        score = quality.score(entry, corpora)
        is_shown = (entry.name in own or is_baseline(entry)) and entry.method != paths.REFERENCE_NAME
        if is_shown and entry.bytes and score and score.kld and not score.seen:
            scored.append((entry, entry.bytes, score))
    if not any(entry.name in own for entry, _, _ in scored):
        return None
    sizes, klds = [size for _, size, _ in scored], [score.kld for _, _, score in scored]
    least, most, low, high = 0.95 * min(sizes), 1.05 * max(sizes), min(klds) / _MARGIN, max(klds) * _MARGIN
    bottom = _TOP + max(_LEAST_HEIGHT, _LINE * len(scored))

    def x(size: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (size - least) / (most - least), 1)

    def y(kld: float) -> float:
        share = math.log(kld / low) / math.log(high / low)
        return round(bottom - (bottom - _TOP) * min(max(share, 0), 1), 1)

    points = []
    for entry, size, score in sorted(scored, key=lambda found: -found[2].kld):
        group = "own" if entry.name in own else "rival" if entry.method == EXISTING else "other"
        name = entry.name + " (rejected)" * entry.rejected
        points.append(Point(name, group, x(size), y(score.kld), [y(end) for end in score.interval or ()]))
    factors = (1, 2, 5) if high / low < 1000 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    return {
        "corpus": corpora[0] if len(corpora) == 1 else f"{len(corpora)} texts, as a geometric mean",
        "box": (_LEFT, _RIGHT, _TOP, bottom),
        "width": round(_RIGHT + 24 + _LETTER * max(12, *(len(point.name) for point in points))),
        "points": list(zip(points, _name_heights([point.y for point in points], bottom), strict=True)),
        "curve": " ".join(f"{x(size)},{y(kld)}" for size, kld in quality.baseline(entries, corpora)),
        "columns": [(x(size), text.size(size)) for size in (least + (most - least) * step / 3 for step in range(4))],
        "rows": [(y(tick), f"{tick:g}") for tick in ticks if low <= tick <= high],
    }


def _name_heights(wanted: Sequence[float], bottom: float) -> list[float]:
    """Place names in a column, in their order, each as near to its point's height as the others allow."""
    heights: list[float] = []
    for height in wanted:
        heights.append(max(height, heights[-1] + _LINE) if heights else height)
    return [min(height, bottom - _LINE * (len(heights) - 1 - index)) for index, height in enumerate(heights)]
