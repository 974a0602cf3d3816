"""This module uploads one variant during a run, deletes it once the Hub is seen to have it, and fetches it back.

At every step the file is whole on the disk, or a note on the disk names a commit that was seen to have it.
"""

import shutil
from pathlib import Path

import huggingface_hub as hf

from quantmill import files, paths
from quantmill.config.methods import GGUF
from quantmill.config.models import Publish
from quantmill.errors import QuantmillError
from quantmill.formats import gguf_header
from quantmill.records import file_history, hub_names, integrity
from quantmill.records.catalog import Entry
from quantmill.records.file_history import HubCopy
from quantmill.records.jobs import Link, Manifest
from quantmill.records.lock import WEIGHT_SUFFIXES, PinnedFile
from quantmill.release import audience, claims, origin, transfer, variant_files
from quantmill.system import hub, hub_errors, locks


def upload(manifest: Manifest, settings: Publish, entry: Entry, file: Link) -> list[str]:
    """Bring a variant's repository up to date with its file, and return the names that the file has there."""
    repository, layout = f"{settings.owner}/{hub_names.repo(entry, settings)}", variant_files.layout(entry, settings)
    if away := file_history.only_copy(file):
        weights = {name: pinned for name, pinned in away.files.items() if name.endswith(WEIGHT_SUFFIXES)}
        if away.layout == layout and not transfer.lacking(transfer.listing(repository) or {}, weights):
            return list(away.files)
        restore(file)
    local = variant_files.local_files(manifest, entry, settings)
    # The Hub refuses a commit while another is being made in the same repository.
    with locks.acquire(Path(paths.LOCKS) / f"upload-{hub_names.repo(entry, settings)}"):
        _send(manifest, entry.model, repository, local)
        commit = transfer.head(repository)
    theirs = transfer.listing(repository, commit) or {}
    if wrong := next((name for name, path in local.items() if not transfer.has_file(theirs.get(name), path)), None):
        raise QuantmillError(f"{repository} lacks {wrong} or gives it another hash, so it stays on the disk; run again")

    hashes, digests = integrity.hashes(file), files.digests(list(local.values()))
    pinned = {
        name: PinnedFile(bytes=path.stat().st_size, sha256=digest)
        for (name, path), digest in zip(local.items(), digests, strict=True)
    }
    file_history.take(file)
    if entry.format == GGUF and len(local) > 1:  # Shards have other headers than the file that they are joined into.
        with files.staged(_header_of(file, hashes)) as part:
            part.write_bytes(gguf_header.read(file.artifact).to_bytes())
    file_history.note_upload(
        file, HubCopy(repository=repository, commit=commit, files=pinned, layout=layout, hashes=hashes)
    )
    for old in (path for path in file_history.folder(file).glob("*.uploaded") if path != _header_of(file, hashes)):
        old.unlink()
    if settings.delete_uploaded:
        if shards := variant_files.shard_folder(entry, settings):
            files.discard(shards)
        files.discard(file.artifact)
    return list(local)


def _send(manifest: Manifest, model: str, repository: str, local: dict[str, Path]) -> None:
    """Commit a variant with its source's licence. A gated repository approves nobody until its card has the terms."""
    front_matter, licences = origin.read(manifest, model)
    gate, theirs = origin.gating(manifest, model, front_matter), transfer.listing(repository)
    visibility = audience.visibility(manifest, repository, model, exists=theirs is not None)
    with hub_errors.publishing(repository):
        needs_gate = bool(gate) and (theirs is None or not hub.gating(repository))
    added = {name: path for name, path in local.items() if not transfer.has_file((theirs or {}).get(name), path)}
    added = {name: path for name, path in licences.items() if name not in (theirs or ())} | added
    claims.note(repository, added, awaits_card=needs_gate or None)
    transfer.apply(
        transfer.RepoChange(repository, theirs is None, added, 0, "manual" if needs_gate else False, visibility)
    )


def _header_of(file: Link, hashes: dict[str, str]) -> Path:
    return file_history.folder(file) / f"{next(iter(hashes.values()))[:16]}.uploaded"


def restore(file: Link) -> list[str]:
    """Fetch a file back from the commit that it was uploaded in. Its shards take room one at a time."""
    if not (away := file_history.only_copy(file)):
        return []
    anew = f"run again, or delete {file_history.folder(file)} to make the file anew"
    files.sweep(file.artifact)
    with files.staged(file.artifact) as part, files.scratch(file.artifact) as scratch:
        is_split = file.kind.format == GGUF and len(away.files) > 1
        if is_split:
            shutil.copyfile(_header_of(file, away.hashes), part)
        for name in away.files:
            try:
                with hub_errors.fetching(away.repository, away.commit):
                    got = hub.retried(
                        hf.hf_hub_download, away.repository, name, revision=away.commit, local_dir=scratch
                    )
            except QuantmillError as error:
                raise QuantmillError(f"cannot fetch {name} back ({error}); {anew}") from error
            if is_split:
                with part.open("ab") as joined:
                    gguf_header.append_data(Path(got), joined)
                Path(got).unlink()
            else:
                (target := part if file.kind.format == GGUF else part / name).parent.mkdir(parents=True, exist_ok=True)
                Path(got).replace(target)
        for name, digest in away.hashes.items():
            if files.sha256(part / Path(name).relative_to(file.artifact)) != digest:
                raise QuantmillError(f"{name} came back from {away.repository} with another hash; {anew}")
    for name, digest in away.hashes.items():
        files.remember(Path(name), digest)
    return list(away.files)
