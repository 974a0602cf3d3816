"""This module carries a job's progress bar to the display in a small file, which also works from a cluster's node."""

import io
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# `quantmill run` sets this variable to OFFERED. Snakemake sets it to SHOWN once it is sure to run jobs.
VARIABLE, OFFERED, SHOWN = "_QUANTMILL_DISPLAY", "offered", "shown"

_BAR = re.compile(r"(?P<activity>.*?):? *(?P<percent>\d+)%\|.*<(?:(?P<left>\d+(?::\d\d)+)|\?)")
_CURSOR_UP = "\x1b[A"


class Bar(NamedTuple):
    activity: str
    share: float
    seconds_left: int | None


def is_shown() -> bool:
    return os.environ.get(VARIABLE) == SHOWN


def file_for(log: str) -> Path:
    """Return the progress file of the job with this log. It exists from the moment that the job starts."""
    return Path(f"{log}.progress")


def read(log: str) -> Bar | None:
    """Return the bar that the job with this log last drew, unless it has none or the bar is full."""
    try:
        found = _BAR.match(file_for(log).read_text(encoding="utf-8", errors="replace"))
    except OSError:
        return None
    if not found or found["percent"] == "100":
        return None
    parts = reversed(found["left"].split(":")) if found["left"] else ()
    seconds = sum(int(part) * 60**place for place, part in enumerate(parts))
    return Bar(found["activity"], int(found["percent"]) / 100, seconds if found["left"] else None)


class Stream(io.TextIOWrapper):
    """This is a job's standard error. Messages pass through it, and progress bars go to the job's progress file."""

    def __init__(self, descriptor: int, log: str) -> None:
        super().__init__(os.fdopen(descriptor, "wb"), errors="backslashreplace", line_buffering=True)
        self._file, self._in_line = file_for(log), False
        self._keep("")

    def write(self, text: str) -> int:
        if text.startswith("\r"):  # tqdm redraws its bar from the start of the line.
            self._keep(text.strip())
        elif self._in_line or text.replace(_CURSOR_UP, "").strip():  # The rest is tqdm moving between its bars.
            super().write(text)
            self._in_line = not text.endswith("\n")
        return len(text)

    def _keep(self, bar: str) -> None:
        with suppress(OSError):  # A full disk is for the job's own writes to report.
            self._file.write_text(bar, encoding="utf-8")
