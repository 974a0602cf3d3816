"""Reading documents from local files, a row or a passage at a time."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.config.models import Source
from quantmill.corpus import documents, json_rows, table_rows
from quantmill.corpus.documents import Document
from quantmill.errors import QuantmillError

Rows = Iterator[tuple[str, Any]]  # where a row is, and the row


def paths_of(location: str) -> list[Path]:
    path = Path(location).expanduser()
    if not path.exists():
        fix = "name the folder, as patterns are not expanded" if "*" in location else ""
        raise QuantmillError(f"{location} does not exist; {fix or f'relative paths start from {Path.cwd()}'}")
    if not (found := list(files.walk(path)) if path.is_dir() else [path]):
        raise QuantmillError(f"{location} is an empty folder; put the text in it")
    return found


def read(source: Source, passage_chars: int) -> Iterator[Document]:
    """A folder's binary files, such as a repository's pictures, are left out."""
    paths, binary = paths_of(str(source.path)), []
    for path in paths:
        if (rows := rows_of(path, source.field)) is not None:
            yield from from_rows(rows, source, passage_chars)
            continue
        try:
            yield from _text(path, source.min_chars, passage_chars)
        except files.BinaryFileError:
            binary.append(path)
            if len(binary) == len(paths):
                raise
    if binary:
        print(f"warning: {len(binary)} binary files are left out, such as {binary[0]}", file=sys.stderr)


def rows_of(path: Path, field: str | None = None) -> Rows | None:
    """None for a file whose suffix is not that of a format with rows."""
    suffix = files.suffix(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_rows.read(path)
    if suffix in (".csv", ".tsv"):
        return table_rows.read_delimited(path, [field.lower()] if field else documents.USUAL_FIELDS)
    return table_rows.read_parquet(path) if suffix == ".parquet" else None


def from_rows(rows: Rows, source: Source, passage_chars: int) -> Iterator[Document]:
    for where, row in rows:
        document = documents.from_row(row, source.field, where)
        if document and documents.size_chars(document) >= source.min_chars:
            yield from documents.split(document, passage_chars)


def _text(path: Path, min_chars: int, passage_chars: int) -> Iterator[Document]:
    with files.open_text(path) as file:
        if len(file.read(min_chars)) >= min_chars:
            file.seek(0)
            yield from ({"text": passage} for passage in documents.passages(file, passage_chars))
