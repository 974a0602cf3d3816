"""The migration carries over the results of an earlier quantmill that are still right.

A step's version is part of its jobs' fingerprints, and so of all that follow from them. For each job of the plan, the
migration works out the fingerprint that it had under the earlier versions. If that job's record is there, and no change
affects it or an ancestor, the record gets the new fingerprint. The earlier record is kept, so the migration can go on
after a crash, and can take up a variant that returns to the config later.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantmill import files, paths
from quantmill.config.gguf_types import IGNORES_IMATRIX
from quantmill.errors import QuantmillError
from quantmill.plan import changes, kept_models
from quantmill.records import file_history, integrity
from quantmill.records.jobs import FORMAT_VERSION, Link, Manifest, Record, Spec
from quantmill.records.release import INDEX, SUMS, Release
from quantmill.release import claims, folder_update, sums
from quantmill.schema import fingerprint
from quantmill.system import locks

_ADOPTED_HASHES = paths.RESULTS + "/.hashes/{fingerprint}.json"


class _Move(NamedTuple):
    spec: Spec
    earlier: Link
    record: Record  # This is the earlier job's.


def migrate(manifest: Manifest) -> bool:
    """Give the results that are still right the fingerprints of this plan, and say whether there were any."""
    if not Path(paths.MANIFEST).parent.is_dir():
        return False
    last = kept_models.last_plan()
    planned = {spec.link.record: spec for spec in last.jobs} if last else {}
    versions = {spec.step: spec.version for spec in planned.values()}
    moves = _moves(manifest, planned, changes.first_version_of)
    if any(version != changes.version_of(step) for step, version in versions.items()):
        since_last_run = _moves(manifest, planned, lambda step: versions.get(step, changes.version_of(step)))
        moves = itertools.chain(moves, since_last_run)
    first = next(moves, None)
    if first is None:
        return False
    try:
        with locks.directory():
            _note_first_release()
            for move in itertools.chain([first], moves):
                _carry_over(move)
            if last:
                _point_at_records(last, manifest)
    except OSError as error:
        raise QuantmillError(
            f"{paths.RESULTS}/ is from an earlier quantmill, and its records cannot be brought up to date "
            f"({error.strerror}); make it writable and give it room, or work in a copy"
        ) from error
    return True


def _moves(manifest: Manifest, planned: Mapping[str, Spec], version_of: Callable[[str], int]) -> Iterator[_Move]:
    """Find the records that are still right, among those that the steps left when they had these versions.

    Each must be carried over before the next is asked for, since a recheck may read the records of a job's parents.
    """
    earlier: dict[str, Link] = {}  # This has what each job that nothing affects was, by its present fingerprint.
    for spec in manifest.jobs:
        own = {role: parent for role, parent in spec.parents.items() if spec.kind.share or not parent.kind.share}
        if spec.kind.after_all or any(parent.fingerprint not in earlier for parent in own.values()):
            continue
        parents = {role: earlier[parent.fingerprint] for role, parent in own.items()}
        parents |= _ignored_matrix(spec, planned.get(spec.link.record))
        version = version_of(spec.step)
        link = Spec(
            step=spec.step, version=version, key=spec.key, settings=spec.settings, parents=parents, header=spec.header
        ).link
        record = link.stored()
        kept = _kept_record(link) if record is None else None
        if kept:  # It was carried over before. If it has run again since, what was made from it is no longer right.
            now = spec.link.stored()
            is_right = now is None or not spec.link.is_lasting or now.result == kept.result
        elif record is None:
            is_right = not changes.since(version, spec)
        elif link == spec.link and record.format_version == FORMAT_VERSION:
            is_right = True
        else:
            affecting = changes.affecting(manifest, spec, record)
            is_right = _follows(record, parents) and not any(change.is_fault for change in affecting)
            if is_right:
                yield _Move(spec, link, record)
        if is_right:
            earlier[spec.link.fingerprint] = link


def _ignored_matrix(spec: Spec, planned: Spec | None) -> dict[str, Link]:
    """Return the importance matrix that a stock file was once made with, although its type does not read one."""
    is_static = spec.step == "stock" and spec.settings["type"] in IGNORES_IMATRIX and "rules" not in spec.settings
    if is_static and planned and "imatrix" in planned.parents and "imatrix" not in spec.parents:
        return {"imatrix": planned.parents["imatrix"]}
    return {}


def _kept_record(job: Link) -> Record | None:
    """Return the record that a job had before it was carried over."""
    with suppress(FileNotFoundError, ValueError):
        return Record.model_validate_json(Path(paths.EARLIER_RECORD.format(fingerprint=job.fingerprint)).read_bytes())
    return None


def _follows(record: Record, parents: Mapping[str, Link]) -> bool:
    """Say whether an earlier job ran on its parents' results. The first release's records have no checksums."""
    made_from = [_kept_record(parent) or parent.stored() for parent in parents.values() if parent.is_lasting]
    if record.checksum is None:
        return not any(parent and parent.checksum for parent in made_from)
    return record.follows_from(made_from)


def _carry_over(move: _Move) -> None:
    """Rewrite a job's record, after those of its parents. The record itself changes last, in case of a crash."""
    spec, earlier, record = move
    carried = Record(
        fingerprint=spec.link.fingerprint,
        result=record.result,
        version=spec.version,
        files=_first_hashes(earlier, record) if record.files is None else record.files,
        inputs=Record.inputs_digest(parent.stored() for parent in spec.parents.values() if parent.is_lasting),
    )
    files.copy(Path(earlier.record), Path(paths.EARLIER_RECORD.format(fingerprint=earlier.fingerprint)))
    file_history.hand_over(earlier, spec.link, carried)
    carried.save(spec.link.record)


