"""Reading documents from local files, a row or a passage at a time."""

import csv
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.config.models import Source
from quantmill.corpus import documents
from quantmill.corpus.documents import Document
from quantmill.errors import QuantmillError, one_line

Rows = Iterator[tuple[str, Any]]  # where a row is, and the row

_HEADER_SEARCH_LINES = 20


def paths_of(location: str) -> list[Path]:
    path = Path(location).expanduser()
    if not path.exists():
        raise QuantmillError(f"{location} does not exist; relative paths start from {Path.cwd()}")
    if not (found := list(files.walk(path)) if path.is_dir() else [path]):
        raise QuantmillError(f"{location} is an empty folder; put the text in it")
    return found


def read(source: Source, passage_chars: int) -> Iterator[Document]:
    for path in paths_of(str(source.path)):
        if (rows := rows_of(path, source.field)) is None:
            yield from _text(path, source.min_chars, passage_chars)
        else:
            yield from from_rows(rows, source, passage_chars)


def rows_of(path: Path, field: str | None = None) -> Rows | None:
    """None for a file whose suffix is not that of a format with rows."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_rows(path)
    if suffix in (".csv", ".tsv"):
        return _table_rows(path, field)
    return _parquet_rows(path) if suffix == ".parquet" else None


def from_rows(rows: Rows, source: Source, passage_chars: int) -> Iterator[Document]:
    for where, row in rows:
        document = documents.from_row(row, source.field, where)
        if document and documents.size_chars(document) >= source.min_chars:
            yield from documents.split(document, passage_chars)


def _text(path: Path, min_chars: int, passage_chars: int) -> Iterator[Document]:
    with files.open_text(path) as file:
        if len(file.read(min_chars)) < min_chars:
            return
    with files.open_text(path) as file:
        for passage in documents.passages(file, passage_chars):
            if "\0" in passage:
                raise QuantmillError(f"{path} is binary; give UTF-8 text, JSON, JSONL, CSV or Parquet")
            yield {"text": passage}


def _json_rows(path: Path) -> Rows:
    """One value per line, or, if the first line is not one, a single JSON document."""
    with files.open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for index, (number, line) in enumerate(lines):
            try:
                value = json.loads(line)
            except ValueError as error:
                if index:
                    raise _not_json(path, number, error) from error
                try:
                    value = json.loads(line + file.read())
                except json.JSONDecodeError as whole_error:
                    raise _not_json(path, number + whole_error.lineno - 1, whole_error) from error
            if isinstance(value, list) and not _is_conversation(value):
                yield from ((f"{path}, item {item}", row) for item, row in enumerate(value, 1))
            else:
                yield f"{path}, line {number}", value


def _is_conversation(values: list[Any]) -> bool:
    return all(isinstance(value, dict) and value.keys() & {"role", "from"} for value in values)


def _not_json(path: Path, line: int, error: ValueError) -> QuantmillError:
    return QuantmillError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}); correct that line")


def _table_rows(path: Path, field: str | None) -> Rows:
    csv.field_size_limit(2**31 - 1)
    with files.open_text(path) as file:
        top = list(itertools.islice(file, _HEADER_SEARCH_LINES))
        start, delimiter = _find_header(path, top, field)
        lines = itertools.chain(top[start:], file)
        spaced = f"{delimiter} " in "".join(top[start : start + 1])  # otherwise a leading space belongs to the text
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=delimiter != "\t")
        try:
            header = next(reader, [])
            for cells in reader:
                where = f"{path}, line {start + reader.line_num}"
                if any(cells[len(header) :]):
                    raise QuantmillError(f"{where}: more cells than the header has; put quotes around the text")
                if any(cells) and cells != header:
                    yield where, dict(itertools.zip_longest(header, cells[: len(header)]))
        except csv.Error as error:
            raise QuantmillError(f"{path}, line {start + reader.line_num}: {error}; correct the quotes") from error


def _find_header(path: Path, top: list[str], field: str | None) -> tuple[int, str]:
    """The first line, under any title, that names the wanted column, and the delimiter that reveals it."""
    wanted = {field.lower()} if field else set(documents.USUAL_FIELDS)
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    for number, line in enumerate(top):
        for delimiter in delimiters:
            if wanted & {cell.strip(' "').lower() for cell in next(csv.reader([line], delimiter=delimiter))}:
                return number, delimiter
    first = next((number for number, line in enumerate(top) if line.strip()), 0)
    return first, max(delimiters, key="".join(top[first : first + 1]).count)


def _parquet_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20).iter_batches(256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise QuantmillError(f"{path} is not a whole Parquet file ({one_line(error)}); write it again") from error
