"""This module implements `quantmill make`, which writes or extends an ordinary project and runs its workflow."""

import argparse
import contextlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from quantmill import files, paths
from quantmill.cli import config_text, fit_command, make_report, projects, reports, run_command, targets
from quantmill.cli.targets import Entry, MakeTarget
from quantmill.config import config_file, expansion, matrix, syntax
from quantmill.config.engine import EngineSettings
from quantmill.config.fields import hub_id
from quantmill.config.gguf_types import with_recipes
from quantmill.config.models import DEFAULT_TYPES
from quantmill.config.sizes import parse_bytes, parse_tokens
from quantmill.errors import QuantmillError, suggestion
from quantmill.jobs.sizes import SizedModel, Sizer
from quantmill.plan import resolver, staleness
from quantmill.plan.graph import Plan
from quantmill.records.jobs import Manifest
from quantmill.release import audience
from quantmill.resources import forecast
from quantmill.resources.workloads import Workloads
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import devices
from quantmill.text import size

Planner = Callable[[dict[str, Any]], Manifest]

_CONFIG = Path(paths.DEFAULT_CONFIG)
_START = """\
# yaml-language-server: $schema=schema.json
# `quantmill make` wrote this config. Edit it, and `quantmill run` makes what is new.

models: {models}
"""
_SMALL_TEXTS = """
# There was no GPU, so these texts are shorter than the built-in ones, which have 128 and 32 windows of 512 tokens.
corpora:
  calibration:
    sources: [{builtin: generated, weight: 2}, {builtin: code}, {builtin: docs}]
    samples: 64
    length: 256
  heldout:
    sources: [{builtin: generated, split: test, weight: 2}, {builtin: code, split: test}, {builtin: docs, split: test}]
    samples: 16
    length: 256
calibration: calibration
evaluate:
  divergence: [heldout]
  speed: {prompt: 128, generate: 32, repetitions: 3}
"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    sized = fit_command.checked(lambda word: parse_bytes(word) and word.strip())
    add("model", type=fit_command.checked(hub_id), metavar="MODEL", help="a Hub id or URL, a folder or a GGUF")
    add("--quant", **several, metavar="TYPE", help=f"match the size of this stock type; default: {targets.USUAL_TYPE}")
    add("--size", **several, type=sized, help="be at most this large, such as 12GB")
    add("--gpu", action="append", default=[], help='be the best file that fits this, such as "RTX 4090" or "2x 3090"')
    add("--context", type=fit_command.checked(parse_tokens), metavar="TOKENS", help="for --gpu; default: 8192")
    add("--stock", action="store_true", help="make only llama.cpp's own file, which is quicker, and no tuned one")
    add("--out", type=Path, metavar="DIR", help="the project's folder; default: the model's name with -quantized")
    projects.add_engine_flag(parser)
    add("--cores", type=fit_command.at_least(1), default=devices.cores(), metavar="N", help="default: all")
    add("--dry-run", action="store_true", help="write the config and show the plan, but run nothing")


def make(arguments: argparse.Namespace) -> int:
    """Make and measure the files for these flags, and return the exit status."""
    wanted, source = targets.asked(arguments), _absolute(arguments.model)
    engine = projects.engine_settings(arguments.engine)
    (name,) = matrix.models(config_file.parse({"models": [source]}))
    with _inside((arguments.out or Path(f"{name}-quantized")).expanduser()):
        if _CONFIG.exists():
            name, before = _existing(source, engine if arguments.engine else None)
        else:
            before = _new(source, engine, wanted)
        plan = partial(_plan, planning=arguments.dry_run)
        made, added = _choose(plan, _raw(before), name, wanted, stock_only=arguments.stock)
        after = _with_variants(before, added)
        manifest = plan(_raw(after))
        report = _forecast(manifest, arguments.cores, name, made)
        projects.write(Path(), after)
    print(f"The project is in {Path.cwd()}, and its config is {_CONFIG}\n\n{report}\n", flush=True)
    if arguments.dry_run:
        for line in audience.notice(manifest):
            print(line)
        return 0
    status = run_command.run([], ["--cores", str(arguments.cores)], verbose=arguments.verbose).status
    refused = {spec.key["variant"] for spec in manifest.jobs if spec.step == "budget" and spec.link.error()}
    if refused & added.keys() and files.read_text(_CONFIG) == after:  # Or else every later run would fail on them.
        files.write_text(_CONFIG, _with_variants(before, {key: added[key] for key in added if key not in refused}))
        print(f"{', '.join(sorted(refused & added.keys()))} cannot be made, and is no longer in the config.")
    if Path(paths.CATALOG_JSON).exists() and Manifest.load().jobs == manifest.jobs:
        print("\n" + make_report.summary(manifest, name, made), flush=True)
    return status


def _absolute(source: str) -> str:
    """Return a source as the project's config must name it, since its relative paths start from another folder."""
    is_local = not resolver.gguf_on_hub(source) and resolver.is_local(source) if source else False
    return os.path.abspath(os.path.expanduser(source)) if is_local else source  # noqa: PTH100, PTH111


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


