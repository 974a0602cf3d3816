"""This module notes what a project has put in each repository, and refuses one that holds another project's release."""

from collections.abc import Iterable
from pathlib import Path

from quantmill import files, paths
from quantmill.catalog import collect
from quantmill.errors import QuantmillError
from quantmill.records import hub_names, stored_json
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest
from quantmill.records.lock import WEIGHT_SUFFIXES
from quantmill.records.release import SUMS
from quantmill.release import audience, sums, transfer
from quantmill.schema import Strict


class Claim(Strict):
    format_version: int = 1
    names: list[str] = []  # The project has uploaded these files.
    sums: list[str] = []  # These are the hashes of the SHA256SUMS that it has uploaded or taken over.
    awaits_card: bool = False  # It has set the approval to manual until the card with the terms is there.


def of(repository: str) -> Claim:
    path = Path(paths.CLAIM.format(repository=repository))
    return stored_json.load(Claim, path, "delete it") if path.exists() else Claim()


def note(
    repository: str, added: Iterable[str] = (), digest: str | None = None, *, awaits_card: bool | None = None
) -> None:
    """Add to the notes on a repository. This comes before the upload, which may be interrupted."""
    known = of(repository)
    claim = Claim(
        names=sorted({*known.names, *added}),
        sums=sorted({*known.sums, *filter(None, [digest])}),
        awaits_card=known.awaits_card if awaits_card is None else awaits_card,
    )
    files.write_text(Path(paths.CLAIM.format(repository=repository)), claim.model_dump_json(indent=1) + "\n")


def check(manifest: Manifest, *, take_over: bool = False) -> None:
    """Refuse to publish over a release that this project did not make, unless it has all the same files.

    A public repository is refused too, if a private source's files would go there.
    """
    settings, entries = manifest.publish, collect.collect(manifest).variants
    assert settings
    catalog, hashes = f"{settings.owner}/{settings.catalog}", {entry.sha256 for entry in entries}
    models = audience.repositories(manifest)
    listed: set[str] = set()  # The project's catalog on the Hub has these repositories.
    for repository in dict.fromkeys([catalog, *models]):
        there = transfer.listing(repository)
        if there is None:
            continue
        audience.visibility(manifest, repository, models[repository], exists=True)
        if SUMS not in there:
            continue
        digest = files.sha256(theirs := transfer.fetch(repository, SUMS))
        if repository == catalog:
            rows = Catalog.load(transfer.fetch(catalog, Path(paths.CATALOG_JSON).name)).variants
            rows = [row for row in rows if hub_names.is_released(row) and row.sha256]
            listed = {
                row.published.repository if row.published else f"{settings.owner}/{hub_names.repo(row, settings)}"
                for row in rows
            }
            other = [f"{row.name} of {row.model}" for row in rows if row.sha256 not in hashes]
        else:
            weights = ((name, sha) for name, sha in sums.read(theirs).items() if name.endswith(WEIGHT_SUFFIXES))
            other = [name for name, sha in weights if sha not in hashes and repository not in listed]
        if take_over:
            note(repository, digest=digest)
        elif other and digest not in of(repository).sums:
            key = "catalog" if repository == catalog else "repositories"
            raise QuantmillError(
                f"{repository} holds a release that this folder did not publish, with {other[0]}; give this project "
                f"another name in `publish.{key}`, or use `quantmill publish --take-over` to replace that release"
            )
