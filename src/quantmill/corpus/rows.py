"""The rows of a JSON, JSONL, CSV, TSV or Parquet file are read one at a time."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from quantmill import files
from quantmill.config.corpora import CorpusSource
from quantmill.corpus import documents, turns
from quantmill.corpus.values import PROSE
from quantmill.errors import QuantmillError, one_line

Rows = Iterator[tuple[str, Any]]  # Each row comes after its place in the file, as a message names it.

TABLES = (".csv", ".tsv")
SUFFIXES = (".json", ".jsonl", ".ndjson", *TABLES, ".parquet")
MOST_ROW_CHARS, _HEAD_CHARS, _HEAD_LINES, _MOST_DEPTH = 2**26, 2**16, 40, 500
_TOO_LONG = f"a row has more than the limit of {MOST_ROW_CHARS} characters; split it"
_LISTS, _SPLITS = ("data", "rows", "items", "records", "examples"), ("train", "test", "validation", "dev")
_NAME = re.compile(r"[\w.:/#-]{1,8}|[\w.:/#-]{1,40}(?<=[!-~])")  # Some scripts have no spaces in a sentence.
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_SENTENCE = re.compile(r"(\S+\s+){3}\S|\s.*[.!?]$|[。！？]|[^\x00-\x7f]{12}")


def read(path: Path, source: CorpusSource | None = None, splits: Sequence[str] = ("train",)) -> Rows:
    """Read a corpus's file, or without a `source` a task's. Of several named lists, the first of `splits` is read."""
    if (suffix := files.suffix(path)) not in SUFFIXES:
        raise QuantmillError(f"{path} is not JSON, JSONL, CSV, TSV or Parquet; give it one of those suffixes")
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    with files.open_text(path, source.encoding if source else None) as file:
        yield from _table(path, file, source) if suffix in TABLES else _json(path, file, source, splits)


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARS + 1), ""), 1):
        if len(line) - line.endswith("\n") > MOST_ROW_CHARS:
            raise QuantmillError(f"{path}, line {number}: {_TOO_LONG}")
        yield line.lstrip("\ufeff")  # Files that were joined have a byte-order mark at each joint.


def _json(path: Path, file: TextIO, source: CorpusSource | None, splits: Sequence[str]) -> Rows:
    """Read a value from each line, unless the file's start shows one array, or a value that takes several lines."""
    head, is_json = file.read(_HEAD_CHARS), files.suffix(path) == ".json"
    file.seek(0)
    spread = re.match(r"\s*+.*[{\[,] *\n", head)
    single = (is_json or spread) and not re.search(r"[]}][ \t]*\n[\s\ufeff]*[\[{]", head)
    opening = re.match(rf'\s*(?:\{{\s*"({"|".join([*_LISTS, "train"])})"\s*:\s*)?\[', head) if single else None
    if opening and (not opening[1] or (source and is_json and len(head) == _HEAD_CHARS)):
        yield from _array(_streamed(path, file, f"{opening[1]}.item" if opening[1] else "item"), source)
        return
    for where, value in _streamed(path, file, "") if spread else _json_lines(path, file):
        if single and isinstance(value, dict) and not (source and documents.names_text(value, source.field)):
            lists = [name for name in value if name in (*_LISTS, *_SPLITS, *splits) and isinstance(value[name], list)]
            if len(lists := [split for split in splits if split in lists][:1] or lists) > 1:
                raise QuantmillError(f"{where}: it holds the lists {' and '.join(lists)}; save one as its own file")
            value = value[lists[0]] if lists else value
        is_array = isinstance(value, list) and (value or is_json)
        yield from _array(zip(itertools.repeat(where), value), source) if is_array else [(where, value)]


def _json_lines(path: Path, file: TextIO) -> Rows:
    for number, line in enumerate(_lines(path, file), 1):
        try:
            if line := line.strip():
                yield f"{path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "it is nested too deeply, or has an endless number")
            raise QuantmillError(f"{path}, line {number}: not valid JSON ({problem}); correct it") from error


def _streamed(path: Path, file: TextIO, prefix: str) -> Rows:
    """Yield the values at an ijson prefix. The parser gets at most a line at a time, so that lines can be named."""
    line, held, piece = 1, 0, ""

    def more(size: int) -> bytes:
        nonlocal line, held, piece
        if held > MOST_ROW_CHARS:
            raise QuantmillError(f"{path}, line {line}: {_TOO_LONG}")
        # The pieces grow with a long string, because the parser scans it again for each.
        last, piece = piece, file.readline(min(size and max(size, held), MOST_ROW_CHARS + 1 - held))
        line, held = line + (last.endswith("\n") and piece != ""), held + len(piece)
        return piece.encode()

    def checked(event: tuple[str, str, Any]) -> tuple[str, str, Any]:
        nonlocal held
        if event[0].count(".") > _MOST_DEPTH:
            raise ijson.JSONError("it is nested too deeply")
        held = held if event[0] != prefix and event[0].startswith(prefix) else 0
        return event

    tokens = ijson.basic_parse(SimpleNamespace(read=more), use_float=True, multiple_values=not prefix)
    try:
        yield from ((f"{path}, line {line}", row) for row in ijson.items(map(checked, ijson.parse(tokens)), prefix))
    except (ijson.JSONError, UnicodeDecodeError) as error:
        if isinstance(error, UnicodeDecodeError) and not re.match(rb"\xed[\xb0-\xbf]", error.object[error.start :]):
            raise  # This is the file's encoding, and not the escape of half a surrogate pair.
        problem = one_line(error).partition(" (right here)")[0]
        raise QuantmillError(f"{path}, line {line}: not valid JSON ({problem!r}); correct it") from error


