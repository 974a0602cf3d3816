"""A disk that is full or read-only is recognised here, in whatever words a library or a program reports it."""

import errno
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from quantmill import files, paths
from quantmill.errors import QuantmillError, one_line
from quantmill.system import locks

_FULL = re.compile(f"{os.strerror(errno.ENOSPC)}|{os.strerror(errno.EDQUOT)}|database or disk is full")
# numpy, the streams of C++ in torch and llama.cpp, ggml and SQLite lose the reason for which a write failed.
_CUT_SHORT = re.compile(
    r"\d+ requested and \d+ written|iostream error|file write failed|failed to write GGUF data|disk I/O error"
)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


class CacheError(QuantmillError):
    """Something has to be installed in the cache, which cannot be written."""


def explain_full(error: BaseException) -> str | None:
    """Return the message for an error that came of a full disk or quota, or None for any other error."""
    if isinstance(error, CacheError):
        return str(error)
    if cause := _cause_saying(error, _FULL):
        finding = "the disk is full, or your quota on it is used up"
    elif cause := _cause_saying(error, _CUT_SHORT):
        finding = "a write failed, most likely because the disk is full or your quota on it is used up"
    else:
        return None
    places = f"{paths.RESULTS}/, TMPDIR ({tempfile.gettempdir()}) or the Hugging Face cache"
    return f"{finding} ({one_line(cause)}); free some space on the disk of {places}, and run the same command"


def install_once(what: str, folder: Path, is_installed: Callable[[], bool], install: Callable[[], None]) -> None:
    """Fill a folder of the cache unless that is done. Other processes wait, and a failed attempt's rest is cleared."""
    if is_installed():
        return
    try:
        with locks.acquire(folder.with_name(f"{folder.name}.lock")):
            if not is_installed():
                files.remove(folder)
                install()
    except CacheError:
        raise
    except (QuantmillError, OSError) as error:
        cause = _cause_saying(error, _FULL)
        if isinstance(error, OSError) and error.errno in _READ_ONLY:
            cause = error
        if not cause:
            raise
        raise CacheError(
            f"cannot install {what} in the cache {files.cache_dir()} ({one_line(cause)}); "
            "set QUANTMILL_CACHE to a folder that you can write to, and see that it and TMPDIR have room"
        ) from error


def _cause_saying(error: BaseException | None, words: re.Pattern[str]) -> BaseException | None:
    """Return the earliest exception that has these words, of an error and those that led to it."""
    if error is None:
        return None
    earlier = _cause_saying(error.__cause__ or error.__context__, words)
    return earlier or (error if words.search(str(error)) else None)
