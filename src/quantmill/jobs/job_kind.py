"""A job kind is a step whose functions take a running job and its workload."""

from quantmill.jobs.costs import Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.records.steps import GpuUse, HeaderUse, Step

__all__ = ["GpuUse", "HeaderUse", "JobKind"]


class JobKind(Step[Job, Workload, Cost]):
    """Modules register their steps as this class, so that the types of `run` and `cost` are checked."""
