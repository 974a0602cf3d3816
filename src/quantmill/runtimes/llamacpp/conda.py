"""This module installs conda-forge's packages without conda. The packaged engine is one such pinned set."""

import asyncio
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
_CUDA = "12.9"


def pins(cuda: bool) -> dict[str, Any]:
    """Return the channels and the dependencies of the packaged engine."""
    return dict(yaml.safe_load(paths.bundled(f"envs/llama-{'cuda' if cuda else 'cpu'}.yaml").read_text()))


def install(prefix: Path, wanted: dict[str, Any], *, cuda: bool) -> None:
    """Install a packaged llama.cpp into `prefix`."""
    try:
        create(prefix, wanted["channels"], wanted["dependencies"], cuda=cuda)
    except QuantmillError as error:
        needs = f"a driver for CUDA {_CUDA} (or set `engine: {{cuda: false}}`), " if cuda else ""
        raise QuantmillError(
            f"engine: cannot install llama.cpp from conda-forge ({error}); it needs {needs}a network and "
            "x86-64 Linux. Otherwise set engine.git, engine.source or engine.path"
        ) from error


def create(prefix: Path, channels: Sequence[str], specs: Sequence[str], *, cuda: bool) -> None:
    """Create a conda environment in `prefix` that holds these packages and their dependencies."""
    import rattler

    cache = files.cache_dir() / "conda"
    machine = rattler.VirtualPackageOverrides.from_env()
    if cuda and not devices.visible_gpus():  # The packages are for other nodes of a cluster.
        machine.cuda = rattler.Override.string(_CUDA)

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
