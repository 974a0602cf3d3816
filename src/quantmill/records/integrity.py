"""This module checks that the files of a job still have the hashes that its record gives."""

from pathlib import Path

from quantmill import files
from quantmill.records import file_history
from quantmill.records.jobs import Link, Record


def files_of(job: Link) -> list[Path]:
    """List the job's files, with those inside its folders."""
    found = (files.walk(path) if path.is_dir() else [path] for path in job.artifacts if path.exists())
    return [path for group in found for path in group]


def hashes(job: Link) -> dict[str, str]:
    found = files_of(job)
    return dict(zip(map(str, found), files.digests(found), strict=True))


def current_hashes(job: Link) -> dict[str, str]:
    """Return the hashes that the job's files have now, on the disk or else on the Hub."""
    return away.hashes if (away := file_history.only_copy(job)) else hashes(job)


def changed_file(job: Link, record: Record | None) -> str | None:
    """Say which of the job's files is not as the job wrote it, if any."""
    if not (record and job.artifacts):
        return None
    recorded, found = record.files or {}, hashes(job)
    edited = file_history.of(job).versions
    for name in (name for name in recorded | found if recorded.get(name) != found.get(name)):
        if found.get(name, file_history.ABSENT) in edited.get(name, ()):
            continue
        what = "is missing" if name not in found else "has changed" if name in recorded else "was added"
        return f"{name} {what} since its job ran"
    return None
