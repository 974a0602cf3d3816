"""This module says how a rebuilt catalog differs from the published one, and which inputs can be the cause."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from quantmill import paths
from quantmill.jobs.measurement import shown_measurements
from quantmill.plan import changes
from quantmill.records.catalog import Catalog, Entry
from quantmill.records.jobs import Manifest

IDENTICAL, WITHIN_ERROR, DIFFERS = "identical bytes", "within error", "differs"
_STANDARD_ERRORS = 2


class Side(NamedTuple):
    catalog: Catalog
    manifest: Manifest
    libraries: Mapping[str, str]


class Verdict(NamedTuple):
    model: str
    name: str
    outcome: str
    differences: list[str]
    changed: list[str]  # These inputs are not the published ones.


def compare(old: Side, new: Side, *, measured: bool = True) -> Iterator[Verdict]:
    """Judge each row that the rebuild has, unless it was published as incomplete. Without `measured`, bytes decide."""
    rebuilt = {(entry.model, entry.name): entry for entry in new.catalog.variants}
    for before in old.catalog.variants:
        if not (after := rebuilt.get((before.model, before.name))) or not before.sha256:
            continue
        if after.status != "ok":
            reason = f"it failed in {after.error}" if after.error else "it was not made"
            yield Verdict(before.model, before.name, DIFFERS, [reason], [])
            continue
        figures, again, same = _figures(before) if measured else {}, _figures(after), _has_same_bytes(before, after)
        differences = [] if same else ["its bytes"]
        beyond = [
            f"{name} is {again[name][0]:.4g}, was {value:.4g}" if name in again else f"{name} is missing"
            for name, (value, error) in figures.items()
            if name not in again or not _agree(value, error, *again[name])
        ]
        # The reference's KLD is 0 whatever it holds, so it proves nothing.
        proven = any(value for value, _ in figures.values())
        if before.method == paths.REFERENCE_NAME and (kept := new.manifest.lock.kept_sources.get(before.model)):
            proven = not kept.pin.commit  # The folder that it was converted from has had another header since.
        outcome = DIFFERS if beyond or not (same or proven) else IDENTICAL if same else WITHIN_ERROR
        inputs, now = _inputs(old, before), _inputs(new, after)
        changed = [name for name in (inputs | now if measured else now) if inputs.get(name) != now.get(name)]
        yield Verdict(before.model, before.name, outcome, differences + beyond, changed)


def changed_steps(published: Manifest, rows: Collection[tuple[str, str]]) -> list[str]:
    """Say how the steps behind these rows, by model and name, have changed since they were published."""
    affected: dict[str, list[str]] = {}
    for row in (row for row in published.rows if (row.model, row.name) in rows):
        for why in changes.behind(published, row):
            affected.setdefault(why, []).append(f"{row.name} of {row.model} (method {row.method})")
    lines = [f"- {why} This concerns {', '.join(names)}." for why, names in affected.items()]
    return ["quantmill has changed since this catalog was published:", *lines] if lines else []


def _has_same_bytes(before: Entry, after: Entry) -> bool:
    """Compare a row's file, and the projectors that were made again."""
    pairs = zip(before.projectors, after.projectors, strict=False)
    return before.sha256 == after.sha256 and all(old.sha256 == new.sha256 for old, new in pairs)


def _agree(one: float, error: float | None, other: float, other_error: float | None) -> bool:
    return math.isclose(one, other, rel_tol=1e-6, abs_tol=_STANDARD_ERRORS * math.hypot(error or 0, other_error or 0))


def _figures(entry: Entry) -> dict[str, tuple[float, float | None]]:
    """Return a row's figures with their standard errors. Speeds belong to a machine, so they are not among them."""
    return {name: figure for each in shown_measurements() for name, figure in each.figures(entry).items()}


def _inputs(side: Side, entry: Entry) -> dict[str, object]:
    model = next(model for model in side.catalog.models if model.name == entry.model)
    found: dict[str, object] = {f"the model's {n}": file for n, file in side.manifest.pins[entry.model].files.items()}
    if adapter := side.manifest.adapters.get(entry.model):
        found |= {f"the adapter's {name}": file for name, file in adapter.files.items()}
    for spec in side.manifest.jobs:
        if spec.kind.downloads and spec.key == {"model": entry.model, "variant": entry.name}:
            found["its source"] = spec.settings["files"]
    given = {"its importance matrix": entry.imatrix, "its list of types": entry.type_list}
    found |= {what: file.sha256 for what, file in given.items() if file}
    if edits := side.manifest.edits.get(entry.model):
        found["the header's keys"] = edits.metadata or None
    found["the engine"] = side.manifest.engine_of(entry.model).identity
    found["the machine"] = entry.engine and (entry.engine.backend, entry.engine.cpu_features)
    found |= {"vLLM": (entry.vllm.engine, entry.vllm.status)} if entry.vllm and entry.vllm.engine else {}
    used = (name for name in model.corpora if name in (entry.calibration, *entry.divergence) or "@" in name)
    found |= {f"the corpus {name}": model.corpora[name].sha256 for name in used}
    found |= {f"the task {name}": task.protocol for name, task in entry.tasks.items()}
    return found | {f"the version of {name}": number for name, number in side.libraries.items()}
