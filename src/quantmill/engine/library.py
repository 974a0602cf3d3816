"""The near side of `worker`: starts it, sends it requests, and turns its death into a message."""

import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from quantmill.engine import process
from quantmill.engine.layout import Layout
from quantmill.errors import QuantmillError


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
        self._log.seek(0)
        return self._log.read().decode(errors="replace").splitlines()


@contextmanager
def open_library(layout: Layout, threads: int = 1) -> Iterator[Library]:
    near, far = socket.socketpair()
    with near, tempfile.TemporaryFile("a+b") as log:
        with far:
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "quantmill.engine.worker", str(far.fileno())],
                pass_fds=[far.fileno()],
                env=layout.environment(threads),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        library = Library(worker, near, log)
        try:
            library.call("start", str(layout.library), list(map(str, layout.headers)), str(layout.tools))
            yield library
        finally:
            worker.kill()
            worker.wait()
            print(*library.log_lines(), sep="\n", flush=True)
