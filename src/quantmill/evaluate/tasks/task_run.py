"""This module joins a task to the file that answers it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lm_eval.api.model import CachingLM

from quantmill import paths
from quantmill.config.accuracy import Task
from quantmill.evaluate.tasks import data, index, task_loader
from quantmill.evaluate.tasks.model import BOS_POLICY, RuntimeLM
from quantmill.evaluate.tasks.served import ServedLM
from quantmill.jobs.backend import runner_for
from quantmill.jobs.harness import Job
from quantmill.records.accuracy import Protocol, Run, TaskDataResult
from quantmill.records.results import EngineInfo, FileResult
from quantmill.records.vllm import LOAD, VLLM, LoadResult
from quantmill.schema import fingerprint

_ANSWERS_VERSION = 2  # Raise it when a request would get another answer, so that no stored one is used.


@dataclass
class TaskRun:
    job: Job
    engine: EngineInfo
    loaded: task_loader.LoadedTask
    lm: Any  # It stores each answer as it is given, and asks the model only for those that it lacks.

    def describe(self) -> Run:
        """Describe how the task was run. Call this once its requests are built."""
        task, members = self.loaded.task, self.loaded.tasks
        cut, merged = (
            {(name, r.doc_id) for name, member in members.items() for r in member.instances if holds(*r.args)}
            for holds in (self.lm.is_cut, self.lm.is_merged)
        )
        merging = (
            f"{task.alias or task.name}: in {len(merged)} items a choice merges with the prompt's last token, and is "
            "scored from the token before, which counts against it; give the task a `target_delimiter`"
        )
        warning = (
            f"{task.alias or task.name}: {len(cut)} prompts lost their start to fit the {self.lm.max_length} tokens "
            f"of {self.job.spec.key['model']}; lower `num_fewshot` or `max_tokens`"
        )
        dropping = (
            f"{task.alias or task.name}: the chat template of {self.job.spec.key['model']} takes no system turn, so as "
            "in lm-eval the task's description is left out; run the task without `chat_template` to include it"
        )
        protocol = Protocol(
            task=task.name,
            lm_eval=version("lm-eval"),
            data_sha256=self.job.result("data", TaskDataResult).sha256,
            num_fewshot=max(member.config.num_fewshot for member in members.values()),
            chat_template=task.chat_template,
            bos=BOS_POLICY,
            max_tokens=task.max_tokens,
        )
        return Run(
            protocol=protocol,
            bos_added=self.lm.adds_bos,
            truncated=len(cut),
            engine=self.engine,
            warnings=[warning] * bool(cut) + [merging] * bool(merged) + [dropping] * self.lm.drops_system,
        )


@contextmanager
def open_run(job: Job) -> Iterator[TaskRun]:
    task = Task.model_validate(job.spec.settings["task"])
    is_served = LOAD in job.spec.parents and job.result(LOAD, LoadResult).status == "loaded"
    runner = runner_for(VLLM) if is_served else job.backend
    owner, engine = [job.result("file", FileResult).sha256, runner.identity(job), _ANSWERS_VERSION], runner.info(job)
    store = Path(paths.ANSWERS.format(**job.spec.key, owner=fingerprint([owner, engine.backend])[:12]))
    with task_loader.explained(task), ExitStack() as stack:
        model = ServedLM(job) if is_served else RuntimeLM(*stack.enter_context(job.backend.open(job)))
        loaded = task_loader.load(task, index.define(task), data.fetched(job.file("data")))
        lm = CachingLM(model, str(store))
        with closing(lm.dbdict):
            yield TaskRun(job, engine, loaded, lm)
