"""The rules get a job's inputs, spec and resources from the plan, each as a function of its wildcards."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.plan import staleness
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.records.lock import EngineRequest
from quantmill.records.steps import AnyStep, job_kinds
from quantmill.resources.requests import (
    GPU_KEYS,
    SBATCH_KEYS,
    Cluster,
    Request,
    Workstation,
    total_minutes,
    uses_gpu,
    within_group,
)
from quantmill.resources.workloads import Workloads
from quantmill.runtimes.llamacpp import provision
from quantmill.sources.engines import BUILD, GPU_CHECK
from quantmill.system import devices, slurm
from quantmill.workflow import deployment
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
_SET_UP = (BUILD.name, GPU_CHECK.name)  # Only a cluster has these jobs, so they are in no plan.
_GROUPED = ("divergence", "chat")  # The rules of these kinds ask for a `group`.
_GROUP_SIZE = 16
_READERS = ("documents", "task_data")  # These kinds download the datasets that they read.


def is_download(spec: Spec) -> bool:
    return spec.kind.downloads or spec.kind.installs or spec.step in _READERS


class Rules:
    """Snakemake settles its executor and its targets after it has read the rules, so all here is worked out late."""

    def __init__(self, manifest: Manifest, snakemake: Snakemake) -> None:
        self.manifest, self.snakemake = manifest, snakemake
        jobs = [*manifest.jobs, *(staleness.restoring(row.file) for row in manifest.rows if row.variant)]
        self._jobs = {(spec.step, *(spec.key[name] for name in spec.kind.wildcards)): spec for spec in jobs}
        self._builds: dict[tuple[str, bool], Link | None] = {}
        self._requests: dict[tuple[str, int], Request] = {}
        self._kinds_with_rule: set[str] = set()

    @property
    def is_deployed(self) -> bool:
        return not self.snakemake.deployment.isdisjoint({"conda", "apptainer"})

    @property
    def command(self) -> str:
        return deployment.job_command(deployed=self.is_deployed)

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
            names = [job.step, *job.outputs] if forced else []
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

    def downloads(self, _wildcards: Any) -> list[str]:
        return [spec.link.record for spec in self.manifest.jobs if is_download(spec)]

    def _outputs(self, job: Link) -> list[str]:
        """Return what the run's last jobs wait for. Files may be gone by then if the config asks to save disk.

        A run leaves finished jobs out, as Snakemake takes far longer to see that they are finished than `staleness`.
        """
        if job.fingerprint not in self._due:
            return [job.record] if self.snakemake.is_survey else []
        publish = self.manifest.publish
        saves_disk = self.manifest.max_disk_bytes or (publish and publish.delete_uploaded)
        return [job.record] if saves_disk else job.outputs

    def kinds_without_rule(self) -> list[AnyStep]:
        return [kind for kind in job_kinds().values() if not kind.retired and kind.name not in self._kinds_with_rule]

    def job(self, kind: str) -> str:
        """Return the `job` path variable for the rule of a kind, and note that the kind has a rule."""
        self._kinds_with_rule.add(kind)
        return job_kinds()[kind].job_path

    def spec(self, wildcards: Any, output: Any) -> str:
        """Return a job's spec as JSON. Snakemake does not tell a param its rule, so the record's path says that."""
        kind = Path(output.record).relative_to(paths.RECORDS).with_suffix("").parts[0]
        return self._job(kind, wildcards).to_json()

    def inputs(self, kind: str, roles: Sequence[str]) -> Any:
        """Give a rule one input for each role of a job's parents. A job without any needs this too, to run when due."""

        def outputs(wildcards: Any) -> dict[str, list[str]]:
            by_role = self._inputs_by_role(self._job(kind, wildcards))
            for role in by_role.keys() - {*roles, "experts"}:  # Any reader of a hollow reference has that role.
                print(f"warning: the rule of {kind} does not name its input {role}; add it there", file=sys.stderr)
            return by_role

        return self.snakemake.named_inputs(outputs)

    def parents(self, kind: str) -> Callable[[Any], list[str]]:
        """Return the outputs of all of a job's parents as one input."""

        def outputs(wildcards: Any) -> list[str]:
            by_role = self._inputs_by_role(self._job(kind, wildcards))
            return [name for names in by_role.values() for name in names]

        return outputs

    def _inputs_by_role(self, spec: Spec) -> dict[str, list[str]]:
        """Return the files that a job waits for, with `blocks_1` and the like under `blocks`. Only a due job waits."""
        if spec.link.fingerprint not in self._due and spec.step not in _SET_UP:
            return {}
        if spec.kind.after_all:
            return {"results": [name for job in self.manifest.parents_of(spec) for name in self._outputs(job)]}
        waits = [] if self.snakemake.on_node else self.assessment.waits.get(spec.link.fingerprint, [])
        parents = spec.parents | self._set_up_for(spec) | {f"file_{index}": job for index, job in enumerate(waits)}
        # A file that is on the Hub alone must not look like a missing output of the job that made it.
        is_away = bool(waits) or not spec.kind.reads_file
        by_role: dict[str, list[str]] = defaultdict(list)
        for role, job in parents.items():
            by_role[role.rstrip("_0123456789")] += [job.record] if role == "file" and is_away else job.outputs
        return by_role

    def _set_up_for(self, spec: Spec) -> dict[str, Link]:
        """On a cluster, a job waits for the check of a GPU node, and for any build of its engine that is still due."""
        if self.snakemake.on_node or spec.kind.local or spec.step in _SET_UP or "engine" not in spec.parents:
            return {}
        if isinstance(self.machine, Workstation):
            return {}
        build, waits = spec.parents["engine"].key["build"], {}
        gpu = self.machine.place(spec)[0] and bool(self.machine.most_gpus())
        if (build, gpu) not in self._builds:
            self._builds[build, gpu] = self._due_build(build, gpu=gpu)
        if due_build := self._builds[build, gpu]:
            waits["engine_1"] = due_build
        if self._uses_gpu_nodes:
            waits["engine_2"] = self._job(GPU_CHECK.name, {"place": f"{build}-gpu"}).link
        return waits

    def _due_build(self, build: str, *, gpu: bool) -> Link | None:
        """Return the job that builds an engine for the CPU or GPU nodes. The cache decides that, not its record."""
        request = EngineRequest.model_validate(self._jobs["engine", build].settings)
        if not provision.nodes_must_build(request, gpu=gpu):
            return None
        link = self._job(BUILD.name, {"place": f"{build}-{'gpu' if gpu else 'cpu'}"}).link
        self.snakemake.run_only([link.record])
        return link

    @cached_property
    def _uses_gpu_nodes(self) -> bool:
        cluster = self.machine
        return isinstance(cluster, Cluster) and bool(cluster.most_gpus()) and any(map(uses_gpu, self.assessment.due))

    def job_of_rule(self, rule: str, wildcards: Any) -> Spec:
        return self._job(self.snakemake.kind_of(rule) or rule, wildcards)

    def _job(self, kind: str, wildcards: Any) -> Spec:
        if kind not in job_kinds():
            raise QuantmillError(f"the rule {kind} only serves other rules to inherit from; name one of those")
        key = [wildcards[name] for name in job_kinds()[kind].wildcards]
        if kind in _SET_UP:
            build, node = key[0].split("-")
            settings, engine = {"gpu": node == "gpu"}, self._jobs["engine", build].link
            return Spec(step=kind, version=1, key={"place": key[0]}, settings=settings, parents={"engine": engine})
        if (kind, *key) not in self._jobs:
            fix = "add it there first" if key else "add `publish: {owner: NAME}`"
            raise QuantmillError(f"the config has no {kind} job for {'/'.join(key) or 'the catalog'}; {fix}")
        return self._jobs[kind, *key]

    def request(self, spec: Spec, attempt: int = 1) -> Request:
        key = (spec.link.fingerprint, attempt)
        if key not in self._requests:
            self._requests[key] = self.machine.request(spec, attempt)
        return self._requests[key]

    def estimated_seconds(self, spec: Spec) -> float:
        request = self.request(spec)
        return self.machine.workloads.paced_cost(spec, request.threads, gpu=bool(request.resources["gpu"])).seconds

    def all_cores(self, _wildcards: Any) -> int:
        return int(self.snakemake.limit("_cores") or devices.cores())

    def threads(self, wildcards: Any, rulename: str) -> int:
        if self.snakemake.on_node:
            return int(os.environ.get("SLURM_CPUS_PER_TASK") or self.snakemake.cores)
        return self.request(self.job_of_rule(rulename, wildcards)).threads

    @property
    def resources(self) -> dict[str, Callable[..., Any]]:
        differing = [key for key in SBATCH_KEYS if GPU_KEYS[key] in self.snakemake.default_resources]
        return {name: partial(self._resource, name) for name in (*_RESOURCES, *differing)}

    def _resource(self, name: str, wildcards: Any, attempt: int, rulename: str) -> Any:
        if self.snakemake.on_node:  # The job has all that SLURM gave it.
            return {"mem_mb": 0, "gpu": 0}.get(name)
        spec = self.job_of_rule(rulename, wildcards)
        request = self.request(spec, attempt)
        if name == "runtime" and spec.step in _GROUPED:
            request = within_group(request, [self.request(member, attempt) for member in self._members(wildcards)])
        return request.resources.get(name)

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
