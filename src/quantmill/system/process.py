"""This module runs external programs. Their output goes to the job's log, and its essence into any error."""

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from quantmill.errors import QuantmillError
from quantmill.system import devices

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 10
_TROUBLE = re.compile(r"error|failed|assert|invalid|exception|fatal|missing|cannot|unable|nan |inf ", re.IGNORECASE)


def failure(name: str, status: int, output: Iterable[str]) -> QuantmillError:
    if status == -signal.SIGKILL:
        return QuantmillError(f"{name} was killed, most likely for lack of memory; give the job more")
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return QuantmillError(f"{name} {how}: {essence(output)}")


def essence(output: Iterable[str]) -> str:
    """Return the lines of a log that say what went wrong. For a traceback that is the exception, or its statement."""
    lines = [" ".join(line.split()) for line in output if line.strip()]
    if any(line.startswith("Traceback") for line in lines):
        statements = [line for line in lines[:-1] if line.strip("^~ ")]
        return (lines[-1] if ":" in lines[-1] or not statements else f"{lines[-1]} in `{statements[-1]}`")[:500]
    return " | ".join(([line for line in lines if _TROUBLE.search(line)] or lines)[-3:])[:700] or "no output"


def _follow(line: str, progress: "tqdm[Any]") -> None:
    """Move the bar by a line of output. llama-quantize and Ninja count steps, and the converter and make percent."""
    if counted := re.match(r"\[ *(\d+)/ *(\d+)\]|(?:Writing:|\[) *(\d+)%", line):
        progress.update(100 * int(counted[1] or counted[3]) // int(counted[2] or 100) - progress.n)
    elif estimate := re.search(r"per pass - ETA (.*minutes)", line):
        print(f"The importance matrix will take about {estimate[1]}", file=sys.stderr)


def run(command: Sequence[object], **options: Any) -> str:
    return measure(command, **options)[0]


def measure(
    command: Sequence[object],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    name: str | None = None,
    check: bool = True,
    with_errors: bool = False,
    follow_output: bool = False,
) -> tuple[str, int]:
    """Run a program, and return its standard output and its peak resident bytes.

    Standard error is logged as it comes, and moves the progress bar. With `with_errors` it is returned with the output
    instead. With `follow_output` the output is treated as standard error is, and nothing is returned.
    """
    words = [str(word) for word in command]
    name = name or Path(words[0]).name
    _log.info("$ %s", " ".join(words))
    with tempfile.TemporaryFile("w+", errors="replace") as stdout:
        try:
            child = subprocess.Popen(
                words,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if follow_output else stdout,
                stderr=subprocess.STDOUT if with_errors or follow_output else subprocess.PIPE,
                errors="replace",
            )
        except OSError as error:
            raise QuantmillError(f"cannot run {words[0]}: {error.strerror}; install it or correct its path") from error
        tail: deque[str] = deque(maxlen=200)
        with child, tqdm(desc=name, total=100, unit="%", delay=_QUIET_SECONDS) as progress:
            try:
                for line in child.stderr or child.stdout or ():
                    _log.info(line.rstrip("\n"))
                    _follow(line, progress)
                    tail.append(line)
                _, status, usage = os.wait4(child.pid, 0)
                child.returncode = os.waitstatus_to_exitcode(status)
            finally:
                child.kill()
        stdout.seek(0)
        output = stdout.read()
    if output:
        _log.info(output.rstrip("\n"))
    if check and any("failed to write GGUF data" in line for line in tail):  # llama-imatrix exits with 0 even then.
        raise QuantmillError(f"{name} wrote only a part of its file: {essence(tail)}")
    if check and child.returncode:
        raise failure(name, child.returncode, [*output.splitlines()[-50:], *tail])
    return output, usage.ru_maxrss * (1 if devices.is_mac() else 1024)  # Linux counts KiB, and macOS bytes.
