"""This module formats figures and tables. A table is Markdown, padded so that it also reads well in a terminal."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # The first row is the header.
    left: tuple[int, ...]  # These columns hold text, and the others figures.
    notes: list[str]


def escape(text: str) -> str:
    """Escape text for Markdown, on one line. An underscore inside a word, as in Q4_K_M, needs no escape."""
    return re.sub(r"[\\*|<`]|&(?=#?\w+;)|\](?=[(\[])|(?<!\w)_|~(?=~)", r"\\\g<0>", " ".join(text.split()))


def table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> str:
    """Format a table whose first row is its header. Columns align right, except those in `left` (-1 is the last)."""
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
    return f"{size_bytes / 1e9:.2f} GB" if abs(size_bytes) >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def memory(*sizes_bytes: int) -> str:
    """Format a size in GiB, the unit that memory is sold in. Two sizes give a range."""
    digits = 1 if max(sizes_bytes) >= 10 * 2**30 else 2
    return "-".join(f"{size_bytes / 2**30:.{digits}f}" for size_bytes in sizes_bytes) + " GiB"


def rate(tps: float, *, measured: bool) -> str:
    """Format a speed in tokens per second. An estimate gets a tilde and two significant digits."""
    return f"{tps:.1f}" if measured else f"~{float(f'{tps:.2g}'):,g}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"~{float(f'{seconds / length:.2g}'):g} {unit}"
    return f"~{float(f'{seconds:.2g}'):g} s"


def with_error(value: float, stderr: float | None) -> str:
    return f"{value:.3g}" + (f" ± {stderr:.2g}" if stderr else "")