def _new(source: str, engine: dict[str, str], wanted: Sequence[MakeTarget]) -> str:
    """Return the text of a new project's config, which has no variants yet."""
    text = _START.format(models=config_text.flow([source]))
    if engine:
        text = config_text.with_value(text, "engine", engine)
    for fit in filter(None, (target.fit for target in wanted)):
        text = config_text.with_value(text, "catalog", {"gpus": [fit.gpu], "contexts": [fit.context]})
    return text + _SMALL_TEXTS * (not devices.visible_gpus()) + "\nvariants: []\n"


def _existing(source: str, engine: dict[str, str] | None) -> tuple[str, str]:
    """Return the model's name in the project that is here, and the text of its config with the engine asked for."""
    config, text = config_file.load([_CONFIG]), files.read_text(_CONFIG)
    models = matrix.models(config)
    if not (name := next((name for name, model in models.items() if _absolute(model.source) == source), None)):
        raise QuantmillError(
            f"{Path.cwd()} is a project of {', '.join(model.source for model in models.values())}; name another "
            f"folder with --out, or add {source} to `models` in its {_CONFIG}"
        )
    if engine is None or EngineSettings.model_validate(engine) == config.engine.model_copy(update={"cuda": None}):
        return name, text
    if any(Path(paths.RESULTS).glob("models/**/*.gguf")):
        raise QuantmillError(
            f"the files in {Path.cwd()} were made with another engine, and changing it makes them all again; leave "
            f"--engine out, name another folder with --out, or write `engine: {config_text.flow(engine)}` in {_CONFIG}"
        )
    return name, config_text.with_value(text, "engine", engine)


def _raw(text: str) -> dict[str, Any]:
    """Read the text of a config that is not written yet, because nothing is written until the flags prove good."""
    with tempfile.TemporaryDirectory() as scratch:
        files.write_text(draft := Path(scratch, _CONFIG.name), text)
        return syntax.read(draft)


def _with_variants(text: str, added: dict[str, Entry]) -> str:
    return config_text.with_items(text, "variants", list(added.values()), [{"method": "stock", "type": DEFAULT_TYPES}])


def _plan(raw: dict[str, Any], *, planning: bool) -> Manifest:
    """With `planning`, a model's config.json is enough."""
    config = config_file.parse(raw)
    return Plan(config, resolver.resolve(config, paths.lock_for(_CONFIG), planning=planning)).manifest


def _choose(
    plan: Planner, raw: dict[str, Any], name: str, wanted: Sequence[MakeTarget], *, stock_only: bool
) -> tuple[list[tuple[MakeTarget, list[str]]], dict[str, Entry]]:
    """Return the names of each target's rows, and by name the entries that the config lacks for them."""
    config = config_file.parse(raw)
    request = provision.decide_cuda(plan(raw).engine)
    if platform.machine() != "x86_64":  # Sizes otherwise come from the packaged engine, which only x86-64 has.
        provision.provide(request, devices.cores())
    types = with_recipes(Engine(request, 1).types() if provision.is_ready(request) else matrix.PINNED_TYPES)
    if unknown := next((target for target in wanted if target.key == "match" and target.value not in types), None):
        raise QuantmillError(f'--quant: "{unknown.value}" is not a GGUF type; {suggestion(unknown.value, types)}')
    model = _sized(plan, raw, name) if any(target.key != "match" for target in wanted) else None
    known, made = {variant.name for variant in expansion.variants(config)}, []
    added: dict[str, Entry] = {}
    for target in wanted:
        entries = {
            targets.name_of(entry, raw): entry for entry in targets.entries(target, model, stock_only=stock_only)
        }
        made.append((target, list(entries)))
        added |= {key: entry for key, entry in entries.items() if key not in known}
    return made, added


def _sized(plan: Planner, raw: dict[str, Any], name: str) -> SizedModel:
    manifest = plan(raw | {"variants": [{"method": "stock", "type": targets.LADDER}]})
    return Workloads(manifest, Sizer(manifest.engine)).model(name)


def _forecast(manifest: Manifest, cores: int, name: str, made: Sequence[tuple[MakeTarget, list[str]]]) -> str:
    """Return the plan's sizes, disk and time as text, and refuse a target that leaves too little room."""
    found = forecast.forecast(manifest, staleness.assess(manifest).due, cores)
    own = {file.name: file for file in found.files if file.model == name}
    for target, names in made:
        if not own.keys() >= set(names):
            raise QuantmillError(f"{name} has variants of its own in {_CONFIG}; add it there, and use `quantmill run`")
        if target.key != "match" and (file := own[names[-1]]).too_small:
            smallest = size(file.smallest_bytes)
            raise QuantmillError(f"{target} is too small: the smallest file of {name} has about {smallest}; allow more")
    return reports.plan(found)
