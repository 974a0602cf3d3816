"""A budget keeps a run within `max_disk`. It goes by the jobs' costs and parents alone, so it knows no method.

The due jobs are taken in stages, one after another: what a model's variants share, and then each variant. Before a
stage that would not fit, it deletes what no later job of the run reads and what a later run can make again.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantmill import files, paths, text
from quantmill.jobs.costs import Cost
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.release.upload_jobs import UPLOAD
from quantmill.resources.workloads import Workloads
from quantmill.system import downloads, hub

_MARGIN = 1.25  # Room is made for this many times a stage's estimate, if there is that much to delete.


def _hole_bytes(job: Link) -> int:
    """Return the part of a hollow reference that takes no disk."""
    if job.step != "convert" or job.artifact.is_symlink() or not job.artifact.is_file():
        return 0
    found = job.artifact.stat()
    return max(found.st_size - 512 * found.st_blocks, 0)


def _occupied_bytes(job: Link) -> int:
    return sum(map(files.size_bytes, job.artifacts)) - _hole_bytes(job)


def over_old_files(cost: Cost, job: Link) -> Cost:
    """Return what a job adds to the disk, given the files that it replaces. An old variant stays until the end."""
    old_bytes = _occupied_bytes(job)
    kept_bytes = old_bytes if job.is_variant else 0
    return cost._replace(disk_bytes=cost.disk_bytes - old_bytes, scratch_bytes=cost.scratch_bytes + kept_bytes)


@dataclass
class Stage:
    jobs: list[Spec]
    written: dict[str, int]  # This gives the bytes that each job adds, by its fingerprint.
    scratch_bytes: int
    freed_bytes: int  # Its uploaded files are deleted at its end.

    @property
    def needed_bytes(self) -> int:
        return max(sum(self.written.values()), 0) + self.scratch_bytes


class Budget:
    def __init__(self, manifest: Manifest, due: Sequence[Spec], workloads: Workloads) -> None:
        assert manifest.max_disk_bytes
        self._manifest, self._workloads, self.limit_bytes = manifest, workloads, manifest.max_disk_bytes
        self._arriving = {(spec.parents["file"] if spec.step == "restore" else spec.link).fingerprint for spec in due}
        groups = itertools.groupby(due, lambda s: (s.key.get("model"), s.key.get("variant", "").partition("@")[0]))
        self.stages = [self._stage(list(jobs)) for _, jobs in groups]
        self._last_use = {
            job.fingerprint: index
            for index, stage in enumerate(self.stages)
            for spec in stage.jobs
            for job in (spec.link, *spec.parents.values())
        }
        self._spare = [spec for spec in manifest.jobs if manifest.is_expendable(spec.link) or spec.step == "weights"]
        for spec in (spec for spec in self._spare if "weights" in spec.parents):
            if manifest.pins[spec.key["model"]].is_gguf:  # Its reference is a link to the downloaded file.
                uses = (self._last_use.get(job.fingerprint, -1) for job in (spec.link, spec.parents["weights"]))
                self._last_use[spec.parents["weights"].fingerprint] = max(uses)
        self._spare.sort(key=lambda spec: spec.kind.cost(workloads.of(spec, 1, gpu=False)).seconds)

    def _stage(self, jobs: list[Spec]) -> Stage:
        written, scratch, freed_bytes = {}, Counter[str](), 0
        for spec in (spec for spec in jobs if not spec.kind.installs):
            work = self._workloads.of(spec, 1, gpu=False)
            cost = over_old_files(spec.kind.cost(work), spec.link)
            written[spec.link.fingerprint] = cost.disk_bytes
            scratch[spec.step] += cost.scratch_bytes  # Jobs of one kind may run side by side.
            if spec.kind is UPLOAD and spec.settings["delete_uploaded"]:
                file = spec.parents["file"]
                if file.fingerprint in self._arriving or file.artifact.exists():
                    freed_bytes += work.file_bytes
                else:  # The file is on the Hub alone, and the job only checks that.
                    scratch[spec.step] = 0
        return Stage(jobs, written, max(scratch.values(), default=0), freed_bytes)

    def used_bytes(self) -> int:
        """Return what the results take now, with the models' weights in the Hugging Face cache."""
        fetched = [spec for spec in self._manifest.jobs if spec.kind.downloads]
        pins = {pin.model_dump_json(): pin for pin in map(self._workloads.pin_of, fetched) if pin.commit}
        cached_bytes = sum(hub.cached_bytes(pin, pin.weight_files) for pin in pins.values())
        hole_bytes = sum(_hole_bytes(spec.link) for spec in self._manifest.jobs if spec.settings.get("hollow"))
        return files.size_bytes(Path(paths.RESULTS)) - hole_bytes + cached_bytes

    def _held_bytes(self, job: Link) -> int:
        """Return the bytes that deleting a job's files would free now."""
        if job.kind.downloads:
            pin = self._manifest.pins[job.key["model"]]
            return hub.cached_bytes(pin, downloads.own(job.key["model"], pin))
        return _occupied_bytes(job)

    def _to_delete(self, index: int, used_bytes: int, held: dict[str, int]) -> list[Link]:
        """Choose what to delete before a stage, starting with what is quickest to make again."""
        chosen, excess_bytes = [], used_bytes + _MARGIN * self.stages[index].needed_bytes - self.limit_bytes
        for job in (spec.link for spec in self._spare):
            if excess_bytes > 0 and held[job.fingerprint] > 0 and self._last_use.get(job.fingerprint, -1) < index:
                chosen.append(job)
                excess_bytes -= held[job.fingerprint]
        return chosen

    def _held(self) -> dict[str, int]:
        return {spec.link.fingerprint: self._held_bytes(spec.link) for spec in self._spare}

    def peak_bytes(self) -> int:
        """Estimate the most disk that the run takes. If that is above the limit, no lower limit can be kept."""
        used_bytes, held, peak_bytes = self.used_bytes(), self._held(), 0
        for index, stage in enumerate(self.stages):
            for job in self._to_delete(index, used_bytes, held):
                used_bytes -= held[job.fingerprint]
                held[job.fingerprint] = 0
            if stage.needed_bytes:
                peak_bytes = max(peak_bytes, used_bytes + stage.needed_bytes)
            used_bytes += sum(stage.written.values()) - stage.freed_bytes
            held |= {key: held[key] + size_bytes for key, size_bytes in stage.written.items() if key in held}
        return peak_bytes

    def shortage(self) -> str | None:
        peak_bytes = self.peak_bytes()
        if peak_bytes <= self.limit_bytes:
            return None
        publish = self._manifest.publish
        other = "" if publish and publish.delete_uploaded else ", set `publish.delete_uploaded`,"
        return (
            f"max_disk: this run needs about {text.size(peak_bytes)} at its peak, and {text.size(self.limit_bytes)} is "
            f"allowed; allow more{other} or use `quantmill prune`"
        )

    def make_room(self, index: int) -> str | None:
        """Delete what must go before a stage starts. If it still cannot fit, say why."""
        needed_bytes = self.stages[index].needed_bytes
        if not needed_bytes:
            return None
        for job in self._to_delete(index, self.used_bytes(), self._held()):
            print(f"Deleting the files of `{job.title}`, to stay within max_disk", file=sys.stderr)
            if job.kind.downloads:
                downloads.evict(job.key["model"], self._manifest.pins[job.key["model"]])
            for path in job.artifacts:
                files.discard(path)
        used_bytes = self.used_bytes()
        if used_bytes + needed_bytes <= self.limit_bytes:
            return None
        return (
            f"it needs about {text.size(needed_bytes)}, and {text.size(used_bytes)} of max_disk's "
            f"{text.size(self.limit_bytes)} is taken, as by files that failed or were not uploaded; mend those, "
            "or allow more"
        )
