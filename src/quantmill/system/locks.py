"""These locks allow one run in a directory, and one process for a job or a GPU.

The kernel holds them, so none outlives a crash. A file system that cannot do that is refused.
"""

import errno
import itertools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock, Timeout

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.schema import fingerprint

_RUN_VARIABLE = "_QUANTMILL_RUN"
NODE_VARIABLE = "_QUANTMILL_ON_NODE"
_POLL_SECONDS = 0.5


def acquire(path: Path, *, blocking: bool = True) -> AbstractContextManager[BaseFileLock]:
    """Take the lock on a file, and return a context that releases it. Without `blocking`, this may raise `Timeout`."""
    # The library's fallback is a marker file, which stays after a crash and which no other host may remove.
    try:
        return FileLock(path, thread_local=False, fallback_to_soft=False).acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise QuantmillError(
            f"the file system of {path.absolute().parent} has no locks ({error.strerror}); put the run's directory "
            "and QUANTMILL_CACHE on one that has, or have it mounted with locks, which is `flock` on Lustre"
        ) from error


def directory() -> AbstractContextManager[BaseFileLock]:
    """Take the lock of the run's directory, and return a context that releases it."""
    try:
        return acquire(Path(paths.LOCKS) / "run", blocking=False)
    except Timeout:
        raise QuantmillError(
            f"another run is at work in {Path.cwd()}; wait for it, stop it, or use another directory"
        ) from None


@cache  # The cache also keeps the lock until the process ends.
def claim_directory() -> BaseFileLock:
    lock = directory().__enter__()
    os.environ[_RUN_VARIABLE] = f"{os.getpid()}@{socket.gethostname()}"
    return lock


def claim_job(record: str) -> AbstractContextManager[BaseFileLock]:
    """Take a job's lock. The same job of a killed run may still hold it, on another node or in a long call."""
    path = Path(paths.LOCKS) / fingerprint(record)[:16]
    try:
        return acquire(path, blocking=False)
    except Timeout:
        print(f"Waiting for an earlier run's job that writes {record}", file=sys.stderr)
        return acquire(path)


@contextmanager
def claim_gpus(among: Sequence[str], count: int) -> Iterator[None]:
    """Take GPUs for a job, as Snakemake only counts them. Jobs choose in turn, so no two wait for each other."""
    with ExitStack() as held:
        if among:
            taken: list[str] = []
            with acquire(Path(paths.LOCKS) / "gpus"):
                for attempt, name in enumerate(itertools.cycle(among)):
                    if len(taken) == min(count, len(set(among))):
                        break
                    time.sleep(_POLL_SECONDS * (attempt >= len(among)))
                    if name not in taken:
                        with suppress(Timeout):
                            path = Path(paths.LOCKS) / f"gpu-{fingerprint(name)[:16]}"
                            held.enter_context(acquire(path, blocking=False))
                            taken.append(name)
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(taken)
        yield


def on_node() -> bool:
    """Say whether a cluster's scheduler started this job."""
    return NODE_VARIABLE in os.environ


def end_with_run() -> None:
    """Stop this job when the run that started it is killed, so that it leaves the cores and GPUs to the next."""
    pid, _, host = os.environ.get(_RUN_VARIABLE, "").partition("@")
    if on_node() or host != socket.gethostname() or not _is_alive(pid):  # A container hides the run.
        return

    def watch() -> None:
        while _is_alive(pid):
            time.sleep(_POLL_SECONDS)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _is_alive(pid: str) -> bool:
    try:
        return bool(psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
