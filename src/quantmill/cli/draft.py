"""`make` and `score` start or extend an ordinary project. Its config is a draft until their flags prove good."""

import argparse
import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from quantmill import files, paths
from quantmill.cli import config_text, fit_command, projects
from quantmill.config import config_file, expansion, matrix, syntax
from quantmill.config.engine import EngineSettings
from quantmill.config.expansion import Variant
from quantmill.config.models import DEFAULT_TYPES, Config
from quantmill.errors import QuantmillError
from quantmill.plan import choices, resolver
from quantmill.plan.graph import Plan
from quantmill.records.jobs import Manifest
from quantmill.system import devices

Entry = dict[str, Any]  # This is an item of a config's `variants`.

CONFIG = Path(paths.DEFAULT_CONFIG)
_START = """\
# yaml-language-server: $schema=schema.json
# `quantmill {command}` wrote this config. Edit it, and `quantmill run` makes what is new.

models: {models}
"""


def add_flags(parser: argparse.ArgumentParser, suffix: str) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", help="your own text, or a log of your requests and replies")
    add("--field", metavar="NAME", help="the column of --data, or a path such as call.messages; default: a usual name")
    add("--out", type=Path, metavar="DIR", help=f"the project's folder; default: the model's name with -{suffix}")
    projects.add_engine_flag(parser)
    add("--cores", type=fit_command.at_least(1), default=devices.cores(), metavar="N", help="default: all")
    add("--dry-run", action="store_true", help="write the config and show the plan, but run nothing")


def absolute(source: str) -> str:
    """Return a source as the project's config must name it, since its relative paths start from another folder."""
    is_local = not resolver.gguf_on_hub(source) and resolver.is_local(source) if source else False
    return os.path.abspath(os.path.expanduser(source)) if is_local else source  # noqa: PTH100, PTH111