def _first_hashes(job: Link, record: Record) -> dict[str, str]:
    """Return the hashes of a job's files for a record of the first release, which lists none.

    They are those that the second release noted, or the one in the result. Other files are taken as they are, unless
    they are empty. A file that does not match gets a hash that it cannot have, so it counts as damaged.
    """
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(Path(_ADOPTED_HASHES.format(fingerprint=job.fingerprint)).read_bytes()))
    stated = record.result.get("sha256")
    if stated and job.artifacts and not job.artifact.is_dir():
        return {str(job.artifact): stated}
    found = integrity.hashes(job)
    if stated and job.kind.format and stated != fingerprint({Path(name).name: sha for name, sha in found.items()}):
        return dict.fromkeys(found, stated) or {str(job.artifact): stated}
    empty = [name for name in found if Path(name) in job.artifacts and not Path(name).stat().st_size]
    return found | dict.fromkeys(empty, "")


def _point_at_records(last: Manifest, manifest: Manifest) -> None:
    """Keep the last plan's rows pointing at their files' records, which tell which models are finished or uploaded."""
    files_now = {row.file.record: row.file for row in manifest.rows}
    rows = [
        row.model_copy(update={"file": files_now.get(row.file.record, row.file)}) if _kept_record(row.file) else row
        for row in last.rows
    ]
    last.model_copy(update={"rows": rows}).save()


def _note_first_release() -> None:
    """Note which files of results/release, and of its repositories, are quantmill's. The first release did not."""
    top = Path(paths.RELEASE)
    index = next(top.glob(f"*/{INDEX}"), None)
    if folder_update.NOTE.exists() or index is None:
        return
    owner, written = Release.load(index.parent).owner, dict[str, list[object]]()
    for listing in top.glob(f"*/{SUMS}"):
        folder, listed = listing.parent.name, sums.read(listing)
        claims.note(f"{owner}/{folder}", digest=files.sha256(listing))
        written |= {f"{folder}/{name}": [digest, folder_update.ANY_LINK] for name, digest in listed.items()}
    files.write_text(folder_update.NOTE, json.dumps(written))
