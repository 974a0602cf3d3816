"""This module finds the Python environment that has vLLM, or installs the official release in one of its own."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from quantmill import files
from quantmill.config.vllm import check_version
from quantmill.errors import QuantmillError
from quantmill.records.results import EngineInfo
from quantmill.records.vllm import VLLM, Environment
from quantmill.system import devices, disks, process

RELEASE = "0.32.0"  # A new lock pins this release.

_MARKER = "provenance.json"  # It is written last, so it says that the installation is whole.
_SURVEY = Path(__file__).with_name("survey.py")
# Left alone, vLLM reports its use to its makers, and has its processes meet on the machine's public address.
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}


def python(prefix: Path) -> Path:
    """Return an environment's interpreter. Following its link would leave the environment."""
    found = (prefix.expanduser().absolute() / "bin" / name for name in ("python", "python3"))
    if path := next(filter(Path.is_file, found), None):
        return path
    problem = "has no bin/python" if prefix.expanduser().is_dir() else "is not a folder"
    raise QuantmillError(f"{prefix} {problem}; name the folder of a virtual or conda environment that has vLLM")


def variables(prefix: Path) -> dict[str, str]:
    """Return the variables of a program in this environment. vLLM compiles kernels with the tools beside its Python."""
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    path = os.pathsep.join([str(python(prefix).parent), os.environ.get("PATH", os.defpath)])
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if devices.is_mac() else "lo")
    return kept | _PRIVATE | loopback | {"PATH": path, "PYTHONSAFEPATH": "1"}


def named(path: str) -> Environment:
    """Describe an environment from the records of its packages, which takes no import of vLLM."""
    prefix = Path(path)
    try:
        done = subprocess.run([python(prefix), _SURVEY], env=variables(prefix), capture_output=True, text=True)
    except OSError as error:
        raise QuantmillError(f"cannot run {python(prefix)}: {error.strerror}; repair that environment") from error
    if done.returncode or not done.stdout.strip():
        raise process.failure(str(python(prefix)), done.returncode, done.stderr.splitlines())
    distribution, packages = json.loads(done.stdout.splitlines()[-1])
    if not distribution:
        raise QuantmillError(f"{path} has no vLLM; install it there, or write `vllm: true` to have it installed")
    return Environment(path=path, distribution=distribution, packages=packages)


def official(version: str) -> Environment:
    try:
        return Environment(packages={VLLM: check_version(version)})
    except ValueError as error:
        raise QuantmillError(f"in the lock, {error}") from error


def _prefix(wanted: Environment) -> Path:
    return files.cache_dir() / "engines" / f"vllm-{wanted.packages[VLLM]}"


def is_ready(wanted: Environment) -> bool:
    return bool(wanted.path) or ((_prefix(wanted) / _MARKER).exists() and (_prefix(wanted) / "bin/python").exists())


def provide(wanted: Environment) -> Path:
    """Return the environment's folder, once it is installed."""
    if wanted.path:
        return Path(wanted.path)
    prefix = _prefix(wanted)
    disks.install_once("vLLM", prefix, lambda: is_ready(wanted), lambda: _install(prefix, wanted.packages[VLLM]))
    return prefix


def _install(prefix: Path, version: str) -> None:
    """Install in place, because a virtual environment cannot be moved."""
    if devices.is_mac():
        raise QuantmillError("vLLM's package is for Linux only; name your own build as `vllm.path`, or remove `vllm`")
    print(f"Installing vLLM {version} with pip, once; this takes minutes and about 10 GB", file=sys.stderr)
    try:
        process.run([sys.executable, "-m", "venv", prefix], name="venv", follow_output=True)
        pip = [python(prefix), "-m", "pip", "install", "--no-input", "--only-binary", VLLM, f"{VLLM}=={version}"]
        process.run(pip, env=variables(prefix), name="pip", follow_output=True)
    except QuantmillError as error:
        files.remove(prefix)
        raise QuantmillError(
            f"cannot install vLLM {version} ({error}); correct `vllm.version`, or install it yourself as `vllm.path`"
        ) from error
    _download_kernels(prefix)
    files.write_text(prefix / _MARKER, json.dumps(named(str(prefix)).packages))


def _download_kernels(prefix: Path) -> None:
    """Add FlashInfer's compiled kernels. Without them or nvcc, vLLM takes slower ones and says so only in its log."""
    command = [str(prefix / "bin/vllm"), "download-kernels"]
    try:
        process.run(command, env=variables(prefix), name="vllm", follow_output=True)
    except QuantmillError as error:
        advice = f"its speeds may be lower than when served; run `{shlex.join(command)}` on a machine with a GPU"
        print(f"warning: vLLM lacks FlashInfer's kernels ({error}), so {advice}", file=sys.stderr)


def info(found: Environment, device: str) -> EngineInfo:
    origin = "path" if found.path else "pip"
    return EngineInfo(
        runtime=VLLM,
        origin=origin if found.distribution == VLLM else f"the unofficial build {found.distribution}",
        version=found.packages[VLLM],
        commit=None,
        backend=device.upper(),
        cpu_features=[],
        missing_cpu_features=[],
    )
