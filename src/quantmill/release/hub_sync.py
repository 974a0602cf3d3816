"""This module brings the Hub's repositories in line with a release."""

import sys
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants

from quantmill import files, paths, text
from quantmill.catalog import exports
from quantmill.errors import QuantmillError
from quantmill.plan import staleness
from quantmill.records.jobs import Manifest
from quantmill.records.release import CARD, CORPORA, DEFINITIONS, SUMS, Release, Sent
from quantmill.release import audience, claims, folders, origin, sums, transfer, variant_files
from quantmill.system import hub, hub_errors


def publish(manifest: Manifest, *, confirmed: bool, take_over: bool = False) -> None:
    """Do what `quantmill publish` does."""
    if not manifest.publish:
        raise QuantmillError("the config asks for no release; add `publish: {owner: NAME}`, then use `quantmill run`")
    if confirmed or take_over:
        transfer.require_token()
    if take_over:
        claims.check(manifest, take_over=True)
        print("This project may now replace what its repositories hold.")
        if not confirmed:
            return
    release = settled(manifest)
    changes = _changes(manifest, release) if hf.get_token() else []
    print("\n".join(change.describe() for change in changes) or _contents(release))
    print(*audience.text_notice(manifest.parsed_config()) if changes else audience.notice(manifest), sep="\n")
    for warning in (*release.warnings, *(warning for change in changes for warning in change.warnings)):
        print(f"warning: {warning}", file=sys.stderr)
    if not confirmed:
        print("Nothing was uploaded. To do so, add --yes.")
        return
    _apply(changes)
    print(f"The catalog is at {constants.ENDPOINT}/{changes[-1].repo}")


def send(manifest: Manifest, release: Release) -> Sent:
    """Upload a release as part of a run. That deletes only text, because the Hub may have a file's only copy."""
    changes = _changes(manifest, release)
    warnings = [warning for change in changes for warning in change.warnings]
    for change in changes:
        if staying := _keep_all_but_text(change):
            warnings.append(
                f"{change.repo} still has {', '.join(staying)}, which left the release; "
                "`quantmill publish --yes` deletes that"
            )
    _apply(changes)
    return Sent(files=[f"{change.repo}/{name}" for change in changes for name in change.added], warnings=warnings)


def _is_text(name: str) -> bool:
    return name.startswith((f"{CORPORA}/", f"{DEFINITIONS}/tasks/"))


def _keep_all_but_text(change: transfer.RepoChange) -> list[str]:
    """Put off a change's deletions, except those of text that is no longer shared, and return the names that stay."""
    staying = [name for name in change.deleted if not _is_text(name)]
    if staying:
        claims.note(change.repo, staying)
    change.deleted = [name for name in change.deleted if _is_text(name)]
    return staying


def settled(manifest: Manifest) -> Release:
    """Return the release, provided that every job has been tried. It is written here if a failure kept its job back."""
    found, job = staleness.assess(manifest), next(spec.link for spec in manifest.jobs if spec.step == "release")
    if untried := [spec for spec in found.untried(manifest) if spec.step not in ("release", "publish")]:
        first = untried[0].link.title + "".join(f" ({damage})" for _, damage in found.damaged[:1])
        raise QuantmillError(
            f"the catalog is incomplete: {len(untried)} jobs are due, the first being {first}; use `quantmill run`"
        )
    if job not in (spec.link for spec in found.due):
        return job.load(Release)
    if any(spec.key for spec in found.due):
        exports.write(manifest)
    release = folders.write(manifest)
    failed = [spec.link.title for spec in found.due if spec.key and spec.link.error()]
    if failed and not release.repos:
        raise QuantmillError(f"the catalog is incomplete, and has no file to publish, as {failed[0]} failed; mend that")
    notes = [f"{title} failed, so the release leaves out what needs it, and deletes no file" for title in failed]
    return release.model_copy(update={"warnings": release.warnings + notes, "complete": not failed})


def _contents(release: Release) -> str:
    lines = ["There is no token, so the Hub is not asked what it has already."]
    for folder in (Path(paths.RELEASE) / name for name in (*(repo.name for repo in release.repos), release.catalog)):
        lines.append(f"{release.owner}/{folder.name}:")
        for name in [*sums.read(folder / SUMS), SUMS]:
            is_here = (folder / name).exists()
            lines.append(
                f"  upload {name} ({text.size((folder / name).stat().st_size)})" if is_here else f"  keep {name}"
            )
    return "\n".join(lines)


def _changes(manifest: Manifest, release: Release) -> list[transfer.RepoChange]:
    claims.check(manifest)
    changes = [
        _compare(manifest, release, repo.name, repo.model, origin.gating(manifest, repo.model, repo.front_matter))
        for repo in release.repos
    ]
    # The catalog goes last, as it points to the others.
    return [*changes, _compare(manifest, release, release.catalog, None, False)]


def _compare(
    manifest: Manifest, release: Release, name: str, model: str | None, gate: transfer.Gate
) -> transfer.RepoChange:
    repo, folder = f"{release.owner}/{name}", Path(paths.RELEASE) / name
    away = variant_files.away(manifest, repo)
    ours = sums.verified(folder, "use `quantmill run`", [name for name in away if not (folder / name).exists()])
    theirs, claim = transfer.listing(repo), claims.of(repo)
    local = {name: folder / name for name in ours if (folder / name).exists()}
    if lost := transfer.lacking(theirs or {}, {name: away[name] for name in ours if name not in local}):
        raise QuantmillError(
            f"{repo} no longer has {lost[0]}, which was deleted from the disk; set `publish.upload: true` and use "
            "`quantmill run --forcerun upload`, which fetches it from the repository's history"
        )
    visibility = audience.visibility(manifest, repo, model, exists=theirs is not None)
    if theirs is None:
        return transfer.RepoChange(repo, True, local, 0, gate, visibility)
    with hub_errors.publishing(repo):
        if gate and hub.gating(repo) and not claim.awaits_card:  # The owner may have chosen the kind of approval.
            gate = False
    added = {name: path for name, path in local.items() if not transfer.has_file(theirs.get(name), path)}
    # Only what an earlier release put there is deleted.
    earlier = sums.read(transfer.fetch(repo, SUMS)) if SUMS in theirs else {}
    deleted = [name for name in dict.fromkeys([*earlier, *claim.names]) if name in theirs and name not in ours]
    change = transfer.RepoChange(repo, False, added, len(ours) - len(added), gate, visibility, deleted)
    if not release.complete:
        _keep_all_but_text(change)
    if withdrawn := [name for name in deleted if _is_text(name)]:
        change.warnings.append(
            f"deleting {', '.join(withdrawn)} from {repo} leaves that text in the repository's history, where its "
            "readers can still fetch it; to be rid of it, delete the repository on the Hub and publish again"
        )
    if visibility == "made private":
        change.warnings.append(f"{repo} was public, so others may have copies of all that is in it and in its history")
    if (
        CARD in added
        and CARD in theirs
        and CARD in earlier
        and files.sha256(transfer.fetch(repo, CARD)) != earlier[CARD]
    ):
        change.warnings.append(
            f"the card of {repo} was edited on the Hub, so it stays as it is and may be out of date; delete it there "
            f"to have {added.pop(CARD)} uploaded"
        )
    return change


def _apply(changes: list[transfer.RepoChange]) -> None:
    for change in changes:
        own = Path(paths.RELEASE) / change.repo.partition("/")[2] / SUMS
        claims.note(change.repo, change.added, files.sha256(own))
        transfer.apply(change)
        claims.note(change.repo, awaits_card=False)
