"""Only this module uses Snakemake's private API. pyproject.toml allows just the versions that it was tested on."""

import logging
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn, Protocol

from quantmill.system import disks
from quantmill.workflow.disk_stages import Pacer

# Snakemake says these things about a job that failed, which has already said what went wrong.
_FAILURE_ECHOES = (
    "RuleException:\nCalledProcessError",
    "Exiting because a job execution failed",
    "WorkflowError:\nAt least one job did not complete successfully",
)


class Listener(Protocol):
    """A listener is told what a run does. A job is known by Snakemake's number for it, and starts with its param."""

    def executing(self) -> None: ...
    def idle(self) -> None: ...
    def started(self, number: int, param: str, *, local: bool) -> None: ...
    def finished(self, number: int) -> None: ...
    def failed(self, number: int) -> None: ...


class Snakemake:
    def __init__(self, workflow: Any) -> None:
        """Wrap the `workflow` object of a Snakefile, and take the decisions about reruns away from it."""
        from snakemake.dag import DAG

        self._workflow = workflow
        self._numbered: dict[int, Any] = {}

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
        """Let the scheduler start only the jobs that a pacer admits, and fail the run if that refuses any."""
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

    def divert_listing(self, listener: Listener) -> None:
        """Tell a listener about the jobs of a real run, and keep their listing off the screen but in the log file.

        Snakemake's warnings and its own errors are still printed. Nothing changes for a dry run, for a flag such as
        `--dag` that runs no job, or for one such as `--quiet` that chooses what is printed.
        """
        from snakemake.common import NOTHING_TO_BE_DONE_MSG
        from snakemake_interface_logger_plugins.common import LogEvent

        workflow, settings, executing = self._workflow, self._workflow.output_settings, False
        if settings.dryrun or settings.quiet or settings.printshellcmds or settings.debug_dag:
            return

        def is_printed(record: Any) -> bool:
            nonlocal executing
            event = getattr(record, "event", None)
            if event == LogEvent.WORKFLOW_STARTED:
                executing = True
                listener.executing()
            elif not executing:
                return True
            elif event == LogEvent.JOB_INFO and (param := self._param(record.jobid)):
                listener.started(record.jobid, param, local=record.local or not workflow.non_local_exec)
            elif event == LogEvent.JOB_FINISHED:
                listener.finished(record.job_id)
            elif event == LogEvent.JOB_ERROR:
                listener.failed(record.jobid)
            elif record.msg == NOTHING_TO_BE_DONE_MSG:
                listener.idle()
            elif record.levelno >= logging.WARNING and event != LogEvent.GROUP_ERROR:
                return not str(record.msg).startswith(_FAILURE_ECHOES)
            return False

        for handler in workflow.logger_manager.logger.handlers:
            if handler.name == "DefaultStreamHandler":
                handler.addFilter(is_printed)

    def _param(self, number: int) -> str | None:
        if not self._numbered:
            self._numbered = {job.jobid: job for job in self._workflow.dag.jobs}
        return getattr(self._numbered[number].params, "spec", None)

    def rule_names(self) -> set[str]:
        return {rule.name for rule in self._workflow.rules}

    def unlock(self) -> None:
        self._workflow.persistence.unlock()


def refuse(error: Exception) -> NoReturn:
    """End the run with one message. Snakemake would add a traceback to any exception, SystemExit included."""
    print(f"error: {disks.explain_full(error) or error}", file=sys.stderr, flush=True)
    os._exit(1)
