"""This module tracks a variant's file after its job ran: the headers that it was given, and its copy on the Hub.

Each note is written before the step that it describes, so a job that is killed leaves a file that is accounted for.
"""

from collections.abc import Mapping
from pathlib import Path

from quantmill import files, paths
from quantmill.records import stored_json
from quantmill.records.jobs import Link, Record
from quantmill.records.lock import PinnedFile
from quantmill.schema import Strict, fingerprint

FORMAT_VERSION = 1
ABSENT = ""  # Among the versions of a folder's file, this stands for its absence.
FIRST_HEADER = "original.header"  # This file has the header that a GGUF was made with.

_STATE = "custody.json"


class HubCopy(Strict):
    repository: str
    commit: str
    files: dict[str, PinnedFile]  # These are keyed by their names in the repository.
    layout: str  # This is a hash of the file, and of all that decides those names.
    hashes: dict[str, str]  # The copy stands for these local files.


class Custody(Strict):
    format_version: int = FORMAT_VERSION
    made: str  # This is a hash of the record of the job that made the file.
    versions: dict[str, list[str]] = {}  # An edit of its header gave each path these hashes.
    uploaded: HubCopy | None = None


def folder(job: Link) -> Path:
    """Return the folder with the notes on a job's file, and with the headers that it once had."""
    return Path(paths.CUSTODY.format(**job.key))


def of(job: Link) -> Custody:
    """Return the notes on the file that a job made. Those on an earlier file of that name do not count."""
    if not job.is_variant:
        return Custody(made="")
    path = folder(job) / _STATE
    if not path.exists():
        return Custody(made="")
    found = stored_json.load(Custody, path, "delete it to make that file anew")
    return found if found.made == _made(job, job.stored()) else Custody(made="")


def _made(job: Link, record: Record | None) -> str:
    return fingerprint([job.fingerprint, record and record.digest])


def hand_over(earlier: Link, job: Link, record: Record) -> None:
    """Make the notes on an earlier job's file count for `job`, which is about to get `record` for that same file."""
    known = of(earlier)
    if known.made:
        _save(job, known.model_copy(update={"made": _made(job, record)}))


def take(job: Link) -> Custody:
    """Return the notes on a job's file, and start them afresh if they are about another file."""
    if not of(job).made:
        files.remove(folder(job))
        _save(job, Custody(made=_made(job, job.stored())))
    return of(job)


def note_versions(job: Link, hashes: Mapping[str, str]) -> None:
    known = take(job)
    added = {name: sorted({*known.versions.get(name, ()), digest}) for name, digest in hashes.items()}
    _save(job, known.model_copy(update={"versions": known.versions | added}))


def note_upload(job: Link, uploaded: HubCopy) -> None:
    _save(job, take(job).model_copy(update={"uploaded": uploaded}))


def _save(job: Link, custody: Custody) -> None:
    files.write_text(folder(job) / _STATE, custody.model_dump_json(indent=1) + "\n", durable=True)


def only_copy(job: Link) -> HubCopy | None:
    """Return the copy on the Hub of a file that is no longer on the disk."""
    return None if not job.kind.format or job.artifact.exists() else of(job).uploaded
