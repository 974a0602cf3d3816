"""This module checks that torch, llama.cpp and vLLM can compute on the GPUs that jobs are given.

Without a fitting driver, torch and llama.cpp take the CPU without a word, and a job of an hour then takes days.
"""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from quantmill.config.methods import GGUF
from quantmill.errors import QuantmillError
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.results import EngineRequest, EngineResult
from quantmill.records.steps import GpuUse
from quantmill.records.vllm import VLLM, Environment
from quantmill.runtimes.llamacpp import git, provision
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.vllm import environment
from quantmill.system import devices, locks, process, torch_trial
from quantmill.system.devices import Version

DONE_VARIABLE = "_QUANTMILL_GPUS_CHECKED"  # A run on a workstation checks once, and tells its jobs so here.

_TORCH = "torch"
_BLACKWELL = (10, 0)
_OLD_TORCH_CUDA, _USUAL_CUDA = (12, 6), (13, 0)  # torch is published for both, and vLLM's package has the second.
_NEW_DRIVER = "install an NVIDIA driver of version 580 or newer"
_WITHOUT_GPUS = 'To run on the CPU, set CUDA_VISIBLE_DEVICES=""'


class _TorchReport(NamedTuple):
    version: str
    cuda: str | None
    reached: int
    error: str | None


def before_job(spec: Spec) -> None:
    """Check what one job needs, unless its run has. A cluster's nodes may differ, and its submit host has no GPU."""
    if DONE_VARIABLE not in os.environ and spec.kind.gpu_use(spec) is not GpuUse.NONE and devices.gpu_ids():
        check(Manifest.load(), [spec])


def check(manifest: Manifest, jobs: Iterable[Spec]) -> None:
    """Raise an error unless each program that these jobs compute with reaches this machine's NVIDIA GPUs."""
    users = [(spec, _runtime(spec)) for spec in jobs if spec.kind.gpu_use(spec) is not GpuUse.NONE]
    if any(runtime == _TORCH for _, runtime in users):
        _check_torch()
    needed = {spec.parents[role].fingerprint for spec, role in users if role in spec.parents}
    for spec in (spec for spec in manifest.jobs if spec.link.fingerprint in needed):
        if spec.step == VLLM:
            _check_vllm(Environment.model_validate(spec.settings))
        elif _insists(manifest):
            _check_ready_engine(spec)


def _runtime(spec: Spec) -> str:
    """Return the role of the parent that sets up what the job computes with, or else torch."""
    if VLLM in spec.parents:
        return VLLM
    file = spec.parents.get("file") or spec.parents.get("reference")
    runs = spec.kind.runs or (file.kind.format if file else None) or GGUF
    return "engine" if spec.kind.gpu_use(spec) is GpuUse.WHOLE_MODEL and runs == GGUF else _TORCH


def _insists(manifest: Manifest) -> bool:
    """Say whether the engine has to use the GPUs, which `cuda: false` waives."""
    return manifest.parsed_config().engine.cuda is not False


def _check_ready_engine(spec: Spec) -> None:
    """Check an engine that is set up. Any other is checked by the job that installs or builds it."""
    asked, done = EngineRequest.model_validate(spec.settings), spec.link.find(EngineResult)
    request = provision.for_node(asked) if locks.on_node() or not done else done.request
    if request.config.cuda is False and not request.config.backend:
        message = "llama.cpp stays on the CPU, as it was set up without a GPU; to change that, set `engine.cuda: true`"
        print(f"warning: {message}", file=sys.stderr)
    elif provision.is_ready(request):
        check_engine(Engine(request, 1))


def check_engine(engine: Engine) -> None:
    """Raise an error unless the engine computes on a GPU."""
    request, backend = engine.request, engine.request.config.backend
    try:
        if engine.gpus and engine.computes_on_gpus():
            return
        cause = engine.layout.loading_error({None: "cuda", "rocm": "hip"}.get(backend, "vulkan")) or "it finds none"
    except QuantmillError as error:
        cause = str(error)
    if backend:
        fix = "install the card's driver, such as with `apt install mesa-vulkan-drivers`, or set another `backend`"
    elif request.config.path:
        fix = "build it with `cmake -B build -DGGML_CUDA=ON`, or write `engine: {release: latest}`"
    elif provision.compiles(request):
        cards = ";".join(f"{major}{minor}" for major, minor in sorted(devices.capabilities()))
        fix = f'{_NEW_DRIVER}, or build it again with CUDAARCHS set to all your cards, which here are "{cards}"'
    else:
        fix = f"{_NEW_DRIVER}, or have it built for yours with `engine: {{git: {git.UPSTREAM}, ref: latest}}`"
    raise QuantmillError(
        f"llama.cpp {engine.version} cannot use the GPU ({cause}); {fix}. To keep llama.cpp on the CPU, set "
        "`cuda: false` under `engine`" + ", and remove any `backend`" * bool(backend)
    )


