"""This module runs llama-server for one job. It listens on a socket in a private folder, and on no port."""

import http.client
import json
import logging
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import process

_log = logging.getLogger(__name__)

TOOL = "llama-server"
_POLL_SECONDS = 0.1

# It gives None for an answer that is not UTF-8, which a file of few bits may write and the server then withholds.
Completer = Callable[[dict[str, Any]], dict[str, Any] | None]


def require(engine: Engine, words: Sequence[str] = ()) -> None:
    if not (engine.layout.tools / TOOL).exists():
        raise QuantmillError(f"engine: {engine.layout.tools} has no {TOOL}, which runs drafts; build that target too")
    engine.require(TOOL, words)


@contextmanager
def serve(engine: Engine, model: Path, flags: Sequence[object]) -> Iterator[Completer]:
    """Yield a function that sends one request to /completion, once the server has loaded the model."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        address = Path(folder, "server.sock")
        words = [engine.layout.tools / TOOL, "-m", model, "--host", address, "-t", engine.threads, "-np", 1, *flags]
        _log.info("$ %s", " ".join(map(str, words)))
        environment = engine.layout.environment(engine.threads, as_users_run_it=True)
        environment.pop("LLAMA_API_KEY", None)
        child = subprocess.Popen(
            list(map(str, words)), env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )

        def death() -> QuantmillError:
            return process.failure(TOOL, child.wait(), log.read_text(errors="replace").splitlines()[-200:])

        def complete(request: dict[str, Any]) -> dict[str, Any] | None:
            try:
                status, answer = _ask(address, "/completion", request)
            except (OSError, http.client.HTTPException) as error:
                child.kill()
                raise death() from error
            if status != 200:
                if (message := str(answer.get("error", {}).get("message", status))).startswith("Failed to parse"):
                    return None
                raise QuantmillError(f"{TOOL} refused a prompt: {message}")
            return answer

        try:
            while not _is_ready(address):
                if child.poll() is not None:
                    raise death()
                time.sleep(_POLL_SECONDS)
            yield complete
        finally:
            child.kill()
            child.wait()
            _log.info(log.read_text(errors="replace"))


def _is_ready(address: Path) -> bool:
    with suppress(OSError, http.client.HTTPException):
        return _ask(address, "/health")[0] == 200
    return False


def _ask(address: Path, path: str, request: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(address))
        connection.request("POST" if request else "GET", path, json.dumps(request) if request else None)
        response = connection.getresponse()
        return response.status, json.loads(response.read())
