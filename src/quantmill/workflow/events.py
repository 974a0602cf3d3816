"""This module tells the display what a run does. Snakemake sends each event as one marked line of standard error."""

import os
import sys
from collections.abc import Sequence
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
    """This follows Snakemake's log, and sends an event in place of each entry about a job."""

    def __init__(self, plan: Rules) -> None:
        self._plan = plan
        self._jobs: dict[int, Spec] = {}  # These are the running jobs, by Snakemake's numbers.

    def executing(self) -> None:
        os.environ |= {progress.VARIABLE: progress.SHOWN, "TQDM_DELAY": "0", "TQDM_MININTERVAL": "1"}

    def idle(self) -> None:
        Event(kind="idle").send()

    def started(self, number: int, param: str, *, local: bool) -> None:
        spec = self._jobs[number] = Spec.model_validate_json(param)
        link = spec.link
        with suppress(OSError):
            progress.file_for(link.log).unlink()  # A killed run may have left it.
        Event(
            kind="started", log=link.log, title=link.title, seconds=seconds(self._plan, [spec]), queued=not local
        ).send()

    def finished(self, number: int) -> None:
        """Send the job's result. Its warnings go along, because those of a job on a node were printed elsewhere."""
        if not (spec := self._jobs.pop(number, None)):
            return
        link = spec.link
        result = link.find(spec.kind.result)
        warnings = [f"warning: {warning}" for warning in getattr(result, "warnings", ())]
        Event(kind="finished", log=link.log, result=_describe(spec, result), messages=warnings).send()

    def failed(self, number: int) -> None:
        if spec := self._jobs.pop(number, None):
            errors = [f"error: {spec.link.title}: {error}"] if (error := spec.link.error()) else []
            Event(kind="failed", log=spec.link.log, messages=errors).send()


def seconds(plan: Rules, jobs: Sequence[Spec]) -> float:
    """Return the estimated time of these jobs, if they run one after another."""
    total = 0.0
    for spec in jobs:
        request = plan.request(spec)
        work = plan.machine.workloads.of(spec, request.threads, gpu=bool(request.resources["gpu"]))
        total += spec.kind.cost(work).seconds
    return total


def _describe(spec: Spec, result: Strict | None) -> str:
    """Return the figures of a job that makes or scores a file, which are worth showing before the run ends."""
    if isinstance(result, FileResult):
        return f"{text.size(result.bytes)}, {result.bpw:.2f} bpw"
    if isinstance(result, Divergence) and "file" in spec.parents and (file := spec.parents["file"].find(FileResult)):
        kld = text.with_error(result.kld, result.kld_stderr)
        return f"{text.size(file.bytes)}, KLD {kld}, same top token {result.top1:.1%}"
    return ""
