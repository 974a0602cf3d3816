"""This module brings results/release up to date, and leaves alone whatever a person has changed or put there."""

import json
import os
from contextlib import suppress
from pathlib import Path

from quantmill import files, paths
from quantmill.errors import QuantmillError
from quantmill.records.lock import WEIGHT_SUFFIXES
from quantmill.records.release import SUMS

NOTE = Path(paths.RELEASE) / ".written.json"
ANY_LINK = "link"


def merge(fresh: Path) -> list[str]:
    """Move a newly written release into place, and return a warning for each file that is kept as it was edited."""
    top, written = Path(paths.RELEASE), _written()
    new = {str(path.relative_to(fresh)): _marks(path) for path in files.walk(fresh)}

    def is_ours(name: str) -> bool:
        path, known = top / name, written.get(name, ())
        return not os.path.lexists(path) or _marks(path)[0] in known or (path.is_symlink() and ANY_LINK in known)

    kept = [name for name in new if not is_ours(name) and _marks(top / name)[0] not in new[name]]
    if weights := next((name for name in kept if name.endswith(WEIGHT_SUFFIXES)), None):
        raise QuantmillError(f"{top / weights} is not the file that the catalog measured; move it out of {top}")
    dropped = [name for name in written if name not in new and is_ours(name)]
    # Both old and new count as ours until every file is moved, in case the job is killed.
    files.write_text(NOTE, json.dumps({name: [*written.get(name, ()), *new.get(name, ())] for name in written | new}))
    files.remove(Path(paths.GENERATED))
    for name in new:
        target = (Path(paths.GENERATED) if name in kept else top) / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (fresh / name).replace(target)
    in_use = {Path(name).parts[0] for name in new}
    dropped += {f"{Path(name).parts[0]}/{SUMS}" for name in written if Path(name).parts[0] not in in_use}
    for name in dropped:
        (top / name).unlink(missing_ok=True)
        with suppress(OSError):  # A folder stays while it holds anything.
            os.removedirs((top / name).parent)
    files.write_text(NOTE, json.dumps(new))
    return [
        f"{top / name} was edited, so it stays as it is and may be out of date; {Path(paths.GENERATED) / name} is the "
        "one that quantmill would write, and takes its place once you delete yours"
        for name in kept
    ]


def _marks(path: Path) -> list[str]:
    """Return what identifies a file. A link is known by its target, and also by its content in case it is copied."""
    target = [f"-> {path.readlink()}"] if path.is_symlink() else []
    return target + files.digests([path] if path.is_file() else []) or [""]


def _written() -> dict[str, list[str]]:
    """Return the marks of the files that quantmill wrote."""
    try:
        return dict(json.loads(NOTE.read_bytes())) if NOTE.exists() else {}
    except ValueError as error:
        raise QuantmillError(
            f"{NOTE} is damaged; save your own files in {paths.RELEASE}, and delete that folder"
        ) from error
