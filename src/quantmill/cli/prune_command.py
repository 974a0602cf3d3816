"""This module implements `quantmill prune`, which deletes intermediates and the files of what has left the config."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from quantmill import files, paths, text
from quantmill.catalog import collect
from quantmill.plan import staleness
from quantmill.records import hub_names
from quantmill.records.jobs import Link, Manifest
from quantmill.records.steps import job_kinds
from quantmill.release import inputs, variant_files


def prune(manifest: Manifest, *, confirmed: bool) -> None:
    config = manifest.parsed_config()
    named = [*inputs.local_paths(config, manifest.lock), *config.catalog.speeds, config.carried]
    sources = [inputs.located(path).resolve() for path in named if path]
    # A source may be the run's own directory or lie in results/, but a folder above results/ holds no intermediates.
    sources = [path for path in sources if not Path(paths.RESULTS).resolve().is_relative_to(path)]
    doomed = [
        path
        for path in dict.fromkeys([*_unneeded(manifest), *_orphans(manifest), *_unused_shards(manifest)])
        if path.exists() or path.is_symlink()
        if not any(s.is_relative_to(place := _place(path)) or place.is_relative_to(s) for s in sources)
    ]
    doomed = [path for path in doomed if not set(path.parents) & set(doomed)]
    sizes = {path: files.size_bytes(path) for path in doomed}
    for path, size_bytes in sizes.items():
        print(f"{text.size(size_bytes):>10}  {path}")
        if confirmed:
            files.remove(path)
    total = text.size(sum(sizes.values()))
    if not sizes:
        print("There is nothing to prune.")
    else:
        print(f"Freed {total}." if confirmed else f"Nothing was deleted. To free these {total}, add --yes.")


def _place(path: Path) -> Path:
    """Return where a path lies. Deleting a link, such as a reference to a GGUF source, leaves its target alone."""
    return path.parent.resolve() / path.name


def _orphans(manifest: Manifest) -> Iterator[Path]:
    """Find the files of jobs that are no longer in the plan, by their records, so that nobody else's file is taken.

    The records are small, and stay. So do the notes on a file that is on the Hub alone, in case it is wanted again.
    """
    planned = {spec.link.record for spec in manifest.jobs}
    in_use = {path for spec in manifest.jobs for path in spec.link.artifacts}
    for kind in (kind for kind in job_kinds().values() if kind.wildcards):
        pattern = re.escape(kind.record).replace(r"\{", "(?P<").replace(r"\}", ">[^/]+)")
        for record in sorted(map(str, Path().glob(kind.record.format(**dict.fromkeys(kind.wildcards, "*"))))):
            if record not in planned and (found := re.fullmatch(pattern, record)):
                job = Link(step=kind.name, key=found.groupdict(), fingerprint="")
                for path in (path for path in job.artifacts if path not in in_use):
                    yield path
                    yield from path.parent.glob(f".{glob.escape(path.name)}.????????????.work")
                if "task" in job.key and "variant" in job.key:
                    yield from _answers(job)


def _unused_shards(manifest: Manifest) -> list[Path]:
    """Find the shards that the release has no use for, as their file has changed or has left it."""
    entries, settings = collect.collect(manifest).variants, manifest.publish
    used = (
        {variant_files.shard_folder(entry, settings) for entry in entries if hub_names.is_released(entry)}
        if settings
        else ()
    )
    return [path for path in sorted(Path(paths.SHARDS).glob("*")) if path not in used]


def _answers(job: Link) -> Iterator[Path]:
    stored = Path(paths.ANSWERS.format(**job.key, owner=""))
    prefix, found = stored.name.removesuffix(".sqlite"), stored.parent.glob("*.sqlite*")
    return (path for path in found if path.name.partition(".sqlite")[0].rpartition(".")[0] + "." == prefix)


def _unneeded(manifest: Manifest) -> Iterator[Path]:
    """Find the intermediates that can go. Those that a due job reads or resumes from must stay."""
    due = staleness.assess(manifest).due
    needed = {link.fingerprint for spec in due for link in (spec.link, *spec.parents.values())}
    for link in (spec.link for spec in manifest.jobs if spec.link.fingerprint not in needed):
        if link.is_intermediate:
            yield from link.artifacts
    waiting = {spec.link.fingerprint for spec in due}
    taken = (spec.link for spec in manifest.jobs if "task" in spec.key and "file" in spec.parents)
    for link in (link for link in taken if link.fingerprint not in waiting):
        yield from _answers(link)
    yield from Path(paths.RESULTS).rglob(".*.????????.part")
