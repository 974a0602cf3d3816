"""This module starts the worker process that holds libllama, sends it requests, and reports its death as an error."""

import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp.layout import BuildLayout
from quantmill.system import process

_log = logging.getLogger(__name__)


class Library:
    def __init__(self, worker: "subprocess.Popen[bytes]", channel: socket.socket, log: IO[bytes]) -> None:
        self._worker, self._channel, self._log = worker, channel, log
        self._replies = channel.makefile("rb")

    def call(self, method: str, *arguments: Any, into: memoryview | None = None) -> Any:
        """Run a method of `worker.Llama`. Logits are read `into` the given buffer."""
        try:
            self._channel.sendall(pickle.dumps((method, arguments)))
            reply = pickle.load(self._replies)
            if isinstance(reply, RuntimeError):
                raise QuantmillError(f"llama.cpp {reply}: {process.essence(self.log_lines())}")
            if isinstance(reply, QuantmillError):
                raise reply
            if into is not None and self._replies.readinto(into) != into.nbytes:
                raise EOFError
        except (EOFError, ConnectionError) as error:
            raise process.failure("libllama", self._worker.wait(), self.log_lines()) from error
        return reply

    def log_lines(self) -> list[str]:
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace").splitlines()


@contextmanager
def open_library(layout: BuildLayout, threads: int = 1) -> Iterator[Library]:
    with open_lanes(layout, threads, 1) as (library,):
        yield library


@contextmanager
def open_lanes(layout: BuildLayout, threads: int, count: int) -> Iterator[list[Library]]:
    """Open `count` channels to one worker, which answers them in parallel.

    They share the model that the first loads.
    """
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+b"))
        near, far = zip(*(map(stack.enter_context, socket.socketpair()) for _ in range(count)), strict=True)
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "quantmill.runtimes.llamacpp.worker", *(str(end.fileno()) for end in far)],
            pass_fds=[end.fileno() for end in far],
            env=layout.environment(threads),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        lanes = [Library(worker, end, log) for end in near]
        try:
            for end in far:
                end.close()
            lanes[0].call("start", str(layout.library), list(map(str, layout.headers)), str(layout.tools))
            yield lanes
        finally:
            worker.kill()
            worker.wait()
            _log.info("\n".join(lanes[0].log_lines()))
