"""The default engine: a pinned conda-forge build, installed without conda."""

import asyncio
from pathlib import Path
from typing import Any

import yaml

from quantmill import files, paths
from quantmill.errors import QuantmillError, one_line
from quantmill.system import devices

_CUDA = "12.9"


def pins(cuda: bool) -> dict[str, Any]:
    return dict(yaml.safe_load(paths.bundled(f"envs/llama-{'cuda' if cuda else 'cpu'}.yaml").read_text()))


def install(prefix: Path, wanted: dict[str, Any], *, cuda: bool) -> None:
    import rattler

    cache = files.cache_dir() / "conda"
    machine = rattler.VirtualPackageOverrides.from_env()
    if cuda and not devices.visible_gpus():  # it is for a cluster's other nodes
        machine.cuda = rattler.Override.string(_CUDA)

    async def solve_and_install() -> None:
        packages = await rattler.solve(
            wanted["channels"],
            [rattler.MatchSpec(spec) for spec in wanted["dependencies"]],
            gateway=rattler.Gateway(cache_dir=cache / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(machine),
        )
        await rattler.install(packages, prefix, cache_dir=cache / "packages", show_progress=False)

    try:
        asyncio.run(solve_and_install())
    except Exception as error:  # rattler's exceptions share no base class
        needs = f"a driver for CUDA {_CUDA} (or set `engine: {{cuda: false}}`), " if cuda else ""
        raise QuantmillError(
            f"engine: cannot install llama.cpp from conda-forge ({one_line(error)}); it needs {needs}a network and "
            "x86-64 Linux. Otherwise set engine.git, engine.source or engine.path"
        ) from error
