"""This module lays out a release, with a folder for each repository. Weights are linked, so only shards take space."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import yaml
from huggingface_hub import constants

from quantmill import files, paths
from quantmill.catalog import exports, machines
from quantmill.config import matrix
from quantmill.config.models import Publish
from quantmill.corpus import carried
from quantmill.errors import QuantmillError
from quantmill.plan import extras
from quantmill.records import file_history, hub_names, lock
from quantmill.records.catalog import Catalog, Entry
from quantmill.records.jobs import Manifest
from quantmill.records.release import CONFIG, CORPORA, INDEX, RECORDS, SUMS, Release, Repo
from quantmill.release import (
    audience,
    cards,
    definitions,
    folder_update,
    inputs,
    origin,
    portable,
    prompt_format,
    sums,
    variant_files,
)


def libraries() -> dict[str, str]:
    """Return the versions of the libraries that can change a file's bytes."""
    return {name: version(name) for name in ("quantmill", "torch", "transformers", "numpy", "gguf")}


def inputs_note(catalog: Path) -> Path:
    """Return the file in which this machine notes the local paths that a published catalog leaves out."""
    return files.cache_dir() / "releases" / f"{files.sha256(catalog / RECORDS)[:32]}.json"


def authorship_note(catalog: Path) -> Path:
    """Return the file by which this machine knows that it wrote a catalog, with all the definitions that it carries."""
    return files.cache_dir() / "releases" / f"{files.sha256(catalog / SUMS)[:32]}.own"


def write(manifest: Manifest) -> Release:
    """Bring results/release up to date with the catalog. A row that is not complete is left out of it."""
    config, catalog, top = manifest.parsed_config(), Catalog.load(Path(paths.CATALOG_JSON)), Path(paths.RELEASE)
    assert config.publish
    settings = config.publish
    grouped = defaultdict(list)
    for entry in (entry for entry in catalog.variants if hub_names.place(entry, settings)):
        grouped[hub_names.repo(entry, settings)].append(entry)
    variant_files.drop_unused_shards(
        {variant_files.shard_folder(entry, settings) for some in grouped.values() for entry in some}
    )

    carried_names = audience.carried_corpora(config)
    used = [name.removesuffix("@long") for name in matrix.used_corpora(config)]
    built = dict.fromkeys(spec.key["corpus"] for spec in manifest.jobs if spec.step == "corpus")
    private_datasets, defined = audience.private_datasets(manifest), definitions.gather(manifest)
    renamed = portable.Portable(config, manifest.lock, private_datasets)
    lacking = [each.path for each in inputs.of_weights_and_programs(config, manifest.lock)]
    for name in (name for name in used if name not in carried_names):
        lacking += (each.path for each in inputs.of_corpus(config, name, private_datasets))
    lacking += (
        row.variant.imatrix for row in manifest.rows if row.variant and row.imatrix and not row.imatrix.is_done()
    )
    task_inputs = [path for path in dict.fromkeys(defined.task_inputs) if path not in lacking]
    lacking = list(dict.fromkeys(lacking + task_inputs))

    files.sweep(top)
    with files.scratch(top) as fresh:  # It lies as deep as the release, so that its relative links hold there too.
        repos = [_write_repo(manifest, settings, entries, fresh / name) for name, entries in grouped.items()]
        unlicensed = dict.fromkeys(r.model for r in repos if not (r.licences or "license" in r.front_matter))
        warning = "{} names no licence, so its cards do not; make sure that you may publish it"
        release = Release(
            **settings.model_dump(include={"owner", "catalog", "private"}),
            repos=repos,
            inputs=[*map(renamed.name, lacking)],
            task_inputs=[*map(renamed.name, task_inputs)],
            purposes={each.path: each.purpose for path, each in renamed.inputs.items() if path in lacking},
            corpora=[name for name in built if name.removesuffix("@long") in carried_names],
            libraries=libraries(),
            warnings=[*map(warning.format, unlicensed), *defined.warnings],
            complete=all(entry.status == "ok" for entry in catalog.variants),
        )
        exported = _write_catalog(manifest, release, renamed, defined, fresh / release.catalog)
        cards.write(exported, release, fresh, extras.card_template(settings))
        _check_no_paths(fresh)
        written = {path.relative_to(fresh) for path in files.walk(fresh)}
        kept = folder_update.merge(fresh)

    corpora = top / release.catalog / CORPORA
    for path in files.walk(corpora) if corpora.exists() else ():
        if path.relative_to(top) not in written:
            raise QuantmillError(f"{path} is text that `publish.share` does not name; move it out of {top}")

    for repo in repos:
        listed = {name for some in repo.files.values() for name in some}
        away = variant_files.away(manifest, f"{release.owner}/{repo.name}")
        sums.write(top / repo.name, {name: str(file.sha256) for name, file in away.items() if name in listed})
    sums.write(own := top / release.catalog)
    places = {renamed.name(path): str(inputs.located(path)) for path in lacking + defined.unnamed}
    with contextlib.suppress(OSError):  # Without these notes, `reproduce` asks for --input and --trust here too.
        files.write_text(inputs_note(own), json.dumps(places))
        files.write_text(authorship_note(own), "")
    return release.model_copy(update={"warnings": release.warnings + kept})


