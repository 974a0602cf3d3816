"""Which of a plan's jobs must run.

Snakemake would redo all that follows from a file that it makes again. So it is told a job's inputs only if the job is
due here, and an intermediate can be deleted and restored without touching what was made from it.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from quantmill import paths
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.system import hub

_INTERMEDIATES = ("calibrate", "unpack", "fold", "reference_scores")


def is_intermediate(job: Link) -> bool:
    """Whether its file is of use only to other jobs."""
    return job.step in _INTERMEDIATES or (job.step == "stock" and job.key["variant"].startswith("@"))


def _is_restorable(job: Link) -> bool:
    return is_intermediate(job) or job.step in ("weights", "convert")


def due(manifest: Manifest, is_forced: Callable[[Link], bool] = lambda _: False) -> list[Spec]:
    """In the plan's order."""
    written = cache(lambda record: Path(record).stat().st_mtime_ns)
    renewed: set[str] = set()  # the jobs whose results may differ from those that their children were made from
    running: set[str] = set()
    for spec in manifest.jobs:
        link, parents = spec.link, parents_of(manifest, spec)
        stale = is_forced(link) or any(parent.fingerprint in renewed for parent in parents)
        done = not stale and link.is_done()
        if done:  # unless a run was stopped between a parent and this job
            lasting = (parent for parent in parents if not _is_restorable(parent))
            stale = any(written(parent.record) > written(link.record) for parent in lasting)
        if spec.step == "catalog":
            stale = stale or bool(running) or not all(Path(name).exists() for name in paths.CATALOG_FILES)
        if stale or not done or not (is_intermediate(link) or _has_file(link)):
            running.add(link.fingerprint)
            if stale or not _is_restorable(link):
                renewed.add(link.fingerprint)
    for spec in reversed(manifest.jobs):
        if spec.link.fingerprint in running:
            running.update(parent.fingerprint for parent in spec.parents.values() if not _has_file(parent))
    needed = {spec.key["model"] for spec in manifest.jobs if spec.link.fingerprint in running and _reads_weights(spec)}
    lost = {name for name in needed if (pin := manifest.pins[name]).commit and hub.absent(pin, pin.weight_files)}
    return [
        spec
        for spec in manifest.jobs
        if spec.link.fingerprint in running or (spec.step == "weights" and spec.key["model"] in lost)
    ]


def parents_of(manifest: Manifest, spec: Spec) -> list[Link]:
    """The catalog has too many to name them in its spec."""
    if spec.step == "catalog":
        return [other.link for other in manifest.jobs if other.step not in ("catalog", "release")]
    return list(spec.parents.values())


def _has_file(job: Link) -> bool:
    return all(Path(output).exists() for output in job.outputs)


def _reads_weights(spec: Spec) -> bool:
    return "weights" in spec.parents and spec.step not in ("corpus", "chat")
