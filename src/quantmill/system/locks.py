"""One run in a directory, and one process for a job or a GPU. The kernel holds the locks, so none outlives a crash."""

import itertools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.schema import fingerprint

_RUN_VARIABLE = "_QUANTMILL_RUN"
NODE_VARIABLE = "_QUANTMILL_ON_NODE"
_POLL_SECONDS = 0.5


@cache  # which also keeps the lock until the process ends
def claim_directory() -> FileLock:
    lock = FileLock(Path(paths.LOCKS) / "run", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise QuantmillError(
            f"another run is at work in {Path.cwd()}; wait for it, stop it, or use another directory"
        ) from None
    os.environ[_RUN_VARIABLE] = f"{os.getpid()}@{socket.gethostname()}"
    return lock


@contextmanager
def claim_job(record: str) -> Iterator[None]:
    """The same job of a killed run may still be at work, on another node or in a long call."""
    lock = FileLock(Path(paths.LOCKS) / fingerprint(record)[:16])
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for an earlier run's job that writes {record}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claim_gpus(among: Sequence[str], count: int) -> Iterator[None]:
    """Snakemake counts GPUs but assigns none. Jobs choose one at a time, so no two wait for each other's."""
    with ExitStack() as held:
        if among:
            taken: list[str] = []
            with FileLock(Path(paths.LOCKS) / "gpus"):
                for attempt, name in enumerate(itertools.cycle(among)):
                    if len(taken) == min(count, len(set(among))):
                        break
                    time.sleep(_POLL_SECONDS * (attempt >= len(among)))
                    if name not in taken:
                        with suppress(Timeout):
                            lock = FileLock(Path(paths.LOCKS) / f"gpu-{fingerprint(name)[:16]}")
                            held.enter_context(lock.acquire(blocking=False))
                            taken.append(name)
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(taken)
        yield


def on_node() -> bool:
    """Whether a cluster's scheduler started this job."""
    return NODE_VARIABLE in os.environ


def end_with_run() -> None:
    """Stop this job when the run that started it is killed, so that it leaves the cores and GPUs to the next."""
    pid, _, host = os.environ.get(_RUN_VARIABLE, "").partition("@")
    if on_node() or host != socket.gethostname() or not _is_alive(pid):  # the last in a container
        return

    def watch() -> None:
        while _is_alive(pid):
            time.sleep(_POLL_SECONDS)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _is_alive(pid: str) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
