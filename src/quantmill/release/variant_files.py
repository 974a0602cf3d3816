"""This module says which files stand for a variant in its repository, and splits a large GGUF into shards for that."""

from pathlib import Path

from quantmill import files, paths
from quantmill.config.methods import GGUF
from quantmill.config.models import Publish
from quantmill.config.sizes import parse_bytes
from quantmill.records import file_history, hub_names
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Manifest
from quantmill.records.lock import PinnedFile
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import tools
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.schema import fingerprint


def layout(entry: Entry, settings: Publish) -> str:
    """Return a hash of a variant's file, and of all that decides its names on the Hub."""
    split_at = shard_folder(entry, settings)
    return fingerprint(
        [entry.sha256, settings.owner, hub_names.repo(entry, settings), hub_names.stem(entry), str(split_at)]
    )


def shard_folder(entry: Entry, settings: Publish) -> Path | None:
    """Return the folder that keeps a large GGUF's shards for the next release of the same file."""
    most_bytes = parse_bytes(settings.shard_size)
    is_large = entry.format == GGUF and (entry.bytes or 0) > most_bytes
    return Path(paths.SHARDS) / f"{str(entry.sha256)[:16]}-{most_bytes}" if is_large else None


def local_files(manifest: Manifest, entry: Entry, settings: Publish) -> dict[str, Path]:
    """Return the files of a variant that is on the disk, by their names in its repository."""
    path, stem = Path(str(entry.path)), hub_names.stem(entry)
    if entry.format != GGUF:
        return {str(file.relative_to(path)): file for file in files.walk(path)}
    if folder := shard_folder(entry, settings):
        if not folder.exists():
            files.sweep(folder)
            with files.staged(folder) as part:
                part.mkdir()
                tools.split(engine_of(manifest, entry.model), path, part / "shard", parse_bytes(settings.shard_size))
        if len(shards := sorted(folder.iterdir())) > 1:
            return {stem + shard.name.removeprefix("shard"): shard for shard in shards}
    return {f"{stem}.gguf": path}


def engine_of(manifest: Manifest, model: str) -> Engine:
    return Engine(manifest.engine_job(model).link.load(EngineResult).request, 1)


def away(manifest: Manifest, repository: str) -> dict[str, PinnedFile]:
    """Return the files of a repository that were deleted from the disk after they were uploaded."""
    copies = filter(None, (file_history.only_copy(row.file) for row in manifest.rows))
    return {name: file for copy in copies if copy.repository == repository for name, file in copy.files.items()}


def drop_unused_shards(used: set[Path | None]) -> None:
    for folder in (path for path in Path(paths.SHARDS).glob("*") if path not in used):
        files.discard(folder)
