"""This module reads documents from local files, a row or a passage at a time."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from quantmill import files
from quantmill.config.models import Source
from quantmill.corpus import documents, rows
from quantmill.corpus.documents import Document
from quantmill.errors import QuantmillError

Found = tuple[str | None, Document | None]  # These are the field, if it is a row, and the document unless left out.


def paths_of(location: str) -> list[Path]:
    path = Path(location).expanduser()
    if not path.exists():
        fix = "name the folder, as patterns are not expanded" if "*" in location else ""
        raise QuantmillError(f"{location} does not exist; {fix or f'relative paths start from {Path.cwd()}'}")
    if not (found := list(files.walk(path)) if path.is_dir() else [path]):
        raise QuantmillError(f"{location} is an empty folder; put the text in it")
    return found


def scan(source: Source, passage_chars: int) -> Iterator[Found]:
    """Yield what each row or passage gives. A folder's binary files, such as a repository's pictures, are left out."""
    paths, binary = paths_of(str(source.path)), []
    for path in paths:
        if files.suffix(path) in rows.SUFFIXES:
            yield from from_rows(rows.read(path, source), source)
            continue
        try:
            with files.open_text(path, source.encoding) as file:
                texts = documents.passages(file, passage_chars)
                long_enough = len(file.read(source.min_chars)) >= source.min_chars
                file.seek(0)
                yield from ((None, passage if long_enough else None) for passage in texts)
        except files.BinaryFileError as error:
            binary.append(error)
            if len(binary) == len(paths):
                raise
    if binary:
        print(f"warning: {len(binary)} binary files are left out: {binary[0]}", file=sys.stderr)


def from_rows(found: rows.Rows, source: Source) -> Iterator[Found]:
    for field, document in (documents.from_row(row, source.field, where) for where, row in found):
        yield field, document if document and documents.size_chars(document) >= source.min_chars else None


def in_passages(found: Iterable[Found], passage_chars: int) -> Iterator[Document]:
    return (part for _, document in found if document for part in documents.split(document, passage_chars))


def read(source: Source, passage_chars: int) -> Iterator[Document]:
    return in_passages(scan(source, passage_chars), passage_chars)
