"""Text files, in the encodings and compressions that people save them in."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from quantmill.errors import QuantmillError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SAMPLE_BYTES = 2**18


class BinaryFileError(QuantmillError):
    pass


def suffix(path: Path) -> str:
    """In lower case, and without that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Line ends become `\\n`."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as raw:
            encoding = _encoding(path, raw.read(_SAMPLE_BYTES))
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding=encoding)
    except UnicodeDecodeError as error:
        raise QuantmillError(
            f"{path} is not UTF-8 text (it has the byte 0x{error.object[error.start]:02x}), and its encoding is not "
            "certain; save it as UTF-8"
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise QuantmillError(f"cannot read {path}: {reason}; check the path and the file") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def _encoding(path: Path, sample: bytes) -> str:
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in sample or sample.startswith(b"%PDF-"):
        raise BinaryFileError(f"{path} is binary, or UTF-16 without a byte-order mark; save its text as UTF-8")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample, final=len(sample) < _SAMPLE_BYTES)
    except UnicodeDecodeError as error:
        import charset_normalizer

        # After a valid character beyond ASCII, a bad byte is damage and not another encoding.
        if not (sample[: error.start].isascii() and charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"])):
            raise
        _note_windows(path)
        return "cp1252"
    return "utf-8-sig"


@cache
def _note_windows(path: Path) -> None:
    print(f"{path} is not UTF-8, and is read as Windows-1252", file=sys.stderr)