def _array(items: Rows, source: CorpusSource | None) -> Rows:
    """Yield an array's items as rows. If they are turns, and `field` names no key of theirs, they are one row."""
    for number, (where, item) in enumerate(items, 1):
        if source and number == 1 and turns.is_turn(item) and not item.keys() & {"text", source.field}:
            item = [item, *(turn for _, turn in items)]
        yield f"{where}, item {number}", item


def _table(path: Path, file: TextIO, source: CorpusSource | None) -> Rows:
    csv.field_size_limit(MOST_ROW_CHARS)
    lines, quotes = _lines(path, file), source.quotes if source else None
    top = list(itertools.islice(lines, _HEAD_LINES))
    if top and re.fullmatch(r"sep=.\s*", top[0]):  # This line is meant for Excel.
        top[0] = "\n"
    start, mark = _find_header(path, top, source)
    known = _given_header(f"{path}, line {start + 1}", list(csv.reader(top[start:], delimiter=mark)), source)
    if known:  # Each line is one text, in which a comma is only a comma unless the line is in quotes.
        start, mark = 0, "\0"
    spaced = f"{mark} " in "".join(top[start : start + 1])  # Otherwise a leading space belongs to the text.
    options: Any = {"skipinitialspace": spaced, "quoting": csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL}
    reader = csv.reader(itertools.chain(top[start:], lines), delimiter=mark, strict=True, **options)
    fix = "correct the quotes" + ", or set `quotes`: false if they are text, true if they enclose it" * bool(source)
    where, header = f"{path}, line {start + 1}", known
    try:
        for cells in reader:
            header = header or cells
            if header is cells and len(names := [name.strip() for name in cells if name.strip()]) > len(set(names)):
                raise QuantmillError(f'{where}: two columns are named "{max(names, key=names.count)}"; rename one')
            if "".join(cells[len(header) :]).strip():
                raise QuantmillError(f"{where}: more cells than the header has; put quotes around the text")
            tabs = [line.count("\t") for line in "\t".join(cells).split("\n") if line] if mark == "\t" else []
            if len(tabs) > 1 and min(tabs) == len(header) - 1 > 0 and not quotes:  # Much TSV has no quoting.
                raise QuantmillError(f"{where}: a quoted cell holds lines that may be rows; {fix}")
            if "".join(cells).strip() and cells != header:
                yield where, _row(header, cells, keeps_unnamed=bool(source))
            where = f"{path}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        problem = _TOO_LONG if "limit" in str(error) else f"a cell opens with a quote and does not end with one; {fix}"
        raise QuantmillError(f"{where}: {problem}") from error


def _row(header: list[str], cells: list[str], *, keeps_unnamed: bool) -> dict[str, str | None]:
    row = {}
    for number, (name, cell) in enumerate(itertools.zip_longest(header, cells), 1):
        if (name or "").strip():
            row[name] = cell
        elif keeps_unnamed and PROSE.search(cell or ""):
            row[f"column {number}"] = cell
    return row


def _given_header(where: str, top: list[list[str]], source: CorpusSource | None) -> list[str]:
    """Return a header for a single column of text that has none. Refuse a first row that may not be the header."""
    first, *below = [[cell.strip() for cell in cells] for cells in top if "".join(cells).strip()] or [[]]
    if not source or not first or documents.names_text(first, source.field):
        return []
    is_single = 2 * sum(len(cells) == 1 for cells in (first, *below)) > len(below)
    is_text = any(_SENTENCE.search(cell) for cell in first)
    if is_text and is_single and not source.field:
        return ["text"]
    if len(first) > 1:
        in_doubt = is_text or any(_NUMBER.fullmatch(cell) for cell in first)
    else:
        in_doubt = not _NAME.fullmatch(first[0]) or (bool(below) and all(_NAME.fullmatch(cells[0]) for cells in below))
    if in_doubt and not source.field:
        raise QuantmillError(
            f"{where}: this may be the first row of a table without a header; put a header above it that names the "
            "column of the text `text`, or if it is the header, name that column in `field`"
        )
    return []


def _find_header(path: Path, top: list[str], source: CorpusSource | None) -> tuple[int, str]:
    """Return the index of the header's line, and the delimiter. A title above the header has fewer cells than it."""
    found = []
    for mark in "\t,;|" if files.suffix(path) == ".tsv" else ",;\t|":
        reader, start = csv.reader(top, delimiter=mark, skipinitialspace=True), 0
        for cells in reader:
            if width := max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0):
                found.append((start, mark, width, source and documents.names_text(cells, source.field)))
            start = reader.line_num
    found.sort(key=lambda row: row[0])
    for start, mark, width, _ in (row for row in found if row[3]):
        if (rival := next(row[0] for row in found if row[2] >= width)) < start and source and not source.field:
            raise QuantmillError(f"{path}: line {rival + 1} or {start + 1} may be the header; name a column in `field`")
        return start, mark
    for (mark, width), count in Counter(row[1:3] for row in found if row[2] > 1).most_common(1):
        if 2 * count >= sum(row[1] == mark for row in found):  # Most rows have this delimiter and this many cells.
            return next(row[:2] for row in found if row[1] == mark and row[2] >= width)
    return min(found, key=lambda row: (row[0], -row[2]), default=(0, ","))[:2]


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20).iter_batches(256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise QuantmillError(f"{path} is not a whole Parquet file ({one_line(error)}); write it again") from error