def _write_repo(manifest: Manifest, settings: Publish, entries: Sequence[Entry], folder: Path) -> Repo:
    folder.mkdir(parents=True)
    model, placed = entries[0].model, {}
    rows = {row.name: row for row in manifest.rows if row.model == model}

    def link(target: Path, name: str) -> str:
        (place := folder / name).parent.mkdir(exist_ok=True)
        place.symlink_to(os.path.relpath(target.absolute(), place.parent))
        return name

    for entry in entries:
        if not (away := file_history.only_copy(rows[entry.name].file)):
            own = variant_files.local_files(manifest, entry, settings)
            placed[entry.name] = [link(path, name) for name, path in own.items()]
        elif away.layout == variant_files.layout(entry, settings):
            placed[entry.name] = list(away.files)
        else:
            raise QuantmillError(
                f"{entry.name} of {model} is only in {away.repository}, and not as the release would have it; "
                "set `publish.upload: true` and use `quantmill run`, which moves it"
            )

    made = (spec for spec in manifest.jobs if spec.key.get("model") == model and spec.key.get("variant") in placed)
    used = (job for spec in made if (job := spec.parents.get("imatrix")))
    matrices = {job.step.removesuffix("imatrix") + job.key["corpus"]: job.artifact for job in used}
    imatrices = [
        link(path, hub_names.plain(f"{model}-imatrix-{corpus if len(matrices) > 1 else ''}") + ".gguf")
        for corpus, path in matrices.items()
    ]
    type_lists = {e.name: f"{hub_names.stem(e)}.types.txt" for e in entries if e.tuning and e.tuning.type_list}
    for entry in (entry for entry in entries if entry.name in type_lists):
        files.copy(Path(str(entry.tuning and entry.tuning.type_list)), folder / type_lists[entry.name])
    front_matter, licences = origin.read(manifest, model)
    added = extras.added(settings)
    own_names = {name for some in (*placed.values(), imatrices, type_lists.values()) for name in some}
    if taken := next((name for name in added if name in own_names), None):
        raise QuantmillError(f"publish.files: {folder.name} has a {taken} of its own; rename yours")
    for name, path in (licences | added).items():
        files.copy(path, folder / name)
    return Repo(
        name=folder.name,
        model=model,
        method=entries[0].method,
        files=placed,
        imatrices=imatrices,
        projectors=[link(Path(each.path), hub_names.projector(model, each.type)) for each in entries[0].projectors],
        type_lists=type_lists,
        licences=list(licences),
        front_matter=front_matter,
        prompt_format=prompt_format.example(manifest, model),
    )


def _write_catalog(
    manifest: Manifest, release: Release, renamed: portable.Portable, defined: definitions.Definitions, folder: Path
) -> Catalog:
    """Write the catalog's folder. Its site is rendered from the published records, which proves that they suffice."""
    exported = renamed.export(manifest, folder / RECORDS)
    files.write_text(folder / INDEX, release.model_dump_json(indent=1) + "\n")
    config = definitions.write(defined, manifest, exported.config, folder)
    config["carried"] = CORPORA if release.corpora else None
    files.write_text(folder / CONFIG, yaml.safe_dump(config, sort_keys=False))
    lock.write(paths.lock_for(folder / CONFIG), exported.lock)
    for link in (spec.link for spec in manifest.jobs if spec.step == "corpus"):
        if link.key["corpus"] in release.corpora and link.is_done():
            carried.put(folder / CORPORA, link, renamed)
    for path, name in renamed.speeds.items():
        files.write_text(folder / name, machines.speeds_alone(path, manifest.rows).model_dump_json())
    with contextlib.chdir(folder):
        catalog = exports.write(portable.unpack(Path(RECORDS)), with_files=False, release=release)
        for written in map(Path, paths.CATALOG_FILES):
            written.replace(written.name)
        files.remove(Path(paths.RESULTS))
    return catalog


def _check_no_paths(top: Path) -> None:
    """Refuse a release that shows a local path. Corpora and vocabularies may hold any text."""
    places = (Path.cwd(), Path.home(), files.cache_dir(), Path(constants.HF_HUB_CACHE))
    for path in files.walk(top):
        ours = (
            CORPORA not in path.relative_to(top).parts[1:] and "tokenizer" not in path.name and "vocab" not in path.name
        )
        if ours and path.suffix in (".json", ".jsonl", ".yaml", ".md", ".csv", ".html", ".svg"):
            content = path.read_bytes()
            if place := next((p for p in places if p.name and f"{p}/".encode() in content), None):
                raise QuantmillError(f"{path.relative_to(top)} would show the local path {place}; please report this")
