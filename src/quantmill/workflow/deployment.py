"""With `--sdm`, jobs take their libraries from a conda environment or a container.

They still run the quantmill that planned them, as another version would give other results under the same fingerprints.
"""

import os
import shlex
import sys
from importlib import metadata
from pathlib import Path

from quantmill import files, paths
from quantmill.errors import QuantmillError

JOB_MODULE = "quantmill.jobs"
IMAGE = "quantmill.sif"


def job_command(*, deployed: bool) -> str:
    """Return the shell command of every rule."""
    python = shlex.quote(sys.executable)
    if deployed:
        python = f"PYTHONPATH={shlex.quote(str(Path(paths.CODE).absolute()))} python"
    python = python.replace("{", "{{").replace("}", "}}")
    return f"{python} -P -m {JOB_MODULE} --threads {{threads}} --gpus {{resources.gpu}} {{params.spec:q}}"


def link_code() -> None:
    """Fill a folder from which another Python can import this quantmill, and none of the libraries beside it."""
    folder = Path(paths.CODE)
    files.remove(folder)
    about = f"Name: quantmill\nVersion: {metadata.version('quantmill')}\n"
    files.write_text(folder / "quantmill.dist-info/METADATA", about)
    (folder / "quantmill").symlink_to(paths.PACKAGE)


def open_container() -> None:
    """Let jobs in a container see the code and the caches. Snakemake gives them the run's directory as their home."""
    from huggingface_hub import constants

    caches = {"QUANTMILL_CACHE": files.cache_dir(), "HF_HOME": Path(constants.HF_HOME)}
    caches["HF_HUB_CACHE"] = Path(constants.HF_HUB_CACHE)
    for variable, folder in caches.items():
        folder.mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(folder)
    binds = [os.environ.get("APPTAINER_BIND"), paths.PACKAGE, paths.bundled("envs"), *caches.values()]
    os.environ["APPTAINER_BIND"] = ",".join(str(bind) for bind in binds if bind)


def check_image() -> None:
    if not Path(IMAGE).exists():
        place, image = shlex.quote(str(paths.bundled("workflow/envs"))), shlex.quote(str(Path(IMAGE).absolute()))
        raise QuantmillError(
            f"--sdm apptainer: there is no {IMAGE} here; make it with "
            f"`(cd {place} && apptainer build {image} quantmill.def)`"
        )
