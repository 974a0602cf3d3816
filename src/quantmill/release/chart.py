"""This module lays out the chart of KLD against size. It becomes an SVG, since a model card runs no scripts."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from quantmill import text
from quantmill.config.methods import STOCK
from quantmill.evaluate.against_stock import unseen_corpora
from quantmill.records.catalog import Entry

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 610, 20, 330


def layout(entries: Sequence[Entry], own: Collection[str]) -> dict[str, Any] | None:
    """Return what assets/chart.svg.jinja draws, which is the KLD on text that no calibration saw, on a log scale."""
    corpus = next(iter(unseen_corpora([entry for entry in entries if entry.name in own])), "")
    found = [(e.name, e.bytes or 0, e.divergence[corpus].kld) for e in entries if corpus in unseen_corpora([e])]
    points = [(name, size, math.log10(kld)) for name, size, kld in found if kld > 0]
    if not any(name in own for name, _, _ in points):
        return None
    sizes, powers = [point[1] for point in points], [point[2] for point in points]
    least, most = 0.95 * min(sizes), 1.05 * max(sizes)
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x(size: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * (size - least) / (most - least))

    def y(power: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (power - low) / (high - low))

    stock = {entry.name for entry in entries if entry.method == STOCK}
    marks = (least + (most - least) * step / 4 for step in range(5))
    return {
        "corpus": corpus,
        "box": (_LEFT, _RIGHT, _TOP, _BOTTOM),
        "points": [(name, x(size), y(power), name in own, name in stock) for name, size, power in points],
        "curve": " ".join(f"{x(size)},{y(power)}" for size, power in sorted(p[1:] for p in points if p[0] in stock)),
        "columns": [(x(size), text.size(size)) for size in marks],
        "rows": [(y(power), f"{10.0**power:g}") for power in range(low, high + 1)],
    }
