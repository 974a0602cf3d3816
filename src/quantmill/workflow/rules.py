"""What each rule asks of the plan: its param, its inputs and its resources, as functions of its wildcards."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.plan import staleness
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.resources.requests import Cluster, Request, Workstation
from quantmill.resources.workloads import Workloads
from quantmill.system import devices, slurm

_RESOURCES = ("mem_mb", "runtime", "gpu", "gpu_model", "slurm_partition", "slurm_extra", "nodes", "tasks", "turn")
_ON_SUBMIT_HOST = ("weights", "outline", "budget", "release")  # of the steps that use the engine
_GROUP_SIZE = 16


class Rules:
    """Snakemake settles its executor and its targets after it has read the rules, so all here is worked out late."""

    def __init__(self, manifest: Manifest, workflow: Any) -> None:
        self.manifest, self.workflow = manifest, workflow
        self._jobs = {
            (spec.step, *(spec.key[key] for key in paths.STEP_KEYS[spec.step])): spec for spec in manifest.jobs
        }
        self._requests: dict[tuple[str, int], Request] = {}

    @cached_property
    def profile(self) -> dict[str, str]:
        """The default resources."""
        given = self.workflow.resource_settings.default_resources
        pairs = (word.partition("=") for word in (given.args if given else ()))
        return {name: value.strip("'\"") for name, _, value in pairs}

    @cached_property
    def machine(self) -> Workstation | Cluster:
        if "slurm_partition" in self.profile or self.workflow.non_local_exec:
            needed = "slurm_partition" in self.profile and not self.workflow.output_settings.dryrun
            return Cluster(Workloads(self.manifest), self.profile, slurm.nodes(needed=needed))
        return Workstation(Workloads(self.manifest), self.workflow.cores, self.limit("gpu") or 0)

    def limit(self, resource: str) -> Any:
        return self.workflow.global_resources.get(resource).value

    @cached_property
    def due(self) -> dict[str, Spec]:
        settings = self.workflow.dag_settings
        # A job that is not due has no inputs, which must not count as a change.
        settings.rerun_triggers = {kind for kind in settings.rerun_triggers if kind.name in ("MTIME", "PARAMS")}
        forced = {
            os.path.normpath(name)
            for name in (*settings.forcerun, *((settings.forcetargets and settings.targets) or ()))
        }

        def is_forced(job: Link) -> bool:
            return bool(
                settings.forceall
                or (forced and not forced.isdisjoint([job.step.replace("unpack", "unpack_gguf"), *job.outputs]))
            )

        return {spec.link.fingerprint: spec for spec in staleness.due(self.manifest, is_forced)}

    def results(self, _wildcards: Any) -> list[str]:
        return [name for spec in self.manifest.jobs for name in self._outputs(spec.link)]

    def _outputs(self, job: Link) -> list[str]:
        return job.outputs if job.fingerprint in self.due else [job.record]

    def spec(self, step: str) -> Callable[[Any], str]:
        return lambda wildcards: self._job(step, wildcards).to_json()

    def inputs(self, step: str) -> Callable[[Any], dict[str, list[str]]]:
        """The outputs of the same parents that the job's fingerprint covers."""

        def named(wildcards: Any) -> dict[str, list[str]]:
            spec = self._job(step, wildcards)
            if step == "catalog":
                parents = staleness.parents_of(self.manifest, spec) if spec.link.fingerprint in self.due else []
                return {"results": [name for link in parents for name in self._outputs(link)]}
            found = {role: link.outputs for role, link in spec.parents.items()}
            if self.workflow.remote_exec or step == "build":
                return found
            return found | self._build_for(spec) if spec.link.fingerprint in self.due else {}

        return named

    def _build_for(self, spec: Spec) -> dict[str, list[str]]:
        engine, machine = self.manifest.engine.config, self.machine
        if isinstance(machine, Workstation) or not (engine.git or engine.source) or "engine" not in spec.parents:
            return {}
        if spec.step in _ON_SUBMIT_HOST:
            return {}
        gpu, kind = machine.place(spec)
        place = "-".join([self.manifest.jobs[0].key["build"], "gpu" if gpu else "cpu", kind or ""])
        return {"build": [paths.record("build").format(place=place)]}

    def _job(self, step: str, wildcards: Any) -> Spec:
        key = [wildcards[field] for field in paths.STEP_KEYS[step]]
        if step == "build":  # where it runs is no part of the plan
            _, node, kind = key[0].split("-")
            settings, engine = {"gpu": node == "gpu", "gpu_type": kind}, self.manifest.jobs[0].link
            return Spec(step=step, version=1, key={"place": key[0]}, settings=settings, parents={"engine": engine})
        if (step, *key) not in self._jobs:
            fix = "add `publish: {owner: NAME}`" if step == "release" else "add it there first"
            raise QuantmillError(f"the config has no {step} job for {'/'.join(key) or 'the catalog'}; {fix}")
        return self._jobs[step, *key]

    def request(self, spec: Spec, attempt: int = 1) -> Request:
        if (key := (spec.link.fingerprint, attempt)) not in self._requests:
            self._requests[key] = self.machine.request(spec, attempt)
        return self._requests[key]

    def threads(self, step: str) -> Callable[[Any], int]:
        def count(wildcards: Any) -> int:
            if self.workflow.remote_exec:
                return int(os.environ.get("SLURM_CPUS_PER_TASK") or self.workflow.cores)
            if step == "engine":
                return int(self.limit("_cores") or devices.cores())
            return self.request(self._job(step, wildcards)).threads

        return count

    def resources(self, step: str) -> dict[str, Callable[[Any, int], Any]]:
        def amount(name: str) -> Callable[[Any, int], Any]:
            def of(wildcards: Any, attempt: int) -> Any:
                if self.workflow.remote_exec:  # the job has all that SLURM gave it
                    return {"mem_mb": 0, "gpu": 0}.get(name)
                return self.request(self._job(step, wildcards), attempt).resources.get(name)

            return of

        return {name: amount(name) for name in _RESOURCES}

    def group(self, wildcards: Any) -> str | None:
        """A file's short measurements are one job of the cluster's. If one fails, only that row loses the others."""
        if self.workflow.remote_exec or "gpu_partition" not in self.profile:
            return None
        name, settings = (
            f"{wildcards.model}/{wildcards.variant}".replace("/", "+").replace(" ", "_"),
            self.workflow.group_settings,
        )
        if not isinstance(settings.group_components, dict):
            settings.group_components = dict(settings.group_components)
        settings.group_components[name] = _GROUP_SIZE
        return name
