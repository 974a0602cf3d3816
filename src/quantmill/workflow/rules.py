"""The rules ask this module for a job's inputs, spec and resources, each as a function of its wildcards."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.plan import staleness
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.records.lock import EngineRequest
from quantmill.records.steps import AnyStep, job_kinds
from quantmill.resources.requests import Cluster, Request, Workstation, total_minutes, within_group
from quantmill.resources.workloads import Workloads
from quantmill.sources.engines import BUILD
from quantmill.system import devices, slurm
from quantmill.workflow.snakemake_api import Snakemake, refuse

_RESOURCES = (
    "mem_mb",
    "runtime",
    "gpu",
    "gpu_model",
    "gres",
    "slurm_partition",
    "slurm_extra",
    "nodes",
    "tasks",
    "turn",
)
_GROUPED = ("divergence", "chat")  # The rules of these kinds ask for a `group`.
_GROUP_SIZE = 16
_RULE_NAMES = {"unpack": "unpack_gguf"}  # In a Snakefile, `unpack` is a function of Snakemake's.


class Rules:
    """Snakemake settles its executor and its targets after it has read the rules, so all here is worked out late."""

    def __init__(self, manifest: Manifest, snakemake: Snakemake) -> None:
        self.manifest, self.snakemake = manifest, snakemake
        jobs = [*manifest.jobs, *(staleness.restoring(row.file) for row in manifest.rows if row.variant)]
        self._jobs = {(spec.step, *(spec.key[name] for name in spec.kind.wildcards)): spec for spec in jobs}
        self._requests: dict[tuple[str, int], Request] = {}

    @cached_property
    def machine(self) -> Workstation | Cluster:
        snakemake, profile = self.snakemake, self.snakemake.default_resources
        if "slurm_partition" in profile or snakemake.submits_jobs:
            needed = "slurm_partition" in profile and not snakemake.is_dry_run
            return Cluster(Workloads(self.manifest), profile, slurm.nodes(needed=needed))
        return Workstation(Workloads(self.manifest), snakemake.cores, snakemake.limit("gpu") or 0)

    @cached_property
    def assessment(self) -> staleness.Assessment:
        forced = self.snakemake.forced

        def is_forced(job: Link) -> bool:
            names = [_RULE_NAMES.get(job.step, job.step), *job.outputs] if forced else []
            return forced is None or not forced.isdisjoint(names)

        try:
            found = staleness.assess(self.manifest, is_forced)
        except (QuantmillError, OSError) as error:
            refuse(error)
        for warning in found.warnings():
            print(f"warning: {warning}", file=sys.stderr)
        return found

    @cached_property
    def _due(self) -> set[str]:
        """Return the fingerprints of the due jobs, and have Snakemake run them. A node runs the job it is given."""
        jobs = self.manifest.jobs if self.snakemake.on_node else self.assessment.due
        self.snakemake.run_only([] if self.snakemake.on_node else [spec.link.record for spec in jobs])
        return {spec.link.fingerprint for spec in jobs}

    def results(self, _wildcards: Any) -> list[str]:
        return [name for spec in self.manifest.jobs if not spec.kind.share for name in self._outputs(spec.link)]

    def _outputs(self, job: Link) -> list[str]:
        """Return what the run's last jobs wait for. Files may be gone by then if the config asks to save disk."""
        publish = self.manifest.publish
        saves_disk = self.manifest.max_disk_bytes or (publish and publish.delete_uploaded)
        return job.outputs if job.fingerprint in self._due and not saves_disk else [job.record]

    def kinds_without_rule(self) -> list[AnyStep]:
        written = self.snakemake.rule_names()
        return [kind for name, kind in job_kinds().items() if _RULE_NAMES.get(name, name) not in written]

    def spec(self, kind: str) -> Callable[[Any], str]:
        return lambda wildcards: self._job(kind, wildcards).to_json()

    def input(self, kind: str, role: str = "") -> Callable[[Any], list[str]]:
        """Return the outputs of the parents whose roles start with `role`. A job that is not due has no inputs."""

        def outputs(wildcards: Any) -> list[str]:
            spec = self._job(kind, wildcards)
            if spec.link.fingerprint not in self._due and spec.kind is not BUILD:
                return []
            if spec.kind.after_all:
                return [name for job in self.manifest.parents_of(spec) for name in self._outputs(job)]
            waits = [] if self.snakemake.on_node else self.assessment.waits.get(spec.link.fingerprint, [])
            parents = spec.parents | self._build_for(spec) | {f"file_{index}": job for index, job in enumerate(waits)}
            # A file that is on the Hub alone must not look like a missing output of the job that made it.
            is_away = bool(waits) or not spec.kind.reads_file
            return [
                name
                for own, job in parents.items()
                if own.rstrip("_0123456789") == role or not role
                for name in ([job.record] if own == "file" and is_away else job.outputs)
            ]

        return outputs

    def _build_for(self, spec: Spec) -> dict[str, Link]:
        """On a cluster, a job that uses an engine built from source waits for the build on its kind of node."""
        if self.snakemake.on_node or spec.kind.local or spec.kind is BUILD or "engine" not in spec.parents:
            return {}
        parent, machine = self._job("engine", spec.parents["engine"].key), self.machine
        engine = EngineRequest.model_validate(parent.settings).config
        if isinstance(machine, Workstation) or not (engine.git or engine.source):
            return {}
        gpu, gpu_type = machine.place(spec)
        place = "-".join([parent.key["build"], "gpu" if gpu else "cpu", gpu_type or ""])
        return {"engine_1": self._job(BUILD.name, {"place": place}).link}

    def _job(self, kind: str, wildcards: Any) -> Spec:
        key = [wildcards[name] for name in job_kinds()[kind].wildcards]
        if kind == BUILD.name:
            build, node, gpu_type = key[0].split("-", 2)
            settings, engine = {"gpu": node == "gpu", "gpu_type": gpu_type}, self._jobs["engine", build].link
            return Spec(step=kind, version=1, key={"place": key[0]}, settings=settings, parents={"engine": engine})
        if (kind, *key) not in self._jobs:
            fix = "add it there first" if key else "add `publish: {owner: NAME}`"
            raise QuantmillError(f"the config has no {kind} job for {'/'.join(key) or 'the catalog'}; {fix}")
        return self._jobs[kind, *key]

    def request(self, spec: Spec, attempt: int = 1) -> Request:
        if (key := (spec.link.fingerprint, attempt)) not in self._requests:
            self._requests[key] = self.machine.request(spec, attempt)
        return self._requests[key]

    def all_cores(self, _wildcards: Any) -> int:
        return int(self.snakemake.limit("_cores") or devices.cores())

    def threads(self, kind: str) -> Callable[[Any], int]:
        def count(wildcards: Any) -> int:
            if self.snakemake.on_node:
                return int(os.environ.get("SLURM_CPUS_PER_TASK") or self.snakemake.cores)
            return self.request(self._job(kind, wildcards)).threads

        return count

    def resources(self, kind: str) -> dict[str, Callable[[Any, int], Any]]:
        def amount(name: str) -> Callable[[Any, int], Any]:
            def of(wildcards: Any, attempt: int) -> Any:
                if self.snakemake.on_node:  # The job has all that SLURM gave it.
                    return {"mem_mb": 0, "gpu": 0}.get(name)
                request = self.request(self._job(kind, wildcards), attempt)
                if name == "runtime" and kind in _GROUPED:
                    request = within_group(request, [self.request(spec, attempt) for spec in self._members(wildcards)])
                return request.resources.get(name)

            return of

        return {name: amount(name) for name in _RESOURCES}

    @cached_property
    def _groups(self) -> dict[tuple[str, str], list[Spec]]:
        groups = defaultdict(list)
        for spec in self.manifest.jobs:
            if spec.step in _GROUPED:
                groups[spec.key["model"], spec.key["variant"]].append(spec)
        return groups

    def _members(self, wildcards: Any) -> list[Spec]:
        """Return the jobs of a file's group. It has none if they would pass the partition's time limit together."""
        if self.snakemake.on_node or "gpu_partition" not in self.snakemake.default_resources:
            return []
        members = self._groups[wildcards.model, wildcards.variant]
        requests = [self.request(spec) for spec in members]
        limit = requests[0].most_minutes
        return [] if limit and total_minutes(requests) > limit else members

    def group(self, wildcards: Any) -> str | None:
        """Put a file's short measurements into one cluster job. If one fails, only that row loses the others."""
        if not self._members(wildcards):
            return None
        name = f"{wildcards.model}/{wildcards.variant}".replace("/", "+").replace(" ", "_")
        self.snakemake.set_group_size(name, _GROUP_SIZE)
        return name
