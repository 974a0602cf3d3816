"""Figures and tables for people to read. A table is Markdown, padded so that it reads in a terminal too."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # The first row is the header.
    left: tuple[int, ...]  # These columns hold text, and the others figures.
    notes: list[str]


def escape(text: str) -> str:
    """An underscore inside a word, as in Q4_K_M, means nothing to Markdown."""
    return re.sub(r"[\\*|<`]|&(?=#?\w+;)|\](?=[(\[])|(?<!\w)_|~(?=~)", r"\\\g<0>", " ".join(text.split()))


def table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> str:
    """The first row is the header. Columns are aligned right, but for those in `left`, where -1 is the last."""
    cells = [[escape(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    texts = {index % len(widths) for index in left}
    cells.insert(1, ["-" * width if i in texts else ":".rjust(width, "-") for i, width in enumerate(widths)])
    padded = (
        [cell.ljust(widths[i]) if i in texts else cell.rjust(widths[i]) for i, cell in enumerate(row)] for row in cells
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def size(size_bytes: float | None) -> str:
    if size_bytes is None:
        return ""
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def memory(*sizes_bytes: int) -> str:
    """In the unit that memory is sold in. Two sizes are a range."""
    digits = 1 if max(sizes_bytes) >= 10 * 2**30 else 2
    return "-".join(f"{size_bytes / 2**30:.{digits}f}" for size_bytes in sizes_bytes) + " GiB"


def rate(tps: float, *, measured: bool) -> str:
    """An estimate has a tilde and two digits."""
    return f"{tps:.1f}" if measured else f"~{float(f'{tps:.2g}'):,g}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"~{float(f'{seconds / length:.2g}'):g} {unit}"
    return f"~{float(f'{seconds:.2g}'):g} s"


def with_error(value: float, stderr: float | None) -> str:
    return f"{value:.3g}" + (f" ± {stderr:.2g}" if stderr else "")
