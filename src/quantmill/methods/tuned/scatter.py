"""This module shares a calibration or a rounding among several jobs, each with a range of blocks.

Hidden states go forwards through one job after another, and gradients come back the same way. That is all that one
block needs of the others, so the ranges are then measured side by side. Rounding needs only a range's own statistics.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantmill import files, paths
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods.tuned import costs, jobs
from quantmill.methods.tuned.shares import Share
from quantmill.records.jobs import Link
from quantmill.schema import Strict

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel

Parents = dict[str, Link]


class ShareResult(Strict):
    """A share leaves only its file."""


def add_calibration(model: "PlannedModel", corpus: str, parents: Parents) -> Parents:
    """Add the shares of a calibration, if the model has any, and return them as parents of the job that gathers."""
    if not (shares := _shares(model)):
        return {}
    add = partial(_add, model, corpus, {}, parents)
    entering: list[Parents] = [{}]  # Each of these gives the hidden states that enter a share, or the head.
    for share in shares:
        entering.append({"hidden": add("forwards", share, entering[-1])})
    leaving: list[Parents] = [{}]  # Each of these gives the gradients at the start of a share, or of the head.
    for share in reversed([*shares, Share(len(shares), len(shares))]):
        leaving.insert(0, {"gradients": add("backwards", share, entering[share.number] | leaving[0])})
    gathered = entering[-1] | leaving[0]
    for share in shares:
        passed = entering[share.number] | leaving[share.number + 1]
        gathered[f"blocks_{share.number}"] = add("calibrate_blocks", share, passed)
        gathered |= {f"{role}_{share.number}": link for role, link in passed.items()}  # The gathering deletes them.
    return gathered


def add_rounding(model: "PlannedModel", variant: str, settings: Mapping[str, Any], parents: Parents) -> Parents:
    """Add the shares of a rounding, if the model has any, and return them as parents of the job that gathers."""
    add = partial(_add, model, variant, settings, parents, "round_blocks")
    return {f"blocks_{share.number}": add(share, {}) for share in _shares(model)}


def _shares(model: "PlannedModel") -> list[Share]:
    count = min(model.config.scatter, model.pin.shape.layers or model.config.scatter)
    return [Share(number, count) for number in range(count)] if count > 1 else []


def _add(
    model: "PlannedModel",
    name: str,
    settings: Mapping[str, Any],
    common: Parents,
    kind: str,
    share: Share,
    own: Parents,
) -> Link:
    return model.add(kind, [name, share.name], {**settings, "share": list(share)}, **common, **own)


def _given(job: Job, role: str) -> Path | None:
    return job.file(role) if role in job.spec.parents else None


def _forwards(job: Job) -> ShareResult:
    with job.output() as path, files.scratch(job.spec.link.artifact) as work, jobs.calibration(job, work) as found:
        found.pass_forwards(Share.of_job(job.spec), _given(job, "hidden")).replace(path)
    return ShareResult()


def _backwards(job: Job) -> ShareResult:
    with job.output() as path, files.scratch(job.spec.link.artifact) as work, jobs.calibration(job, work) as found:
        found.pass_backwards(Share.of_job(job.spec), _given(job, "hidden"), _given(job, "gradients")).replace(path)
    return ShareResult()


def _calibrate_blocks(job: Job) -> ShareResult:
    with jobs.resumed_calibration(job) as found:
        found.run_blocks(Share.of_job(job.spec), _given(job, "hidden"), job.file("gradients"))
    return ShareResult()


def _round_blocks(job: Job) -> ShareResult:
    with job.output() as path:
        jobs.rounding(job).write_share(Share.of_job(job.spec), path)
    return ShareResult()


KINDS = tuple(
    JobKind(
        name,
        ("model", of, "share"),
        run,
        ShareResult,
        cost,
        (output,),
        gpu=GpuUse.ONE,
        intermediate=True,
        share=True,
    )
    for name, of, run, cost, output in (
        ("forwards", "corpus", _forwards, costs.forwards, paths.HIDDEN_STATES),
        ("backwards", "corpus", _backwards, costs.backwards, paths.GRADIENTS),
        ("calibrate_blocks", "corpus", _calibrate_blocks, costs.calibration, paths.STATISTICS_SHARE),
        ("round_blocks", "variant", _round_blocks, costs.rounding, paths.TUNED_SHARE),
    )
)
