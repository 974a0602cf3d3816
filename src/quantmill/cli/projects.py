"""This module starts a project: it reads the `--engine` flag, and writes the first files."""

import argparse
import re
from contextlib import suppress
from pathlib import Path

from quantmill import files, paths
from quantmill.cli import config_text
from quantmill.config.engine import FOR_NEW_PROJECTS, PACKAGED, is_release
from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import cmake, git, layout

_COMPANIONS = ("config/schema.json", "profiles/slurm/config.yaml")
_WORKFLOW = ("Snakefile", "profiles/default/config.yaml")
_SNAKEFILES = ("Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile")  # Snakemake looks for these.


def add_engine_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        metavar="TAG|packaged|DIR|URL@REF",
        help="the llama.cpp to use: a release, an older one from conda-forge, a source tree or a finished build, or a "
        "git repository; default: upstream's newest release, prebuilt",
    )


def engine_settings(word: str | None) -> dict[str, str]:
    """Return the config's `engine` for a value of `--engine`. Paths in it are absolute."""
    if word is None:
        return dict(FOR_NEW_PROJECTS)
    if word == PACKAGED:
        return {}
    if is_release(word) and not _folder(word):
        return {"release": word}
    if folder := _folder(word):
        if (folder / "CMakeLists.txt").is_file():
            with suppress(QuantmillError):
                layout.discover(folder)
                return {"path": str(folder)}
            cmake.check_source(folder)
            return {"source": str(folder)}
        layout.discover(folder)
        return {"path": str(folder)}
    url, _, ref = word.rpartition("@")
    # The @ in git@host:repository or ssh://git@host/repository belongs to the address.
    if ":" in ref or not (_folder(url) or re.search("[/:]", url.rpartition("://")[2])):
        url, ref = word, git.LATEST
    if not ref or not (_folder(url) or ":" in url):
        raise QuantmillError(
            f'--engine: "{word}" is not a folder or a git repository; give `{PACKAGED}`, `latest`, a release such '
            f"as v1.0.0, the folder of a llama.cpp source tree or build, or URL@REF such as {git.UPSTREAM}@master"
        )
    return {"git": str(_folder(url) or url), "ref": ref}


def _folder(word: str) -> Path | None:
    with suppress(OSError, RuntimeError):  # The name is too long, or starts with the ~ of an unknown user.
        if word and (path := Path(word).expanduser()).is_dir():
            return path.resolve()
    return None


def write(folder: Path, config: str) -> list[Path]:
    """Write a project's config, and its other files unless it has them. Return the files written.

    A folder that has a workflow gets no Snakefile or default profile, which would take that workflow over.
    """
    has_workflow = any((folder / name).exists() for name in _SNAKEFILES)
    wanted = _COMPANIONS if has_workflow else _COMPANIONS + _WORKFLOW
    texts = {folder / paths.DEFAULT_CONFIG: config}
    for name in (name for name in wanted if not (folder / name).exists()):
        texts[folder / name] = paths.bundled(name).read_text(encoding="utf-8")
    for path, text in texts.items():
        files.write_text(path, text)
    return list(texts)


def init(folder: Path, engine: str | None) -> None:
    if (config := folder / paths.DEFAULT_CONFIG).exists():
        raise QuantmillError(f"{config} already exists; edit it, or name another folder")
    text = paths.bundled(paths.DEFAULT_CONFIG).read_text(encoding="utf-8")
    if settings := engine_settings(engine):
        text = config_text.with_value(text, "engine", settings)
    for path in write(folder, text):
        print(f"Wrote {path}")
    print(f"Edit {config}, then use `quantmill run` in {folder.absolute()}")
