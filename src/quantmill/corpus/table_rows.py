"""The rows of a CSV, TSV or Parquet file."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.errors import QuantmillError, one_line

_HEADER_SEARCH_LINES = 40


def read_delimited(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """A line that names one of the `wanted` columns is the header."""
    csv.field_size_limit(2**31 - 1)
    with files.open_text(path) as file:
        top = list(itertools.islice(file, _HEADER_SEARCH_LINES))
        start, delimiter = _find_header(path, top, wanted)
        lines = itertools.chain(top[start:], file)
        spaced = f"{delimiter} " in "".join(top[start : start + 1])  # otherwise a leading space belongs to the text
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=delimiter != "\t")
        try:
            header = next(reader, [])
            for name, count in Counter(filter(None, map(str.strip, header))).items():
                if count > 1:
                    raise QuantmillError(f'{path}, line {start + 1}: two columns are named "{name}"; rename one')
            for cells in reader:
                where = f"{path}, line {start + reader.line_num}"
                if any(cells[len(header) :]):
                    raise QuantmillError(f"{where}: more cells than the header has; put quotes around the text")
                if any(cells) and cells != header:
                    named = itertools.zip_longest(header, cells[: len(header)])
                    yield where, {name: cell for name, cell in named if name.strip()}
        except csv.Error as error:
            raise QuantmillError(f"{path}, line {start + reader.line_num}: {error}; correct the quotes") from error


def _find_header(path: Path, top: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """Its line, under any title, and the delimiter. Without a wanted name, it is the first row of the usual width."""
    delimiters, best = "\t,;|" if files.suffix(path) == ".tsv" else ",;\t|", (0, 0, 0, ",")
    for number, line in enumerate(top):
        for delimiter in delimiters:
            if any(cell.strip(' "').lower() in wanted for cell in next(csv.reader([line], delimiter=delimiter))):
                return number, delimiter
    for rank, delimiter in enumerate(delimiters):
        reader, start, rows = csv.reader(top, delimiter=delimiter, skipinitialspace=True), 0, []
        for cells in reader:
            if width := sum(bool(cell.strip()) for cell in cells):
                rows.append((start, width))
            start = reader.line_num
        if widths := Counter(width for _, width in rows if width > 1).most_common(1):
            ((usual, count),) = widths
            first = next(line for line, width in rows if width >= usual)
            best = max(best, (count if 2 * count >= len(rows) else 0, -rank, first, delimiter))
    if best[0]:
        return best[2:]
    first = next((number for number, line in enumerate(top) if line.strip()), 0)
    return first, max(delimiters, key="".join(top[first : first + 1]).count)


def read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20).iter_batches(256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise QuantmillError(f"{path} is not a whole Parquet file ({one_line(error)}); write it again") from error
