"""Only this module uses Snakemake's private API. pyproject.toml allows just the versions that it was tested on."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn

from quantmill.system import disks
from quantmill.workflow.disk_stages import Pacer
from snakemake_logger_plugin_quantmill import LogHandler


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

    def spare(self, outputs: Collection[str]) -> None:
        """Keep Snakemake from deleting these outputs before their jobs run, and after those fail.

        Its own `update` flag would do that by copying each file.
        """
        from snakemake.jobs import Job

        cleanup = Job.cleanup

        async def remove_others(job: Any) -> None:
            for path in (*job.output, *job.log):
                if path not in outputs:
                    await path.remove(remove_non_empty_dir=False)

        async def clean_others(job: Any, skip_outputs: Iterable[str]) -> None:
            await cleanup(job, [*skip_outputs, *outputs])

        Job.remove_existing_output, Job.cleanup = remove_others, clean_others

    def pace(self, pacer: Pacer) -> None:
        """Let the scheduler start only the jobs that a pacer admits, and fail the run if that refuses any.

        A scheduler plugin could hold jobs back, but it cannot end the run, which would wait for refused jobs forever.
        """
        from snakemake.scheduling.job_scheduler import JobScheduler

        def record(job: Any) -> str:
            return str(getattr((next(iter(job)) if job.is_group() else job).output, "record", ""))

        def open_jobs(scheduler: Any) -> list[Any]:
            ready = {record(job): job for job in scheduler.workflow.dag.ready_jobs}
            admitted = pacer.admit(ready, [*map(record, scheduler.running)])
            scheduler._errors |= bool(pacer.refused)
            return [ready[name] for name in admitted]

        JobScheduler.open_jobs = property(open_jobs)

    def outputs_to_make(self) -> set[str]:
        """Return the outputs of the jobs that this run will start. Flags such as `--until` leave some due jobs out."""
        return {str(path) for job in self._workflow.dag.needrun_jobs() for path in job.output}

    def job_count(self) -> int:
        """Return the number of jobs that this run will start, without `all`, which does nothing."""
        return sum(1 for job in self._workflow.dag.needrun_jobs() if job.output)

    @property
    def log_file(self) -> str:
        return os.path.relpath(next(iter(self._workflow.logger_manager.get_logfile()), os.devnull))

    @property
    def log_handler(self) -> LogHandler | None:
        """Return quantmill's logger plugin, if Snakemake was started with it."""
        handlers = self._workflow.logger_manager.get_log_handlers()
        return next((handler for handler in handlers if isinstance(handler, LogHandler)), None)

    def rule_names(self) -> set[str]:
        return {rule.name for rule in self._workflow.rules}

    def unlock(self) -> None:
        self._workflow.persistence.unlock()


def refuse(error: Exception) -> NoReturn:
    """End the run with one message. Snakemake would add a traceback to any exception, SystemExit included."""
    print(f"error: {disks.explain_full(error) or error}", file=sys.stderr, flush=True)
    os._exit(1)
