"""Events tell the display what a run does. Snakemake sends each as one marked line of standard error."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from quantmill import text
from quantmill.jobs import progress
from quantmill.records.jobs import Spec
from quantmill.records.results import Divergence, FileResult
from quantmill.schema import Strict
from quantmill.workflow.rules import Rules

MARK = "\0"


class Event(Strict):
    kind: Literal["planned", "started", "finished", "failed", "idle", "catalog"]
    log: str = ""  # The path of a job's log identifies the job.
    title: str = ""
    jobs: int = 0
    seconds: float = 0  # This is the estimated time of the job, or of all planned jobs.
    queued: bool = False  # The job was submitted to a cluster, where it may wait.
    result: str = ""
    messages: list[str] = []

    def send(self) -> None:
        sys.stderr.write(f"{MARK}{self.model_dump_json()}\n")
        sys.stderr.flush()


class Reporter:
    """The reporter listens to Snakemake's logger plugin, and sends an event in place of each entry about a job."""

    def __init__(self, plan: Rules) -> None:
        self._plan = plan
        self._seconds: dict[str, float] = {}  # These are the estimated times of the due jobs, by their fingerprints.
        self._jobs: dict[int, Spec] = {}  # These are the running jobs, by Snakemake's numbers.

    def planned(self, due: Sequence[Spec]) -> None:
        """Announce the jobs of a run that is about to start, and have them send their progress to the display."""
        os.environ |= progress.FOR_DISPLAY
        for spec in due:
            self._seconds[spec.link.fingerprint] = self._plan.estimated_seconds(spec)
            with suppress(OSError):
                progress.file_for(spec.link.log).unlink()  # A killed run may have left it.
        snakemake, seconds = self._plan.snakemake, sum(self._seconds.values())
        jobs = snakemake.job_count()  # A flag such as `--until` may leave none.
        Event(kind="planned" if jobs else "idle", jobs=jobs, seconds=seconds, log=snakemake.log_file).send()

    def idle(self) -> None:
        Event(kind="idle").send()

    def started(self, number: int, rule: str, wildcards: Mapping[str, str], *, local: bool) -> None:
        if not self._plan.snakemake.kind_of(rule):
            return
        self._jobs[number] = self._plan.job_of_rule(rule, wildcards)
        link = self._jobs[number].link
        queued = self._plan.snakemake.submits_jobs and not local
        seconds = self._seconds.get(link.fingerprint, 0)
        Event(kind="started", log=link.log, title=link.title, seconds=seconds, queued=queued).send()

    def finished(self, number: int) -> None:
        """Send the job's result. Its warnings go along, because those of a job on a node were printed elsewhere."""
        spec = self._jobs.pop(number, None)
        if not spec:
            return
        link = spec.link
        result = link.find(spec.kind.result)
        warnings = [f"warning: {warning}" for warning in getattr(result, "warnings", ())]
        Event(kind="finished", log=link.log, result=_describe(spec, result), messages=warnings).send()

    def failed(self, number: int) -> None:
        spec = self._jobs.pop(number, None)
        if not spec:
            return
        error = spec.link.error()
        errors = [f"error: {spec.link.title}: {error}"] if error else []
        Event(kind="failed", log=spec.link.log, messages=errors).send()


def _describe(spec: Spec, result: Strict | None) -> str:
    """Return the figures of a job that makes or scores a file, which are worth showing before the run ends."""
    if isinstance(result, FileResult):
        return f"{text.size(result.bytes)}, {result.bpw:.2f} bpw"
    if isinstance(result, Divergence) and "file" in spec.parents and (file := spec.parents["file"].find(FileResult)):
        kld = text.with_error(result.kld, result.kld_stderr)
        return f"{text.size(file.bytes)}, KLD {kld}, same top token {result.top1:.1%}"
    return ""
