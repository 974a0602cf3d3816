"""Bringing the Hub's repositories in line with a release."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from quantmill import paths, text
from quantmill.errors import QuantmillError, one_line
from quantmill.plan import staleness
from quantmill.records.jobs import Manifest
from quantmill.records.lock import WEIGHT_SUFFIXES
from quantmill.records.release import SUMS, Release
from quantmill.release import sums
from quantmill.system import hub


@dataclass
class _Change:
    repo: str
    folder: Path
    is_new: bool
    added: list[str]
    deleted: list[str]
    unchanged: int

    def describe(self) -> str:
        lines = [f"{self.repo}{' (new)' * self.is_new}: {self.unchanged} files unchanged"]
        lines += [f"  upload {name} ({text.size((self.folder / name).stat().st_size)})" for name in self.added]
        return "\n".join(lines + [f"  delete {name}" for name in self.deleted])


def publish(manifest: Manifest, *, confirmed: bool) -> None:
    if (last := manifest.jobs[-1]).step != "release":
        raise QuantmillError("the config asks for no release; add `publish: {owner: NAME}`, then use `quantmill run`")
    if due := (found := staleness.assess(manifest)).due:
        first = due[0].link.title + "".join(f" ({damage})" for _, damage in found.damaged[:1])
        raise QuantmillError(
            f"the catalog is incomplete: {len(due)} jobs are due, the first being {first}; "
            "use `quantmill run`, and mend or remove what fails"
        )
    release = last.link.load(Release)
    if confirmed and not hf.get_token():
        raise QuantmillError("uploading needs a token that may write; use `hf auth login`, or set HF_TOKEN")
    # The catalog goes last, as it points to the others.
    changes = [_compare(release, name) for name in (*(repo.name for repo in release.repos), release.catalog)]
    print("\n".join(change.describe() for change in changes))
    print(f"New repositories on {constants.ENDPOINT} are {'private' if release.private else 'public'}.")
    if release.corpora:
        print(f"The text of {', '.join(release.corpora)} is included; `publish.withhold` leaves a corpus out.")
    for warning in release.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if not confirmed:
        print("Nothing was uploaded. To do so, add --yes.")
        return
    for change in changes:
        _apply(change, private=release.private)
    print(f"The catalog is at {constants.ENDPOINT}/{changes[-1].repo}")


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except QuantmillError:
        raise
    except Exception as error:  # the client lets those of its HTTP library through
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise QuantmillError(f"the Hub refuses this token for {repo}; use one that may write there") from error
        # An upload's address is signed, and so is a secret too.
        reason = " ".join(word.partition("?")[0] for word in one_line(error).split())
        if token := hf.get_token():
            reason = reason.replace(token, "***")
        raise QuantmillError(f"cannot publish {repo} ({reason}); run the same command to go on from there") from error


def _compare(release: Release, name: str) -> _Change:
    repo, folder = f"{release.owner}/{name}", Path(paths.RELEASE) / name
    ours = sums.verified(folder, f"delete {paths.RELEASE} and use `quantmill run`")
    with _explained(repo):
        try:
            tree = hub.retried(lambda: list(hf.list_repo_tree(repo, recursive=True)))
        except errors.RepositoryNotFoundError:
            return _Change(repo, folder, True, list(ours), [], 0)
        theirs = {entry.path: entry for entry in tree if isinstance(entry, hf.RepoFile)}
        # Only what an earlier release put there is deleted.
        earlier = sums.read(Path(hub.retried(hf.hf_hub_download, repo, SUMS))) if SUMS in theirs else {}

    def is_there(name: str) -> bool:
        if (entry := theirs.get(name)) is None or entry.size != (folder / name).stat().st_size:
            return False
        if entry.lfs:
            return entry.lfs.sha256 == ours[name]
        return entry.blob_id == hashlib.sha1(b"blob %d\0" % entry.size + (folder / name).read_bytes()).hexdigest()

    added = [name for name in ours if not is_there(name)]
    deleted = [name for name in earlier if name in theirs and name not in ours]
    return _Change(repo, folder, False, added, deleted, len(ours) - len(added))


def _apply(change: _Change, *, private: bool) -> None:
    """Each file of weights is a commit, so an interrupted upload keeps them. The card comes once they are all there."""
    weights = [name for name in change.added if name.endswith(WEIGHT_SUFFIXES)]
    rest = [name for name in change.added if name not in weights]

    def commit(added: list[str], deleted: list[str], message: str) -> None:
        adding = [hf.CommitOperationAdd(name, str(change.folder / name)) for name in added]
        hf.create_commit(change.repo, [*adding, *map(hf.CommitOperationDelete, deleted)], commit_message=message)

    with _explained(change.repo):
        if change.is_new:
            hub.retried(hf.create_repo, change.repo, private=private, exist_ok=True)
        for name in weights:
            print(f"Uploading {change.repo}/{name}", file=sys.stderr)
            hub.retried(commit, [name], [], f"Upload {name}")
        if rest or change.deleted:
            hub.retried(commit, rest, change.deleted, "Update the release")
