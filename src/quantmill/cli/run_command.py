"""`quantmill run` starts Snakemake, feeds its output to the display, and stops its jobs on a signal."""

import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rich.console import Console

from quantmill.cli.display import Display
from quantmill.workflow import lifecycle

_REFRESH_SECONDS = 0.25
_GRACE_SECONDS, _CLUSTER_GRACE_SECONDS = 5, 60


class RunOutcome(NamedTuple):
    status: int
    has_catalog: bool  # The run wrote a catalog, and has left it to the caller to show it.


def run(
    named: Sequence[str], flags: Sequence[str], *, verbose: bool = False, display: Display | None = None
) -> RunOutcome:
    """Run the workflow with these config files and Snakemake flags. A signal ends the program, after the jobs."""
    verbose = verbose or not {"-n", "--dry-run", "--dryrun"}.isdisjoint(flags)
    command = lifecycle.command(named, flags, for_display=not verbose)
    display = display or Display(Console(stderr=True))
    # Snakemake and its jobs get a process group of their own, so that each is signalled once, and by this process.
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stderr=None if verbose else subprocess.PIPE,
        errors="replace",
        process_group=0,
    )
    lines = queue.SimpleQueue[str]()

    def read() -> None:
        for line in child.stderr or ():
            lines.put(line)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    with _killed_with_us(child.pid), _signals_noted(child.pid) as received:
        try:
            _show(child, reader, lines, display, received)
        finally:
            if received or child.poll() is None:
                _stop(child, received, patient=verbose or display.has_queued_jobs)
            with suppress(OSError):  # After a hangup there is no terminal to write to.
                display.close()
                if received:
                    display.say("Stopped. The same command goes on from here.")
    if received:
        raise SystemExit(128 + received[0])
    return RunOutcome(child.returncode if child.returncode >= 0 else 128 - child.returncode, display.has_catalog)


@contextmanager
def _killed_with_us(pid: int) -> Iterator[None]:
    """Have Snakemake killed if this process is, which closes a shell's input. The jobs notice that by themselves."""
    command = ["/bin/sh", "-c", f"read -r line; kill -KILL {pid}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _show(
    child: "subprocess.Popen[str]",
    reader: threading.Thread,
    lines: "queue.SimpleQueue[str]",
    display: Display,
    received: list[int],
) -> None:
    """Pass Snakemake's lines to the display until it ends, or until a signal is received."""
    ended = False
    while not (ended or received):
        with suppress(subprocess.TimeoutExpired):
            child.wait(_REFRESH_SECONDS)
            reader.join(1)  # A job that outlives a killed Snakemake would hold the pipe open.
            ended = True
        while not lines.empty():
            display.take(lines.get().removesuffix("\n"))
        display.refresh()


def _stop(child: "subprocess.Popen[str]", received: list[int], *, patient: bool) -> None:
    """Interrupt Snakemake and its jobs, and kill those that outlast the grace period or a second signal.

    On SIGTERM Snakemake would wait for its jobs. On SIGINT it cancels those on a cluster, which may take a while.
    """
    _signal_group(child.pid, signal.SIGINT)
    deadline = time.monotonic() + (_CLUSTER_GRACE_SECONDS if patient else _GRACE_SECONDS)
    while child.poll() is None and time.monotonic() < deadline and received.count(signal.SIGINT) < 2:
        time.sleep(0.05)
    _signal_group(child.pid, signal.SIGKILL)
    child.wait()


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)


@contextmanager
def _signals_noted(group: int) -> Iterator[list[int]]:
    """Yield a list that collects the signals that ask for a stop. Ctrl-Z suspends the group along with this process."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGTSTP:
            _signal_group(group, signal.SIGSTOP)
            signal.raise_signal(signal.SIGSTOP)
            _signal_group(group, signal.SIGCONT)
        else:
            received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGTSTP]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
