"""This module alone decides which jobs of a plan must run, from their records and the files that those describe.

Snakemake's own triggers are turned off. It is made to run the jobs that are due here, and is told the inputs of those
jobs only, so an intermediate can be deleted and restored without touching what was made from it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from quantmill import files
from quantmill.records import file_history, integrity
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.records.lock import ModelPin
from quantmill.system import hub


@dataclass
class Assessment:
    due: list[Spec]  # These are in the order of the plan.
    damaged: list[tuple[Link, str]]  # These jobs are due because of the damage that the text describes.
    # A due job, by its fingerprint, also waits for these, which fetch its file back or edit its header.
    waits: dict[str, list[Link]] = field(default_factory=dict)

    def awaited(self, manifest: Manifest, spec: Spec) -> list[Link]:
        return [*manifest.parents_of(spec), *self.waits.get(spec.link.fingerprint, ())]

    def untried(self, manifest: Manifest) -> list[Spec]:
        """Return the due jobs that neither failed nor wait for one that did."""
        stuck: set[str] = set()
        for spec in self.due:
            if spec.link.error() or any(job.fingerprint in stuck for job in self.awaited(manifest, spec)):
                stuck.add(spec.link.fingerprint)
        return [spec for spec in self.due if spec.link.fingerprint not in stuck]

    def warnings(self) -> list[str]:
        return [f"{damage}, so the job `{job.title}` runs again" for job, damage in self.damaged]

    def replacements(self) -> list[str]:
        """Name the finished variants whose files a run replaces, as it does if another config made them."""
        jobs = [spec.link for spec in self.due if spec.link.is_variant and spec.link.artifact.exists()]
        names = ", ".join(f"{job.key['variant']} of {job.key['model']}" for job in jobs)
        return [f"The run replaces the files of {names}."] if jobs else []

    def discard_damaged(self) -> None:
        """Delete the records of damaged results, so that nothing trusts them if the run stops before their jobs."""
        for job, _ in self.damaged:
            Path(job.record).unlink(missing_ok=True)


def assess(manifest: Manifest, is_forced: Callable[[Link], bool] = lambda _: False) -> Assessment:
    """Find the jobs that are due. This deletes nothing."""
    links = {spec.link.fingerprint: spec.link for spec in manifest.jobs}
    record = cache(lambda fingerprint: links[fingerprint].stored())
    damage: dict[str, str] = {}

    @cache
    def is_whole(fingerprint: str) -> bool:
        job = links[fingerprint]
        if not all(path.exists() for path in job.artifacts):
            return file_history.only_copy(job) is not None
        if (found := integrity.changed_file(job, record(fingerprint))) and not job.kind.editable:
            damage[fingerprint] = found
        return not found

    due: set[str] = set()
    renewed: set[str] = set()  # The results of these jobs may differ from those that their children were made from.
    unusable: set[str] = set()  # These shares of a job's work run only if that job does.
    for spec in manifest.jobs:
        job, parents, stored = spec.link, manifest.parents_of(spec), record(spec.link.fingerprint)
        stale = is_forced(job) or any(
            parent.fingerprint in (due if spec.kind.after_all else renewed) for parent in parents
        )
        if stored and not stale:  # A run may have been stopped after a parent ran again, and before this job did.
            stale = not stored.follows_from([record(parent.fingerprint) for parent in parents if parent.is_lasting])
        if not stored and (found := job.record_damage()):
            damage[job.fingerprint] = found
        is_there = stored and not stale and (manifest.is_expendable(job) or is_whole(job.fingerprint))
        if spec.kind.share:
            if not is_there or any(parent.fingerprint in unusable for parent in parents):
                unusable.add(job.fingerprint)
        elif not (is_there and spec.kind.holds(manifest, spec)):
            due.add(job.fingerprint)
            if stale or job.is_lasting:
                renewed.add(job.fingerprint)
    for spec in reversed(manifest.jobs):
        if spec.link.fingerprint in due:
            for role, parent in spec.parents.items():
                if parent.fingerprint not in due and not (
                    parent.fingerprint not in unusable
                    and is_whole(parent.fingerprint)
                    and _is_cached(manifest, spec, parent, role)
                ):
                    due.add(parent.fingerprint)
    damaged = [(links[fingerprint], found) for fingerprint, found in damage.items()]
    return _with_waits(manifest, [spec for spec in manifest.jobs if spec.link.fingerprint in due], damaged)


def restoring(file: Link) -> Spec:
    """Return the job that fetches a file back from the Hub. It changes no result, so it is no part of the plan."""
    return Spec(step="restore", version=1, key=file.key, settings={}, parents={"file": file})


def _with_waits(manifest: Manifest, due: list[Spec], damaged: list[tuple[Link, str]]) -> Assessment:
    """Make each job that reads a file wait until that file is on the disk, with the header that it is to have."""
    found, made = Assessment([], damaged), {spec.link.fingerprint for spec in due}
    headers = {row.header.fingerprint for row in manifest.rows if row.header}
    first: dict[str, list[Link]] = {}  # The keys are the fingerprints of files.
    for spec in due:
        if file := spec.parents.get("file"):
            earlier = first.setdefault(file.fingerprint, [])
            if not earlier and spec.kind.reads_file and file.fingerprint not in made and file_history.only_copy(file):
                found.due.append(restoring(file))
                earlier.append(found.due[-1].link)
            if earlier:
                found.waits[spec.link.fingerprint] = list(earlier)
            if spec.link.fingerprint in headers:
                earlier.append(spec.link)
        found.due.append(spec)
    return found


def verify(manifest: Manifest) -> None:
    """Hash every result again, so that `assess` also finds a change that left a file's size and times as they were."""
    for spec in manifest.jobs:
        files.digests(integrity.files_of(spec.link), again=True)
    for pin in (pin for pin in manifest.pins.values() if pin.commit):
        hub.unsound(pin, pin.weight_files, again=True)


def _is_cached(manifest: Manifest, child: Spec, parent: Link, role: str) -> bool:
    """Say whether the Hugging Face cache still has the weights that a job reads from its parent, if it reads any."""
    if not (parent.kind.downloads and child.kind.reads_weights and role in ("weights", "download")):
        return True
    pin = manifest.pins[parent.key["model"]] if role == "weights" else parent.load(ModelPin)
    return not (pin.commit and hub.unsound(pin, pin.weight_files))
