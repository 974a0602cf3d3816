"""This module keeps finished models as they are when their source or the config's engine moves on."""

import json
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.model import revisions
from quantmill.records import file_history
from quantmill.records.jobs import Manifest
from quantmill.records.lock import EngineRequest, Kept, ModelPin, Revision, RevisionHashes
from quantmill.records.results import WeightsResult
from quantmill.records.steps import job_kinds


def last_plan() -> Manifest | None:
    """Return the plan of the last run. A run writes a damaged one again, so that counts as none."""
    with suppress(QuantmillError):
        return Manifest.load() if Path(paths.MANIFEST).exists() else None
    return None


def engines(
    models: Collection[str], wanted: EngineRequest, held: Mapping[str, EngineRequest], last: Manifest | None
) -> dict[str, EngineRequest]:
    """Return the engine of each model that does not simply follow the config's.

    An engine that changes while some model has no file yet is taken to be for that model, so the others stay. If every
    model has files, the change can only be meant for them, but one that a run has uploaded still stays. An entry for
    the config's own engine says that the user has moved the model, and it lasts until a run has started on that.
    """
    rows = [row for row in last.rows if row.variant and row.file.is_done()] if last else []
    made, uploaded = {row.model for row in rows}, {row.model for row in rows if file_history.of(row.file).uploaded}
    before = {name: last.engine_of(name) for name in last.pins} if last else {}
    staying = made if set(models) - made - held.keys() else uploaded
    found = {name: before[name] for name in models if name in staying}
    found |= {name: held[name] for name in models if name in held}
    return {name: own for name, own in found.items() if not (own == wanted == before.get(name, wanted))}


def source(name: str, pin: ModelPin, known: Kept | None) -> Kept | None:
    """Return the earlier revision that a model's files are made from, if `pin` has its weights and its vocabulary."""
    if not (earlier := known or _fetched(name)) or earlier.pin.source != pin.source or pin.provisional:
        return None
    if earlier.pin == pin and not (known and known.revised):
        return known
    if _weights(earlier.pin) != _weights(pin):
        return None
    now = Revision(pin=pin, facets=revisions.facets(pin))
    kept = known or Kept(pin=earlier.pin, facets=earlier.facets or _facets_then(earlier.pin, now))
    if kept.facets.substance != now.facets.substance:
        return None
    return kept if now.facets == (kept.revised or kept).facets else kept.model_copy(update={"revised": now})


def _weights(pin: ModelPin) -> list[object]:
    return [(name, pin.files[name]) for name in pin.weight_files]


def _fetched(name: str) -> WeightsResult | None:
    """Return what the model's last `weights` job fetched, whatever the settings that it ran with."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = Path(job_kinds()["weights"].record.format(model=name))
        return WeightsResult.model_validate(json.loads(record.read_bytes())["result"])
    return None


def _facets_then(pin: ModelPin, now: Revision) -> RevisionHashes:
    """Describe a revision whose record does not. The Hub still has its files, but a folder has only their hashes."""
    if pin.commit:
        return revisions.facets(pin)
    changed = (name for name in pin.files | now.pin.files if pin.files.get(name) != now.pin.files.get(name))
    substance = now.facets.substance * all(map(revisions.is_header_only, changed))
    return RevisionHashes(substance=substance, tokens="", notes="", templates={})


def notes(manifest: Manifest) -> list[str]:
    """Say which models stay on an earlier engine, and how to move them."""
    held = [name for name in manifest.pins if manifest.engine_job(name).link != manifest.jobs[0].link]
    return [
        f"{name} stays on the engine that made it; `quantmill lock --move {shlex.quote(name)}` moves it to the config's"
        for name in held
    ]
