"""This module reads text, writes files atomically and hashes their contents."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import lzma
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from quantmill.errors import QuantmillError

SCRATCH_VARIABLE = "_QUANTMILL_SCRATCH"

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SAMPLE_BYTES = 2**18
_REMEMBERED_BYTES = 2**20  # A smaller file is hashed faster than its hash is looked up.


class BinaryFileError(QuantmillError):
    pass


def suffix(path: Path) -> str:
    """Return the suffix that tells a file's format, in lower case: `.csv` for `a.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, which may be compressed. It is UTF-8 unless it starts with the byte-order mark of UTF-16."""
    fix = "save it as UTF-8, or for a corpus set the source's `encoding`, such as cp1252, cp1250 or utf-32"
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as raw:
            sample = raw.read(_SAMPLE_BYTES)
            encoding = encoding or ("utf-16" if sample[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
            if "\0" in sample.decode(encoding, "replace") or sample.startswith(b"%PDF-"):
                raise BinaryFileError(f"{path} is binary or has a NUL, so it is no {encoding.upper()} text; {fix}")
            raw.seek(0)
            file = io.TextIOWrapper(raw, "utf-8-sig" if encoding == "utf-8" else encoding)
            try:
                yield file
            except UnicodeError as error:
                end = raw.tell() - len(error.object) + error.start if isinstance(error, UnicodeDecodeError) else 0
                raw.seek(0)
                line = 1 + sum(raw.read(min(2**20, end - at)).count(b"\n") for at in range(0, end, 2**20))
                raise QuantmillError(f"{path} is not {encoding.upper()} text in line {line}; {fix}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise QuantmillError(f"cannot read {path}: {reason}; check the path and the file") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def cache_dir() -> Path:
    """Return the folder of the cache that all runs share."""
    if chosen := os.environ.get("QUANTMILL_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantmill"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Delete a file or a folder in one step, so that a kill leaves none of it under its name."""
    if path.exists() or path.is_symlink():
        remove(path.rename(_part(path)))


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a unique name to write to, and rename it to `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    part = _part(target)
    try:
        yield part
        part.replace(target)
    finally:
        remove(part)


@contextmanager
def scratch(beside: Path) -> Iterator[Path]:
    """Yield a temporary folder on the disk of a job's file, which `sweep` finds if the job is killed."""
    (part := _part(beside)).mkdir(parents=True)
    try:
        yield part
    finally:
        remove(part)


def local_scratch(beside: Path) -> AbstractContextManager[Path]:
    """Return a `scratch` that is on a cluster node's own disk where it can be. No file can be renamed out of it."""
    local = os.environ.get(SCRATCH_VARIABLE)
    return scratch(Path(local, beside.name) if local else beside)


def _part(target: Path) -> Path:
    return target.absolute().with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")


@contextmanager
def resumable(target: Path, identity: str) -> Iterator[Path]:
    """Yield a folder that becomes `target` if the block succeeds, and otherwise waits for the same `identity`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    work = target.absolute().with_name(f".{target.name}.{identity[:12]}.work")
    for other in work.parent.glob(f".{glob.escape(target.name)}.????????????.work"):
        if other != work:
            remove(other)
    work.mkdir(exist_ok=True)
    yield work
    remove(target)
    work.replace(target)


def sweep(target: Path) -> None:
    """Delete what killed writers of `target` left behind."""
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.????????.part"):
        remove(leftover)


def write_text(target: Path, text: str, *, durable: bool = False) -> None:
    """Write a file atomically. With `durable`, its content reaches the disk before it gets its name."""
    with staged(target) as part, part.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def copy(source: Path, target: Path) -> None:
    with staged(target) as part:
        shutil.copyfile(source, part)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digests(paths: Sequence[Path], *, again: bool = False) -> list[str]:
    """Return the SHA-256 of each file.

    A large file is read only if its size or times have changed since it was last hashed, or if `again` is set.
    """
    known = {path: None if again else _remembered(path) for path in paths}
    unknown = [path for path, digest in known.items() if not digest]
    if (size_bytes := sum(path.stat().st_size for path in unknown)) > 2e9:
        print(f"Hashing {size_bytes / 1e9:.0f} GB in {unknown[0].parent}", file=sys.stderr)

    def hashed(path: Path) -> str:
        stamp = _stamp(path)  # It is taken first, so that a write during the hashing is noticed the next time.
        remember(path, digest := sha256(path), stamp)
        return digest

    with ThreadPoolExecutor(8) as pool:
        known.update(zip(unknown, (pool.map if size_bytes > _REMEMBERED_BYTES else map)(hashed, unknown), strict=True))
    return [str(known[path]) for path in paths]


def remember(path: Path, digest: str, stamp: str | None = None) -> None:
    """Note the SHA-256 of a file in the cache, so that `digests` need not read it again."""
    if path.stat().st_size >= _REMEMBERED_BYTES:
        with suppress(OSError):  # The cache may be read-only or full, which costs only time.
            write_text(_memo(path), f"{stamp or _stamp(path)} {digest}")


def _remembered(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        stamp, digest = _memo(path).read_text().split()
        return digest if stamp == _stamp(path) and len(digest) == 64 else None
    return None


def _stamp(path: Path) -> str:
    found = path.stat()
    return f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}"


def _memo(path: Path) -> Path:
    return cache_dir() / "digests" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def walk(folder: Path) -> Iterator[Path]:
    """Yield the files under `folder` in a fixed order, without hidden entries, bytecode and CMake build trees."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not entry.is_symlink() and not (entry / "CMakeCache.txt").exists():
            yield from walk(entry)


def size_bytes(path: Path) -> int:
    """Return the size of a file, or of all that a folder holds. What a link points to does not count."""
    inside = path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]
    return sum(file.stat().st_size for file in inside if file.is_file() and not file.is_symlink())
