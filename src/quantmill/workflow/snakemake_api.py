"""Only this module uses Snakemake's private API. pyproject.toml allows just the versions that it was tested on."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn

from quantmill import paths
from quantmill.system import disks
from quantmill.workflow.deployment import JOB_MODULE
from quantmill.workflow.disk_stages import Pacer
from snakemake_logger_plugin_quantmill import LogHandler

# Snakemake asks its metadata these questions to decide whether a job runs again.
_RERUN_QUESTIONS = ("code_changed", "input_changed", "params_changed", "software_stack_changed")


def _kind(rule: Any) -> str | None:
    """Return the job kind of one of quantmill's rules, whatever another workflow has named it, and else None."""
    return str(rule.pathvars.get("job")).partition("/")[0] if f"-m {JOB_MODULE} " in (rule.shellcmd or "") else None


class Snakemake:
    """This wraps the `workflow` object of a Snakefile. Rules that are not quantmill's keep Snakemake's own ways."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow

    @property
    def module_config(self) -> Mapping[str, Any] | None:
        """Return the `config` of the `module` statement that is being read, if there is one."""
        return self._workflow.config if self._workflow.modifier.skip_configfile else None

    @property
    def moves_paths(self) -> bool:
        """Say whether a `module` statement puts the rules' files in another place."""
        return bool(self._workflow.modifier.path_modifier.replace_prefix(paths.RECORDS) != paths.RECORDS)

    @property
    def configfiles(self) -> list[str]:
        """Return the files of any `configfile` before an `include` of the workflow, and then those of the flag."""
        flagged = list(self._workflow.config_settings.configfiles or ())
        stated = self._workflow.configfiles[len(flagged) :] if self._workflow.modifier.is_main_snakefile() else []
        return [*stated, *flagged]

    @property
    def overrides(self) -> Mapping[str, Any]:
        """Return the keys that were set with `--config`."""
        return self._workflow.config_settings.config or {}

    @property
    def on_node(self) -> bool:
        """Say whether this Snakemake was started by another to run one job, as it is on a cluster's node."""
        return bool(self._workflow.remote_exec or self._workflow.subprocess_exec)

    @property
    def deployment(self) -> set[str]:
        """Return the methods that `--sdm` names, such as `conda`."""
        return {method.item_to_choice() for method in self._workflow.deployment_settings.deployment_method}

    @property
    def images(self) -> set[str]:
        return {rule.container_img for rule in self._workflow.rules if _kind(rule)}

    def named_inputs(self, function: Callable[[Any], Mapping[str, Any]]) -> Any:
        from snakemake.io import unpack

        return unpack(function)

    def kind_of(self, rule: str) -> str | None:
        return _kind(self._workflow.get_rule(rule))

    @property
    def submits_jobs(self) -> bool:
        return bool(self._workflow.non_local_exec)

    @property
    def is_dry_run(self) -> bool:
        return bool(self._workflow.output_settings.dryrun)

    @property
    def is_survey(self) -> bool:
        """Say whether the DAG is built to describe the results, as for `--report` or `--summary`, and not to run."""
        return self._workflow.execution_settings is None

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
        """Return the job kinds and the files that the user forces, or None if that is all of them."""
        settings = self._workflow.dag_settings
        names = (*settings.forcerun, *((settings.forcetargets and settings.targets) or ()))
        if settings.forceall:
            return None
        kinds = {self.kind_of(name) for name in names if self._workflow.is_rule(name)}
        return {*filter(None, kinds), *(os.path.normpath(name) for name in names if not self._workflow.is_rule(name))}

    def run_only(self, outputs: Iterable[str]) -> None:
        """Make the jobs that write these files run, and stop Snakemake from rerunning any other by itself."""
        self._workflow.dag.forcefiles.update(outputs)
        metadata = self._workflow.persistence
        incomplete = metadata.incomplete

        def for_others(question: Callable[..., Any]) -> Callable[..., Any]:
            return lambda job, file=None: () if _kind(job.rule) else question(job, file)

        async def incomplete_of_others(job: Any) -> Any:
            return [] if _kind(job.rule) else await incomplete(job)

        for name in _RERUN_QUESTIONS:
            setattr(metadata, name, for_others(getattr(metadata, name)))
        metadata.incomplete = incomplete_of_others

    def spare(self, outputs: Collection[str]) -> None:
        """Keep Snakemake from deleting these outputs before their jobs run and after those fail, and from touching any.

        Its own `update` flag would spare a file by copying it. A touch would make the next run hash the file again.
        """
        from snakemake.dag import DAG
        from snakemake.jobs import Job

        remove, cleanup, check = Job.remove_existing_output, Job.cleanup, DAG.check_and_touch_output

        async def remove_others(job: Any) -> None:
            if not _kind(job.rule):
                await remove(job)
                return
            for path in (*job.output, *job.log):
                if path not in outputs:
                    await path.remove(remove_non_empty_dir=False)

        async def clean_others(job: Any, skip_outputs: Iterable[str]) -> None:
            await cleanup(job, [*skip_outputs, *(path for path in job.output if path in outputs)])

        async def check_only(dag: Any, job: Any, **options: Any) -> None:
            untouched = {"no_touch": True, "check_output_mtime": False} if _kind(job.rule) else {}
            await check(dag, job, **options | untouched)

        Job.remove_existing_output, Job.cleanup, DAG.check_and_touch_output = remove_others, clean_others, check_only

    def keep_local(self, kinds: Collection[str]) -> None:
        """Once every rule is read and has its name, make those of these kinds run on the submit host.

        An `include` brings no default target, so `all` becomes that then if there is no other.
        """
        workflow, check = self._workflow, self._workflow.check

        def settle() -> None:
            workflow.localrules(*(rule.name for rule in workflow.rules if _kind(rule) in kinds))
            workflow.default_target = workflow.default_target or "all"
            check()

        workflow.check = settle

    def before_changes(self, prepare: Callable[[], None]) -> None:
        """Call a function before Snakemake runs jobs or deletes results, but not for the likes of `--lint`."""

        def prepared(action: Callable[..., Any]) -> Callable[..., Any]:
            def act(*arguments: Any, **options: Any) -> Any:
                prepare()
                return action(*arguments, **options)

            return act

        for name in ("execute", "delete_output"):
            setattr(self._workflow, name, prepared(getattr(self._workflow, name)))

    def around_jobs(self, run: Callable[[Callable[[], bool]], bool]) -> None:
        """Leave the run to a function, whose argument runs the jobs and says whether all succeeded.

        `onstart` and the other hooks cannot serve, as Snakemake ignores those of a module.
        """
        from snakemake.scheduling.job_scheduler import JobScheduler

        schedule = JobScheduler.schedule
        JobScheduler.schedule = lambda scheduler: run(lambda: schedule(scheduler))

    def pace(self, pacer: Pacer) -> None:
        """Let the scheduler start only the jobs that a pacer admits, and fail the run if that refuses any.

        A scheduler plugin could hold jobs back, but it cannot end the run, which would wait for refused jobs forever.
        """
        from snakemake.scheduling.job_scheduler import JobScheduler

        def record(job: Any) -> str:
            first = next(iter(job)) if job.is_group() else job
            return str(first.output.record if _kind(first.rule) else id(first))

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

    def unlock(self) -> None:
        self._workflow.persistence.unlock()


def refuse(error: Exception) -> NoReturn:
    """End the run with one message. Snakemake would add a traceback to any exception, SystemExit included."""
    print(f"error: {disks.explain_full(error) or error}", file=sys.stderr, flush=True)
    os._exit(1)
