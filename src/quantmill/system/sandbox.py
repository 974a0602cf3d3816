"""This module runs untrusted Python under bubblewrap, as one limited process with no network and no user's files."""

import errno
import json
import os
import platform
import secrets
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.records.accuracy import PROGRAM_MEMORY_BYTES
from quantmill.system import devices

PASSED = "passed"
CPU_SECONDS = 10
_WAITING_FACTOR = 3  # On a busy machine, the wall time may be this many times the CPU time.
_FILE_BYTES = 2**22  # This limits a program's output, and each file that it writes.
_DISK_BYTES = 2**26

# The kernel's number for each architecture, and those of its calls that make processes, or memory that outlives
# RLIMIT_AS: clone, clone3, shmget, msgget, and on x86 fork and vfork. RLIMIT_NPROC would not bind root.
_DENIED_CALLS = {"x86_64": (0xC000003E, [56, 435, 29, 68, 57, 58]), "aarch64": (0xC00000B7, [220, 435, 194, 186])}

# An exit status proves nothing, as `exit(0)` gives 0. So the runner writes a secret word once every part has run.
_RUNNER = """
def main():
    import json, os, resource, signal, sys
    parts, word, report, limits = json.load(sys.stdin)
    for name, most in limits.items():
        resource.setrlimit(getattr(resource, name), (most, most))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.path.append("/packages")
    write, end, names = os.write, os._exit, {"__name__": "solution"}
    try:
        for part in parts:
            exec(compile(part, "solution", "exec"), names)
    except BaseException as error:
        word = "failed: " + type(error).__name__
    write(report, word.encode())
    end(0)
main()
"""


class Sandbox:
    def __init__(self, cpu_seconds: int = CPU_SECONDS) -> None:
        """Check that bubblewrap can contain code on this machine, and raise an error if it cannot."""
        if devices.is_mac():
            raise QuantmillError(
                "generated code runs only in a sandbox, which needs Linux; copy the project to a Linux machine and "
                "run it there, or drop the task. The model's answers are kept"
            )
        if not (program := shutil.which("bwrap")):
            raise QuantmillError(
                "generated code runs only in a sandbox, and bubblewrap is not installed; install it, such as with "
                "`apt install bubblewrap`, and run again: the model's answers are kept"
            )
        if platform.machine() not in _DENIED_CALLS:
            raise QuantmillError(f"the sandbox cannot limit processes on {platform.machine()}; use x86-64 or ARM64")
        self._program, self._cpu_seconds = program, cpu_seconds
        outcome, output = self._run(["import math, numpy"])
        if outcome != PASSED:
            raise QuantmillError(
                f"generated code runs only in a sandbox, and bubblewrap cannot make one here ({output or outcome}); "
                "it needs version 0.8 and unprivileged user namespaces. The model's answers are kept"
            )

    def run(self, parts: Sequence[str]) -> str:
        """Run the parts of a program in one namespace. The outcome is PASSED only if the last part reaches its end."""
        outcome, output = self._run(parts)
        if output.startswith("bwrap:") and outcome != PASSED and self._run([])[0] != PASSED:
            raise QuantmillError(f"the sandbox has stopped working ({output}); run again")
        return outcome

    def _run(self, parts: Sequence[str]) -> tuple[str, str]:
        word, limits = secrets.token_hex(16), {"RLIMIT_CPU": self._cpu_seconds, "RLIMIT_AS": PROGRAM_MEMORY_BYTES}
        limits |= {"RLIMIT_FSIZE": _FILE_BYTES, "RLIMIT_NOFILE": 64, "RLIMIT_CORE": 0}
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as report, tempfile.TemporaryFile() as rules:
            rules.write(_seccomp_filter())
            rules.seek(0)
            try:
                status = subprocess.run(
                    [self._program, *_isolation_flags(), "--seccomp", str(rules.fileno()), _python(), "-ISuc", _RUNNER],
                    input=json.dumps([parts, word, report.fileno(), limits]).encode(),
                    stdout=output,
                    stderr=output,
                    pass_fds=[report.fileno(), rules.fileno()],
                    env={"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "HOME": "/tmp", "LC_ALL": "C.UTF-8"},
                    timeout=self._cpu_seconds * _WAITING_FACTOR,
                    check=False,
                ).returncode
            except subprocess.TimeoutExpired:
                return "timed out", ""
            said, printed = (os.pread(file.fileno(), 300, 0).decode(errors="replace") for file in (report, output))
        stopped = {128 + signal.SIGKILL: "timed out", 128 + signal.SIGXFSZ: "wrote too much"}.get(status)
        outcome = PASSED if said == word else said if said.startswith("failed: ") else stopped or "exited early"
        return outcome, " ".join(printed.split())


def _python() -> str:
    return str(Path(sys.executable).resolve())


def _isolation_flags() -> list[str]:
    """Return bubblewrap's flags. They expose only the system's libraries, Python's, and numpy, which solutions use."""
    stdlib, numpy = Path(sysconfig.get_path("stdlib")), Path(str(getattr(find_spec("numpy"), "origin", ""))).parent
    visible = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", _python(), stdlib.resolve()]
    visible += sorted(path for path in stdlib.resolve().parent.glob("*.so*") if not path.is_relative_to("/usr/lib"))
    binds = [(path, path) for path in visible] + [
        (p, f"/packages/{p.name}") for p in (numpy, numpy.with_suffix(".libs"))
    ]
    return [
        *("--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--new-session"),
        *("--cap-drop", "ALL", "--dev", "/dev", "--size", str(_DISK_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(word for source, target in binds for word in ("--ro-bind-try", str(source), str(target))),
        *("--remount-ro", "/dev", "--remount-ro", "/"),
    ]


def _seccomp_filter() -> bytes:
    """Return a seccomp program. Each instruction is a code, the jumps if true and if false, and an operand."""
    architecture, calls = _DENIED_CALLS[platform.machine()]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, deny, other_abi = 0x7FFF0000, 0x50000 | errno.EPERM, 0x40000000
    program = [(load, 0, 0, 4), (if_equal, 0, len(calls) + 3, architecture), (load, 0, 0, 0)]
    program += [(if_at_least, len(calls) + 1, 0, other_abi)]
    program += [(if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    program += [(answer, 0, 0, allow), (answer, 0, 0, deny)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