def free_name(name: str, taken: Collection[str]) -> str:
    """Return this name, with a number after it if it is taken."""
    folded = {other.casefold() for other in taken}
    numbered = (f"{name}{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each.casefold() not in folded)


class DraftConfig:
    """This is the config of a project, in which a command works on one model."""

    def __init__(self, text: str, model: str, *, is_new: bool, planning: bool) -> None:
        self.text, self.model, self.is_new = text, model, is_new
        self.added: dict[str, Entry] = {}  # The keys are the names of these entries' rows.
        self._planning = planning

    def set(self, key: str, value: Any) -> None:
        self.text = config_text.with_value(self.text, key, value)

    def whole_text(self) -> str:
        usual = [{"method": "stock", "type": DEFAULT_TYPES}]
        return config_text.with_items(self.text, "variants", list(self.added.values()), usual)

    def _raw(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            files.write_text(path := Path(scratch, CONFIG.name), self.whole_text())
            return syntax.read(path)

    def config(self, *only: Entry) -> Config:
        """Return the config, with these entries as its `variants` if any are given."""
        return config_file.parse(self._raw() | {"variants": list(only)} if only else self._raw())

    def variants(self) -> dict[str, Variant]:
        return {variant.name: variant for variant in expansion.variants_of(self.config())[self.model]}

    def name_of(self, entry: Entry) -> str:
        """Return the name that an entry's row has in this project."""
        matched = self.variants().get(entry.get("match", ""))
        rival = [self._existing(matched.source, matched.name)] if matched and matched.source else []
        return expansion.variants(self.config(entry, *rival))[0].name

    def add(self, entry: Entry) -> str:
        """Add an entry unless the project has its row, and return the row's name."""
        name = self.name_of(entry)
        if name not in self.variants():
            self.added[name] = entry
        if name not in self.variants():
            raise QuantmillError(
                f"{self.model} has variants of its own in {CONFIG}; add it there, and use `quantmill run`"
            )
        return name

    def add_existing(self, source: str, name: str) -> str:
        """Add someone else's file under this name or a free one, unless the project has it. Return its row's name."""
        known = self.variants()
        for variant in known.values():
            if variant.source and absolute(variant.source) == source:
                return variant.name
        return self.add(self._existing(source, free_name(name, [*known, paths.REFERENCE_NAME])))

    def _existing(self, source: str, name: str) -> Entry:
        entry = {"method": "existing", "source": source, "name": name}
        return entry | {"model": self.model} if len(self.config().models) > 1 else entry

    def plan(self, config: Config | None = None) -> Manifest:
        config = config or self.config()
        pins = resolver.resolve(config, paths.lock_for(CONFIG), planning=self._planning)
        return Plan(choices.settle(config, pins), pins).manifest

    def take_back_refused(self, manifest: Manifest) -> None:
        """Remove the new entries that cannot be made from the config, or else every later run would fail on them."""
        checks = [spec.link for spec in manifest.jobs if spec.step == "budget"]
        checks += [row.file for row in manifest.rows if row.variant and row.variant.source]
        failed = {job.key["variant"] for job in checks if job.error()}
        refused = [name for name, entry in self.added.items() if name in failed or entry.get("match") in failed]
        if refused and files.read_text(CONFIG) == self.whole_text():
            self.added = {name: entry for name, entry in self.added.items() if name not in refused}
            files.write_text(CONFIG, self.whole_text())
            print(f"The config no longer has {', '.join(refused)}, which failed.")


@contextlib.contextmanager
def editing(model: str, arguments: argparse.Namespace, suffix: str) -> Iterator[DraftConfig]:
    """Move into the model's project for good, and yield its draft, which is written if the block succeeds."""
    source, engine = absolute(model), projects.engine_settings(arguments.engine)
    (name,) = matrix.models(config_file.parse({"models": [source]}))
    with _inside((arguments.out or Path(f"{name}-{suffix}")).expanduser()):
        is_new = not CONFIG.exists()
        if is_new:
            text = _START.format(command=arguments.command, models=config_text.flow([source]))
            text = (config_text.with_value(text, "engine", engine) if engine else text) + "variants: []\n"
        else:
            name, text = _opened(source, engine if arguments.engine else None)
        draft = DraftConfig(text, name, is_new=is_new, planning=arguments.dry_run)
        yield draft
        projects.write(Path(), draft.whole_text())
    print(f"The project is in {Path.cwd()}, and its config is {CONFIG}\n")


def has_catalog(manifest: Manifest) -> bool:
    """Say whether the project's catalog is of this plan. A run that was refused leaves an earlier one."""
    return Path(paths.CATALOG_JSON).exists() and Manifest.load().jobs == manifest.jobs


@contextlib.contextmanager
def _inside(folder: Path) -> Iterator[None]:
    """Move into a project's folder for good. If the block fails, a folder that was made for it is removed."""
    folder, start = folder.resolve(), Path.cwd()
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise QuantmillError(f"cannot make the folder {folder}: {error.strerror}; name another with --out") from error
    os.chdir(folder)
    try:
        yield
    except BaseException:
        os.chdir(start)
        if created:
            shutil.rmtree(folder)
        for parent in created[1:]:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


def _opened(source: str, engine: dict[str, str] | None) -> tuple[str, str]:
    """Return the model's name in the project that is here, and the text of its config with the engine asked for."""
    config, text = config_file.load([CONFIG]), files.read_text(CONFIG)
    models = matrix.models(config)
    if not (name := next((name for name, model in models.items() if absolute(model.source) == source), None)):
        raise QuantmillError(
            f"{Path.cwd()} is a project of {', '.join(model.source for model in models.values())}; name another "
            f"folder with --out, or add {source} to `models` in its {CONFIG}"
        )
    if engine is None or EngineSettings.model_validate(engine) == config.engine.model_copy(
        update={"cuda": None, "backend": None}
    ):
        return name, text
    if any(Path(paths.RESULTS).glob("models/**/*.gguf")):
        raise QuantmillError(
            f"the files in {Path.cwd()} were made with another engine, and changing it makes them all again; leave "
            f"--engine out, name another folder with --out, or write `engine: {config_text.flow(engine)}` in {CONFIG}"
        )
    return name, config_text.with_value(text, "engine", engine)
