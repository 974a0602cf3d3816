"""This module installs conda-forge's packages without conda. The packaged engine is one such pinned set."""

import asyncio
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from quantmill import files, paths
from quantmill.errors import QuantmillError, one_line
from quantmill.system import devices

USE_PACKAGED = (
    "use the older, packaged llama.cpp: give `--engine packaged` to `quantmill make` or `init`, "
    "or remove `engine` from the config"
)
CUDA = "12.9"


def pins(cuda: bool) -> dict[str, Any]:
    """Return the channels and the dependencies of the packaged engine."""
    kind = "cuda" if cuda else "cpu"
    listed = dict(yaml.safe_load(paths.bundled(f"envs/llama-{kind}.yaml").read_text()))
    if devices.is_mac() or platform.machine() != "x86_64":  # The same version has other builds there, without MKL.
        name, version, _ = listed["dependencies"][0].split()
        listed["dependencies"] = [f"{name} {version}" if devices.is_mac() else f"{name} {version} {kind}*"]
    return listed


def install(prefix: Path, wanted: dict[str, Any], *, cuda: bool) -> None:
    """Install a packaged llama.cpp into `prefix`."""
    try:
        create(prefix, wanted["channels"], wanted["dependencies"], cuda=cuda)
    except QuantmillError as error:
        needs = f"a driver for CUDA {CUDA} (or set `engine: {{cuda: false}}`) and " if cuda else ""
        raise QuantmillError(
            f"engine: cannot install llama.cpp from conda-forge ({error}); it needs {needs}a network. "
            "Otherwise set engine.release, engine.source or engine.path"
        ) from error


def create(prefix: Path, channels: Sequence[str], specs: Sequence[str], *, cuda: bool) -> None:
    """Create a conda environment in `prefix` that holds these packages and their dependencies."""
    import rattler

    cache = files.cache_dir() / "conda"
    machine = rattler.VirtualPackageOverrides.from_env()
    if cuda and not devices.visible_gpus():  # The packages are for other nodes of a cluster.
        machine.cuda = rattler.Override.string(CUDA)

    async def solve_and_install() -> None:
        packages = await rattler.solve(
            channels,
            [rattler.MatchSpec(spec) for spec in specs],
            gateway=rattler.Gateway(cache_dir=cache / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(machine),
        )
        await rattler.install(packages, prefix, cache_dir=cache / "packages", show_progress=False)

    try:
        asyncio.run(solve_and_install())
    except Exception as error:  # rattler's exceptions share no base class.
        raise QuantmillError(one_line(error)) from error
