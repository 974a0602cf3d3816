"""This module starts worker.py in vLLM's environment, and passes requests to it."""

import logging
import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmill.errors import QuantmillError
from quantmill.runtimes.vllm import environment
from quantmill.system import process

_log = logging.getLogger(__name__)

_WORKER = Path(__file__).with_name("worker.py")
_POLL_SECONDS, _CLOSING_SECONDS = 0.5, 30
_MOST_ERROR_CHARS = 400
_ERROR = re.compile(r"\b\w+(Error|Exception): \S.*")
# With these words vLLM says only that another of its processes has failed.
_RELAYED = re.compile(r"initialization failed|EngineDeadError|root cause|stack trace", re.IGNORECASE)


class VllmError(QuantmillError):
    """vLLM has raised an error or has crashed."""

    on_gpu = False


class VllmRequest(NamedTuple):
    tokens: Sequence[int]
    sampling: Mapping[str, Any]  # These are fields of vLLM's `SamplingParams`.


class Output(NamedTuple):
    request: int
    tokens: list[int]  # These were generated since the request's last output.
    finish: str | None  # It is "stop" or "length" in a request's last output.
    cached: int  # This many tokens of the prompt were in the cache already.
    time: float  # This is a reading of `time.monotonic`.
    ids: bytes
    log_probs: bytes

    def prompt_scores(self, positions: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Return ids and log-probabilities for each position: of the next token, and then of the likeliest in order."""
        ids, log_probs = np.frombuffer(self.ids, np.int32), np.frombuffer(self.log_probs, np.float32)
        if np.isnan(log_probs).any():
            raise VllmError("its output in vLLM is not finite")
        return ids.reshape(positions, -1), log_probs.reshape(positions, -1)


def scoring(tokens: Sequence[int], logprobs: int) -> VllmRequest:
    """Return a request for the likeliest tokens at each position of a prompt. With -1 that is all of them."""
    return VllmRequest(tokens, {"max_tokens": 1, "temperature": 0, "prompt_logprobs": logprobs})


class Client:
    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdin and child.stdout
        self._child, self._log, self._aborted = child, deque[str](maxlen=500), list[int]()
        self._running: set[int] = set()
        self._requests = Connection(os.dup(child.stdin.fileno()), readable=False)
        self._answers = Connection(os.dup(child.stdout.fileno()), writable=False)
        child.stdin.close()
        self._logger = threading.Thread(target=self._follow, daemon=True)
        self._logger.start()

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a method of the worker. The processes that it starts may hold its pipes open after it has died."""
        try:
            self._requests.send((name, arguments))
            while not self._answers.poll(_POLL_SECONDS):
                if self._child.poll() is not None:
                    raise EOFError
            error, result = self._answers.recv()
        except (EOFError, OSError) as lost:
            status = self._child.wait()
            self._logger.join(_POLL_SECONDS)
            raise VllmError(str(process.failure("vLLM", status, list(self._log)[-20:]))) from lost
        if error and _RELAYED.search(error):
            self._logger.join(_POLL_SECONDS)
            causes = (found[0] for line in reversed(list(self._log)) if (found := _ERROR.search(line)))
            error = next((cause for cause in causes if not _RELAYED.search(cause)), error)
        if error:
            raise VllmError(" ".join(error.split())[:_MOST_ERROR_CHARS].rstrip("."))
        return result

    def run(self, requests: Iterable[VllmRequest], at_once: int) -> Iterator[Output]:
        """Yield the outputs of these requests, which are numbered from 0, while up to `at_once` are in the engine."""
        waiting = enumerate(requests)
        while True:
            room = at_once - len(self._running)
            added = [(index, list(each.tokens), dict(each.sampling)) for index, each in islice(waiting, room)]
            self._running |= {index for index, _, _ in added}
            aborted, self._aborted = self._aborted, []
            outputs = [Output(**fields) for fields in self.call("step", added, aborted)]
            if not self._running:
                return
            if not outputs or any(output.finish not in (None, "stop", "length") for output in outputs):
                raise VllmError("vLLM dropped a request; its log says why")
            self._running -= {output.request for output in outputs if output.finish}
            yield from outputs

    def abort(self, request: int) -> None:
        if request in self._running:
            self._running.remove(request)
            self._aborted.append(request)

    def close(self, *, patiently: bool) -> None:
        """End the worker and every process that it has started, so that none keeps a GPU."""
        self._requests.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_CLOSING_SECONDS * patiently)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self._logger.join(_POLL_SECONDS)
        self._answers.close()

    def _follow(self) -> None:
        for line in self._child.stderr or ():
            self._log.append(text := line.decode(errors="replace"))
            _log.info(text.rstrip("\n"))


@contextmanager
def start(prefix: Path, variables: Mapping[str, str]) -> Iterator[Client]:
    """Yield a client of a worker that has loaded no model yet."""
    words, pipe = [environment.python(prefix), _WORKER], subprocess.PIPE
    _log.info("$ %s", " ".join(map(str, words)))
    given = environment.variables(prefix) | dict(variables)
    client = Client(subprocess.Popen(words, env=given, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0))
    has_ended = False
    try:
        yield client
        has_ended = True
    finally:
        client.close(patiently=has_ended)
