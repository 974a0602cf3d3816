"""Local files give their documents a row or a passage at a time."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from quantmill import files
from quantmill.config.corpora import CorpusSource
from quantmill.corpus import conversations, documents, rows
from quantmill.corpus.documents import Document, Found
from quantmill.errors import QuantmillError

_POINTERS = {b"version https://git-lfs": "git lfs pull", b"/annex/objects/": "git annex get"}
_MOST_POINTER_BYTES = 1024
_MOST_NAMED = 8
# Plain text is split by whole files if there are this many, and otherwise by passages of this size.
_MANY_FILES, _SPLIT_CHARS = 20, 2048


def paths_of(location: str) -> list[Path]:
    path = Path(location).expanduser()
    if not path.exists():
        fix = "name the folder, as patterns are not expanded" if "*" in location else ""
        raise QuantmillError(f"{location} does not exist; {fix or f'relative paths start from {Path.cwd()}'}")
    if not (found := list(files.walk(path)) if path.is_dir() else [path]):
        raise QuantmillError(f"{location} is an empty folder; put the text in it")
    for file in found:
        _refuse_pointer(file)
    return found


def _refuse_pointer(path: Path) -> None:
    content = path.read_bytes() if path.is_file() and path.stat().st_size < _MOST_POINTER_BYTES else b""
    for start, command in _POINTERS.items():
        if content.removeprefix(b"\xef\xbb\xbf").startswith(start):
            raise QuantmillError(
                f"{path} is only a Git LFS or git-annex pointer to the real file; run `{command}` in its repository"
            )


def scan(source: CorpusSource, passage_chars: int) -> Iterator[Found]:
    """Yield what each row or passage gives. A folder's binary files, such as a repository's pictures, are left out.

    Texts of the other split are passed over. Conversations are not, as their split is known only from all the rows.
    """
    paths, binary_count = paths_of(str(source.path)), 0
    for path in paths:
        if files.suffix(path) in rows.SUFFIXES:
            found = from_rows(rows.read(path, source), source)
            yield from (row for row in found if not row.document or _may_be_in(source.split, row.document))
            continue
        try:
            with files.open_text(path, source.encoding) as file:
                texts = _passages(file, source.split, passage_chars, by_file=len(paths) >= _MANY_FILES)
                long_enough = len(file.read(source.min_chars)) >= source.min_chars
                file.seek(0)
                yield from (Found(None, passage if long_enough else None) for passage in texts)
        except files.BinaryFileError:
            binary_count += 1
            if binary_count == len(paths):
                raise
            yield Found(None, None, [f"binary {path.suffix.lower()} files".replace("  ", " ")])


def _may_be_in(split: str | None, document: Document) -> bool:
    if split is None or "text" not in document:
        return True
    return conversations.is_in(split, conversations.mark_of(conversations.words_of(document["text"])))


def _passages(file: TextIO, split: str | None, passage_chars: int, *, by_file: bool) -> Iterator[Document]:
    """Yield a split's passages. It is chosen before they are cut, so that corpora of any `length` agree on it."""
    if split and not by_file:
        for part in documents.passages(file, _SPLIT_CHARS):
            yield from documents.split(part, passage_chars) if _may_be_in(split, part) else ()
    elif _may_be_in(split, {"text": file.read(_SPLIT_CHARS * 8)}):
        file.seek(0)
        yield from documents.passages(file, passage_chars)


def from_rows(found: rows.Rows, source: CorpusSource) -> Iterator[Found]:
    for where, row in found:
        read = documents.from_row(row, source.field, where)
        is_short = read.document and documents.size_chars(read.document) < source.min_chars
        yield read._replace(document=None) if is_short else read


def in_passages(found: Iterable[Found], passage_chars: int, left_out: Counter[str]) -> Iterator[Document]:
    """Yield the documents, with long rows cut into passages, and count in `left_out` what they lack."""
    for field, document, lacking in found:
        left_out.update(lacking)
        parts = list(documents.split(document, passage_chars)) if document else []
        if document and field is not None and len(parts) > 1:
            row = zlib.crc32(" ".join(document["text"].split()).encode())
            parts = [part | {"row": row} for part in parts]
        yield from parts


def read(source: CorpusSource, passage_chars: int) -> Iterator[Document]:
    """Yield the documents in the order of their rows, with each request of a log on its own."""
    return in_passages(scan(source, passage_chars), passage_chars, Counter())


def whole(source: CorpusSource, passage_chars: int, left_out: Counter[str]) -> Iterator[Document]:
    """Yield the documents of the source's split, with a log's requests joined into conversations."""
    found = in_passages(scan(source, passage_chars), passage_chars, left_out)
    return conversations.merged(found, source.split, left_out)


def listing(left_out: Counter[str]) -> str:
    """Name what was left out, with the number of rows, files or conversations for each."""
    named = [f"{what[:100]} ({count:,})" for what, count in sorted(left_out.items(), key=lambda item: (-item[1], item))]
    return ", ".join(named[:_MOST_NAMED]) + (f" and {len(named) - _MOST_NAMED} more" if named[_MOST_NAMED:] else "")
