"""This module implements `quantmill reproduce`, which makes a published catalog again in the current directory."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from quantmill import files, paths, text
from quantmill.catalog import collect, exports
from quantmill.cli import run_command
from quantmill.config import config_file, matrix
from quantmill.config.gguf_types import shard_names
from quantmill.config.models import Config
from quantmill.config.vllm import HARMLESS_OPTIONS
from quantmill.errors import QuantmillError, suggestion
from quantmill.plan import resolver
from quantmill.records import lock
from quantmill.records.catalog import Catalog
from quantmill.records.lock import Lock
from quantmill.records.release import (
    CARD,
    CARD_TEMPLATE,
    CONFIG,
    CORPORA,
    DEFINITIONS,
    INDEX,
    RECORDS,
    SPEEDS,
    SUMS,
    Release,
)
from quantmill.release import cards, comparison, config_subset, folders, inputs, portable, sums
from quantmill.runtimes.llamacpp import git
from quantmill.system import hub
from quantmill.workflow import lifecycle


def _open(source: str) -> tuple[Path, Release]:
    """Fetch a published catalog and check it, and claim the current directory for its reproduction."""
    if resolver.is_local(source):
        folder = Path(source).expanduser().absolute()
    else:
        folder = hub.whole(*resolver.repo_and_revision(source, None), needing=INDEX)
    release = Release.load(folder)
    listed = sums.verified(folder, "fetch the catalog again", [CARD])  # Its owner may have edited the card on the Hub.
    if any(Path().iterdir()) and not (Path(SUMS).is_file() and files.sha256(Path(SUMS)) == listed[SUMS]):
        raise QuantmillError(f"{Path.cwd()} is not empty; use a new directory")
    shutil.copyfile(folder / SUMS, SUMS)  # By this file the same command knows that it may go on here.
    for name in listed:
        if Path(name).parts[0] in (CORPORA, SPEEDS, DEFINITIONS):
            with files.staged(Path(name)) as part:
                shutil.copyfile(folder / name, part)
    return folder, release


def render(source: str) -> None:
    folder, release = _open(source)
    if any("/" in name or ".." in name for name in (release.catalog, *(repo.name for repo in release.repos))):
        raise QuantmillError(f"{folder / INDEX} has a path for a repository's name; do not use this catalog")
    if Path(CONFIG).exists():
        raise QuantmillError(f"{Path.cwd()} holds a rebuild, whose records would be replaced; use a new directory")
    catalog = exports.write(portable.unpack(folder / RECORDS), with_files=False, release=release)
    template = files.read_text(Path(CARD_TEMPLATE)) if Path(CARD_TEMPLATE).exists() else None
    cards.write(catalog, release, Path(paths.RELEASE), template)
    print(f"The site is in {Path(paths.CATALOG_SITE).parent}, and the cards are in {paths.RELEASE}")


def rebuild(
    source: str,
    given: Sequence[str],
    flags: Sequence[str],
    part: config_subset.Subset,
    *,
    trusted: bool,
    verbose: bool = False,
) -> bool:
    """Make a part of the catalog again, and say whether every row came out as it was published."""
    folder, release = _open(source)
    whole, pins = config_file.load([folder / CONFIG]), lock.read(paths.lock_for(folder / CONFIG))
    config = config_file.parse(written := config_subset.narrow(whole, part))
    if not trusted:
        _refuse_code(config, pins, release, is_own=folders.authorship_note(folder).exists())
    unneeded = _inputs(whole, pins) - _inputs(config, pins) | set([] if part.measured else release.task_inputs)
    _link_inputs(release, unneeded, _local_inputs(folder), dict(map(_named_path, given)))
    files.write_text(Path(CONFIG), yaml.safe_dump(written, sort_keys=False))
    files.copy(paths.lock_for(folder / CONFIG), paths.lock_for(Path(CONFIG)))

    manifest = lifecycle.make_plan([Path(CONFIG)])
    plan = portable.read_plan(folder / RECORDS)
    for line in comparison.changed_steps(plan, {(row.model, row.name) for row in manifest.rows}):
        print(line, flush=True)
    status, has_catalog = run_command.run([CONFIG], flags, verbose=verbose)
    if has_catalog:
        lifecycle.show_catalog()
    if not Path(paths.MANIFEST).exists():  # The run was a dry one, or was refused.
        return status == 0
    published = Catalog.load(folder / Path(paths.CATALOG_JSON).name)
    old = comparison.Side(published, plan, release.libraries)
    new = comparison.Side(collect.collect(manifest), manifest, folders.libraries())
    verdicts = list(comparison.compare(old, new, measured=part.measured))
    rows = [[v.model, v.name, v.outcome, "; ".join(v.differences), ", ".join(v.changed)] for v in verdicts]
    print("\n" + text.table([["Model", "Variant", "Result", "What differs", "Inputs that changed"], *rows], range(5)))
    if lines := comparison.changed_steps(plan, {(v.model, v.name) for v in verdicts if v.differences}):
        print(*lines, sep="\n")
    elif any(verdict.differences and not verdict.changed for verdict in verdicts):
        print("Where no input changed, the cause may be another CPU, GPU or number of cores.")
    return all(verdict.outcome != comparison.DIFFERS for verdict in verdicts)


def _inputs(config: Config, pins: Lock) -> set[str]:
    found = list(inputs.of_weights_and_programs(config, pins))
    for corpus in matrix.used_corpora(config):
        found += inputs.of_corpus(config, corpus.removesuffix("@long"))
    return {each.path for each in found}


def _refuse_code(config: Config, pins: Lock, release: Release, *, is_own: bool) -> None:
    """Refuse a stranger's config that would run code, other than upstream llama.cpp and the user's own inputs.

    A task's YAML counts as code, because lm-eval runs its templates and its functions without a sandbox.
    """
    code = [f"the code of {model.source}" for model in config.models if model.trust_remote_code]
    named = [] if is_own else [task.include for task in config.evaluate.tasks]
    for engine in inputs.engines(config, pins):
        named += [engine.git and engine.git.removesuffix(".git"), engine.source, engine.path, engine.converter]
    if config.vllm:  # Some of vLLM's options name classes to import, or places to send data to.
        named.append(config.vllm.path)
        code += [f"vLLM with the option {name}" for name in config.vllm.options if name not in HARMLESS_OPTIONS]
    code += [name for name in named if name and name not in (git.UPSTREAM, *release.inputs)]
    if code:
        raise QuantmillError(f"this catalog runs {' and '.join(code)}; if you trust that, add --trust")


def _named_path(word: str) -> tuple[str, str]:
    name, _, path = word.partition("=")
    if not path:
        raise QuantmillError(f"--input {word}: give the name in the published config and your path, as NAME=PATH")
    return os.path.normpath(name), path


def _local_inputs(folder: Path) -> dict[str, str]:
    """Return where the local inputs were, which is known only on the machine that wrote the release."""
    if not (path := folders.inputs_note(folder)).is_file():
        return {}
    known = json.loads(path.read_bytes())
    return {os.path.normpath(name): place for name, place in known.items() if Path(place).exists()}


def _link_inputs(release: Release, unneeded: set[str], known: Mapping[str, str], given: Mapping[str, str]) -> None:
    places = {**known, **given}
    wanted = [os.path.normpath(name) for name in release.inputs]
    for name in wanted:
        if Path(name).is_absolute() or Path(name).parts[:1] in ((), ("..",), (CORPORA,), (SPEEDS,), (DEFINITIONS,)):
            raise QuantmillError(f"the catalog's input {name} has no place in this directory; do not use this catalog")
    if unknown := next((name for name in given if name not in wanted), None):
        raise QuantmillError(f"--input {unknown}: the catalog has no such input; {suggestion(unknown, wanted)}")
    needed = {os.path.normpath(name): release.purposes.get(name) for name in release.inputs if name not in unneeded}
    lines = [
        f'  --input "{name}=PATH"' + (f"  for {purpose}" if purpose else "")
        for name, purpose in needed.items()
        if name not in places and not Path(name).exists()
    ]
    if lines:
        opening = "the catalog was made from files that it does not carry; name your copy of each with these flags:"
        raise QuantmillError("\n".join([opening, *lines]))
    for name, place in places.items():
        if not (target := inputs.located(place)).exists():
            raise QuantmillError(f"--input {name}: {target} does not exist; correct the path")
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        for ours, theirs in zip(shard_names(name), shard_names(str(target)), strict=False):
            if Path(ours).is_symlink():
                Path(ours).unlink()
            if not Path(ours).exists():  # Otherwise it lies in a folder that is an input too.
                Path(ours).symlink_to(theirs)
