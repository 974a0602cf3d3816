"""A job kind is a step whose functions take a running job and its workload."""

from typing import Any, NoReturn

from quantmill.errors import QuantmillError
from quantmill.jobs.costs import Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.records.steps import GpuUse, HeaderUse, Step
from quantmill.schema import Strict

__all__ = ["GpuUse", "HeaderUse", "JobKind", "retired"]


class JobKind(Step[Job, Workload, Cost]):
    """Modules register their steps as this class, so that the types of `run` and `cost` are checked."""


def retired(name: str, wildcards: tuple[str, ...], result: type[Strict], **facts: Any) -> JobKind:
    """Return a kind that is no longer planned and has no rule, so that plans and records that name it still open."""

    def refuse(_job: Job) -> NoReturn:
        raise QuantmillError("this step no longer exists; use `quantmill run`, which plans the present ones")

    return JobKind(name, wildcards, refuse, result, trivial, retired=True, **facts)
