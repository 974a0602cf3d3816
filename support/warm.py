"""This module runs Python programs in forks of one interpreter that has already imported torch and transformers.

Those imports take some eight seconds, and most jobs on a tiny model take less than one. `python()` returns a program
that stands in for the interpreter. It hands its arguments, folder, environment and streams to a server, which forks,
and it ends with the fork's status. So each program still has a process of its own, and nothing leaks into the next.
"""

import atexit
import gc
import hashlib
import importlib
import json
import marshal
import os
import pkgutil
import runpy
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

_LIBRARIES = ("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto")
_LIBRARIES += ("compressed_tensors", "lm_eval.evaluator", "lm_eval.api.task")
_PROGRAMS = ("__main__", "lm_eval_plugin", "survey")  # These modules act when they are imported.
_CLIENT = """
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b" "], [0, 1, 2])
    server.sendall(json.dumps([sys.argv[2:], os.getcwd(), dict(os.environ)]).encode() + b"\\n")
    sys.exit(int(server.recv(16) or 1))
"""


@cache
def python():
    """Return the path of a program that takes `SCRIPT ARGUMENTS` or `-m MODULE ARGUMENTS`, as Python does."""
    folder = Path(tempfile.mkdtemp(prefix="warm-"))
    atexit.register(shutil.rmtree, folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno()), folder / "python"],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"TRANSFORMERS_VERBOSITY": "error", "TQDM_DELAY": "60", "TQDM_MININTERVAL": "60"},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    atexit.register(server.communicate)
    client = shlex.join([sys.executable, "-I", "-S", "-c", _CLIENT, str(folder / "socket")])
    (folder / "python").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    (folder / "python").chmod(0o755)
    return folder / "python"


class _Interpreter(SimpleNamespace):
    def __getattr__(self, name):
        return str(self.find()) if name == "executable" else getattr(sys, name)


def use_for_converter(find=python):
    """Make this process start llama.cpp's converter with the interpreter that `find` returns."""
    from quantmill.runtimes.llamacpp import converter

    converter.sys = _Interpreter(find=find)


def call(function):
    """Call a function in a fork of this process, and return the exit status that it would give a program."""
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 0
    try:
        function()
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def _serve(listener, program):
    """Import the libraries, and fork for each client until the process that started this one closes its pipe."""
    gc.disable()
    import quantmill

    own = [module.name for module in pkgutil.walk_packages(quantmill.__path__, "quantmill.")]
    for name in (*_LIBRARIES, *(name for name in own if not name.endswith(_PROGRAMS))):
        importlib.import_module(name)
    use_for_converter(lambda: program)
    quantmill.records.steps.job_kinds()
    gc.freeze()  # A fork's garbage collector would otherwise visit, and so copy, all that was imported.
    gc.enable()
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as client:
            if not os.fork():
                try:
                    listener.close()
                    _answer(client, Path(program).parent)
                finally:
                    os._exit(0)
        _reap()
    _reap()
    os._exit(0)


def _reap():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _answer(client, cache_folder):
    """Run a client's program in a process group of its own, which is killed if the client goes away."""
    os.setsid()
    for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, errors="backslashreplace", closefd=False) for number in (1, 2))
    words, folder, environment = json.loads(client.makefile().readline())
    os.chdir(folder)
    _adopt(environment)
    threading.Thread(target=lambda: (client.recv(1), os.killpg(0, signal.SIGKILL)), daemon=True).start()
    status = call(lambda: _run(words, cache_folder))
    client.sendall(b"%d" % (status if status >= 0 else 128 - status))


def _adopt(environment):
    """Take on an environment, and update the settings that the Hugging Face libraries read from it at import."""
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    constants = importlib.reload(sys.modules["huggingface_hub.constants"])
    importlib.reload(sys.modules["datasets.config"])
    sys.modules["huggingface_hub.hf_api"].api.endpoint = constants.ENDPOINT
    modules = environment.get("HF_MODULES_CACHE", f"{constants.HF_HOME}/modules")
    sys.modules["transformers.dynamic_module_utils"].HF_MODULES_CACHE = modules
    if threads := environment.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))


def _run(words, cache_folder):
    sys.argv = words = words[words[0] == "-P" :]
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        script = sys.modules["__main__"] = ModuleType("__main__")
        script.__file__ = str(Path(words[0]).absolute())
        exec(_compiled(script.__file__, cache_folder), vars(script))


def _compiled(script, cache_folder):
    """Return a script's code, which is compiled only once, because the converter is more than 10,000 lines long."""
    source = Path(script).read_bytes()
    path = cache_folder / hashlib.sha256(os.fsencode(script) + source).hexdigest()
    if not path.exists():
        (part := path.with_suffix(f".{os.getpid()}")).write_bytes(marshal.dumps(compile(source, script, "exec")))
        part.replace(path)
    return marshal.loads(path.read_bytes())


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
