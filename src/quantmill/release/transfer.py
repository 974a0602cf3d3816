"""This module compares local files with a repository on the Hub, and commits those that it lacks."""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import huggingface_hub as hf
from huggingface_hub import errors

from quantmill import files, text
from quantmill.errors import QuantmillError
from quantmill.records.lock import WEIGHT_SUFFIXES, PinnedFile
from quantmill.system import hub, hub_errors

Gate = Literal["auto", "manual", False]
Visibility = Literal["public", "private", "made private"]  # The last is that of a repository that is public so far.

_FILES_PER_COMMIT = 50  # The Hub limits the commits of an hour, and advises 50 to 100 files in each.


@dataclass
class RepoChange:
    repo: str
    is_new: bool
    added: dict[str, Path]  # These are keyed by their names in the repository.
    unchanged: int
    gate: Gate  # This is the approval to turn on. False leaves the setting alone.
    visibility: Visibility
    deleted: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def describe(self) -> str:
        title = f"{self.repo} (new)" if self.is_new else self.repo
        lines = [f"{title}: {self.unchanged} files unchanged"]
        lines.append("  make it private first" if self.visibility == "made private" else f"  it is {self.visibility}")
        if self.gate:
            approval = "automatic" if self.gate == "auto" else "manual"
            lines.append(f"  gate it with {approval} approval, as its source has terms to accept")
        lines += [f"  upload {name} ({text.size(path.stat().st_size)})" for name, path in self.added.items()]
        return "\n".join(lines + [f"  delete {name}" for name in self.deleted])


def require_token() -> None:
    if not hf.get_token():
        raise QuantmillError("uploading needs a token that may write; use `hf auth login`, or set HF_TOKEN")


def is_hidden(repo: str, kind: str = "model") -> bool:
    """Say whether a repository that exists is private, by asking for it as a stranger would."""
    try:
        return bool(hub.retried(hf.repo_info, repo, repo_type=kind, token=False).private)
    except errors.RepositoryNotFoundError:
        return True


def listing(repo: str, commit: str | None = None) -> dict[str, hf.RepoFile] | None:
    """Return the files of a repository by name, or None if there is no such repository."""
    with hub_errors.publishing(repo):
        try:
            return hub.tree(repo, commit)
        except errors.RepositoryNotFoundError:
            return None


def head(repo: str) -> str:
    with hub_errors.publishing(repo):
        return hub.model_commit(repo)


def fetch(repo: str, name: str) -> Path:
    with hub_errors.publishing(repo):
        return Path(hub.retried(hf.hf_hub_download, repo, name))


def has_file(entry: hf.RepoFile | None, path: Path) -> bool:
    """Say whether an entry of the Hub's listing has the hash of a local file."""
    if entry is None or entry.size != path.stat().st_size:
        return False
    if entry.lfs:
        return [entry.lfs.sha256] == files.digests([path])
    return entry.blob_id == hashlib.sha1(b"blob %d\0" % entry.size + path.read_bytes()).hexdigest()


def lacking(theirs: Mapping[str, hf.RepoFile], uploaded: Mapping[str, PinnedFile]) -> list[str]:
    """List the uploaded files that a repository no longer has. The Hub gives the SHA-256 of large files only."""

    def is_there(entry: hf.RepoFile | None, file: PinnedFile) -> bool:
        return entry is not None and entry.size == file.bytes and (not entry.lfs or entry.lfs.sha256 == file.sha256)

    return [name for name, file in uploaded.items() if not is_there(theirs.get(name), file)]


def apply(change: RepoChange) -> None:
    """Hide and gate the repository as needed, upload the weights, and commit the card once they are all there."""
    weights = [name for name in change.added if name.endswith(WEIGHT_SUFFIXES)]
    with hub_errors.publishing(change.repo):
        if change.is_new:
            hub.retried(hf.create_repo, change.repo, private=change.visibility != "public", exist_ok=True)
        if change.visibility == "made private":
            hub.retried(hf.update_repo_settings, change.repo, private=True)
        if change.gate:  # The terms are in the card, so nobody is approved automatically before it is there.
            hub.retried(hf.update_repo_settings, change.repo, gated="manual")
        for start in range(0, len(weights), _FILES_PER_COMMIT):
            _commit_weights(change, weights[start : start + _FILES_PER_COMMIT])
        rest = (name for name in change.added if name not in weights)
        operations: list[hf.CommitOperation] = [hf.CommitOperationAdd(name, str(change.added[name])) for name in rest]
        operations += map(hf.CommitOperationDelete, change.deleted)
        if operations:
            hub.retried(lambda: hf.create_commit(change.repo, operations, commit_message="Update the release"))
        if change.gate == "auto":
            hub.retried(hf.update_repo_settings, change.repo, gated="auto")


def _commit_weights(change: RepoChange, names: list[str]) -> None:
    """Upload files one by one and commit them together. If an upload fails, those before it are still committed."""
    arrived = []
    try:
        for name in names:
            print(f"Uploading {change.repo}/{name}", file=sys.stderr)
            addition = hf.CommitOperationAdd(name, str(change.added[name]))
            hub.retried(hf.preupload_lfs_files, change.repo, [addition])
            arrived.append(addition)
    finally:
        if arrived:
            hub.retried(lambda: hf.create_commit(change.repo, arrived, commit_message="Upload weights"))
