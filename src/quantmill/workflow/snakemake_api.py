"""Only this module uses Snakemake's private API. pyproject.toml allows just the versions that it was tested on."""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn


class Snakemake:
    def __init__(self, workflow: Any) -> None:
        """Wrap the `workflow` object of a Snakefile, and take the decisions about reruns away from it."""
        from snakemake.dag import DAG

        self._workflow = workflow

        # Snakemake touches a job's outputs after it ends, which would make the next run hash every one of them again.
        check = DAG.check_and_touch_output

        async def check_only(dag: Any, job: Any, **options: Any) -> None:
            await check(dag, job, **options | {"no_touch": True, "check_output_mtime": False})

        DAG.check_and_touch_output = check_only

    @property
    def configfiles(self) -> list[str]:
        return list(self._workflow.config_settings.configfiles or ())

    @property
    def overrides(self) -> Mapping[str, Any]:
        """Return the keys that were set with `--config`."""
        return self._workflow.config_settings.config or {}

    @property
    def on_node(self) -> bool:
        """Say whether this Snakemake was started on a cluster's node, to run one job."""
        return bool(self._workflow.remote_exec)

    @property
    def submits_jobs(self) -> bool:
        return bool(self._workflow.non_local_exec)

    @property
    def is_dry_run(self) -> bool:
        return bool(self._workflow.output_settings.dryrun)

    @property
    def cores(self) -> int:
        return int(self._workflow.cores)

    @cached_property
    def default_resources(self) -> dict[str, str]:
        given = self._workflow.resource_settings.default_resources
        pairs = (word.partition("=") for word in (given.args if given else ()))
        return {name: value.strip("'\"") for name, _, value in pairs}

    @property
    def overrides_resources(self) -> bool:
        return bool(self._workflow.resource_settings.overwrite_resources)

    @property
    def given_limits(self) -> tuple[int | None, int | None]:
        """Return the values of `--cores` and `--jobs`."""
        return self._workflow.resource_settings.cores, self._workflow.resource_settings.nodes

    def limit(self, resource: str) -> Any:
        return self._workflow.global_resources.get(resource).value

    def set_limit(self, resource: str, amount: int) -> None:
        self._workflow.global_resources[resource] = amount

    def set_cores(self, cores: int) -> None:
        self._workflow.global_resources["_cores"] = self._workflow.resource_settings.cores = cores

    def set_group_size(self, group: str, size: int) -> None:
        settings = self._workflow.group_settings
        if not isinstance(settings.group_components, dict):
            settings.group_components = dict(settings.group_components)
        settings.group_components[group] = size

    @cached_property
    def forced(self) -> set[str] | None:
        """Return the rules and files that the user forces, or None if that is all of them."""
        settings = self._workflow.dag_settings
        names = (*settings.forcerun, *((settings.forcetargets and settings.targets) or ()))
        return None if settings.forceall else set(map(os.path.normpath, names))

    def run_only(self, outputs: Iterable[str]) -> None:
        """Make the jobs that write these files run, and stop Snakemake from rerunning any other by itself."""
        self._workflow.dag_settings.rerun_triggers = frozenset()
        self._workflow.dag.ignore_incomplete = True
        self._workflow.dag.forcefiles.update(outputs)

    def outputs_to_make(self) -> set[str]:
        """Return the outputs of the jobs that this run will start. Flags such as `--until` leave some due jobs out."""
        return {str(path) for job in self._workflow.dag.needrun_jobs() for path in job.output}

    def rule_names(self) -> set[str]:
        return {rule.name for rule in self._workflow.rules}

    def unlock(self) -> None:
        self._workflow.persistence.unlock()


def refuse(error: Exception) -> NoReturn:
    """End the run with one message. Snakemake would add a traceback to any exception, SystemExit included."""
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(1)
