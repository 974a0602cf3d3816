"""A job's progress reaches the display in a small file, which also works from a cluster's node.

tqdm takes its defaults from the environment, so the bars of libraries are carried just as quantmill's own are.
"""

import importlib
import io
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SHOWN, _FORMAT = "_QUANTMILL_DISPLAY", "TQDM_BAR_FORMAT"
# For the display, tqdm writes its numbers in place of a drawing. A file gets a long job's bar once a minute.
FOR_DISPLAY = {_SHOWN: "1", _FORMAT: "{n} {total} {remaining_s} {desc}", "TQDM_DELAY": "0", "TQDM_MININTERVAL": "1"}
FOR_FILE = {"TQDM_DELAY": "60", "TQDM_MININTERVAL": "60", "TQDM_MAXINTERVAL": "600"}

_CURSOR_UP = "\x1b[A"


class Bar(NamedTuple):
    activity: str
    share: float
    seconds_left: float  # It is 0 until the first step is done.


def is_shown() -> bool:
    return _SHOWN in os.environ


def file_for(log: str) -> Path:
    """Return the progress file of the job with this log. It exists from the moment that the job starts."""
    return Path(f"{log}.progress")


def cover(start: float, stop: float) -> None:
    """Let the bars that follow stand for the part of their job between these two shares, as one of its stages."""
    if isinstance(sys.stderr, Stream):
        sys.stderr.part = f"{start} {stop}"


def read(log: str) -> Bar | None:
    """Return the bar that the job with this log last wrote, unless it has none, or one that is full or has no total."""
    with suppress(OSError, ValueError, ZeroDivisionError):
        bar, _, part = file_for(log).read_text(encoding="utf-8").partition("\n")
        done, total, seconds_left, *activity = bar.split()
        start, stop = map(float, part.split() or (0, 1))
        share = float(done) / float(total)
        if share < 1:
            return Bar(" ".join(activity).removesuffix(":"), start + share * (stop - start), float(seconds_left))
    return None


class Stream(io.TextIOWrapper):
    """Messages pass through a job's standard error, and progress bars go to the job's progress file."""

    def __init__(self, descriptor: int, log: str) -> None:
        super().__init__(os.fdopen(descriptor, "wb"), errors="backslashreplace", line_buffering=True)
        self._file, self._in_line = file_for(log), False
        self.part = ""  # `cover` sets this.
        self._keep("")
        importlib.import_module("tqdm")  # It reads the format now, and the programs that the job starts must not.
        os.environ.pop(_FORMAT, None)

    def write(self, text: str) -> int:
        if text.startswith("\r"):  # tqdm redraws its bar from the start of the line.
            self._keep(text.strip())
        elif self._in_line or text.replace(_CURSOR_UP, "").strip():  # The rest is tqdm moving between its bars.
            super().write(text)
            self._in_line = not text.endswith("\n")
        return len(text)

    def _keep(self, bar: str) -> None:
        with suppress(OSError):  # A full disk is for the job's own writes to report.
            self._file.write_text(f"{bar}\n{self.part}", encoding="utf-8")