def _check_torch() -> None:
    trial = _try(Path(sys.executable), os.environ)
    if trial.reached >= len(devices.gpu_ids()):
        return
    built, fitting = devices.version(trial.cuda or ""), _fitting_cuda()
    if not fitting:
        fix = _NEW_DRIVER
    elif built[:1] == fitting[:1]:
        fix = "see that `nvidia-smi` shows it free, and load its driver with `sudo modprobe nvidia_uvm` or a reboot"
    else:
        command = f"uv pip install --python {shlex.quote(sys.executable)} --reinstall-package torch"
        wanted = f"--torch-backend cu{fitting[0]}{fitting[1]} torch=={trial.version.partition('+')[0]}"
        fix = f"install the build that suits it with `pip install uv && {command} {wanted}`"
    raise QuantmillError(f"torch {trial.version} cannot use {_cards()}, as {_cause(trial)}; {fix}. {_WITHOUT_GPUS}")


def _check_vllm(wanted: Environment) -> None:
    """Try an installed vLLM's own torch. Before an installation, which is large, see that the package would suit."""
    if "cpu" in f"{wanted.distribution} {wanted.packages[VLLM]}":
        return
    if environment.is_ready(wanted):
        prefix = environment.provide(wanted)
        trial = _try(environment.python(prefix), environment.variables(prefix))
        cause = None if trial.reached >= len(devices.gpu_ids()) else _cause(trial)
    else:
        cause = _mismatch(_USUAL_CUDA)
    if cause:
        raise QuantmillError(
            f"vLLM {wanted.packages[VLLM]} cannot use {_cards()}, as {cause}; {_NEW_DRIVER} for a card from Turing on, "
            "or name an environment with a vLLM that suits this machine as `vllm.path`, or remove `vllm`"
        )


def _try(python: Path, variables: Mapping[str, str]) -> _TorchReport:
    said = process.run([python, "-P", torch_trial.__file__], env=variables, name="torch")
    return _TorchReport(**json.loads(said.splitlines()[-1]))


def _cards() -> str:
    return " and ".join(f"the {name}" for name in devices.visible_gpus())


def _cause(trial: _TorchReport) -> str:
    if not trial.cuda:
        return "torch was built without CUDA"
    said = f"it says: {process.essence(trial.error.splitlines()[:1])}" if trial.error else None
    counted = f"it finds {trial.reached} of the {len(devices.gpu_ids())} GPUs"
    return _mismatch(devices.version(trial.cuda)) or said or counted


def _mismatch(built: Version) -> str | None:
    driver, cards = devices.driver_cuda(), devices.capabilities()
    if driver and driver[0] < built[0]:
        return f"it is built for CUDA {devices.dotted(built)}, and the driver supports only {devices.dotted(driver)}"
    if devices.drops_a_card(built, cards):
        return f"its CUDA {devices.dotted(built)} does not support cards before Turing"
    if built <= _OLD_TORCH_CUDA and any(card >= _BLACKWELL for card in cards):
        return f"its CUDA {devices.dotted(built)} is older than the card"
    return None


def _fitting_cuda() -> Version | None:
    return next((cuda for cuda in (_USUAL_CUDA, _OLD_TORCH_CUDA) if not _mismatch(cuda)), None)


def check_node(manifest: Manifest) -> list[str]:
    """Check all that a plan needs on a cluster's GPU node, and return the node's kinds of GPU."""
    if devices.gpu_ids():
        check(manifest, manifest.jobs)
    elif shutil.which("nvidia-smi"):
        raise QuantmillError(
            "SLURM gave this job a GPU, but `nvidia-smi` shows none on the node; check `gpu_partition` and `gres` in "
            "the profile with `srun --gpus 1 nvidia-smi`"
        )
    return devices.visible_gpus()
