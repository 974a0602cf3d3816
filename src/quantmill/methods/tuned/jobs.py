"""These jobs turn a calibration into a tuned GGUF. Each imports torch only when it runs."""

from typing import TYPE_CHECKING, Any

from quantmill import files, paths
from quantmill.calibration.costs import gathers
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.store import SWEEP, Statistics
from quantmill.calibration.sweep import Sweep
from quantmill.config import hardware
from quantmill.config.expansion import Keep, Target
from quantmill.config.methods import GGUF
from quantmill.evaluate import verify
from quantmill.jobs.costs import trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods import hollow
from quantmill.methods.statistics import ShareResult, model_and_text, share_kind, shares_of
from quantmill.methods.tuned import allocation, budget, costs, header_room
from quantmill.records.allocation import Allocation
from quantmill.records.jobs import Manifest
from quantmill.records.results import (
    AllocateResult,
    BudgetResult,
    FileResult,
)
from quantmill.records.vision import ProjectorResult
from quantmill.schema import Strict

if TYPE_CHECKING:
    from quantmill.methods.tuned.writer import GgufWriter


class BudgetSettings(Strict):
    target: Target
    keep: list[Keep]
    devices: list[dict[str, Any]] = []  # These are the fields of each device that a `fit` target names.
    added_header_bytes: int = 0


class AllocateSettings(Strict):
    fold: bool


class RoundSettings(Strict):
    label: str | None  # The file's header names this recipe.
    effort: str = "normal"


def _resolve_budget(job: Job) -> BudgetResult:
    """Turn a tuned variant's target into bytes, and refuse one that cannot be met."""
    settings = BudgetSettings.model_validate(job.spec.settings)
    devices = [hardware.Device(**fields) for fields in settings.devices]
    wide = job.result("reference", FileResult).wide_tensors
    eyes = job.result("projector", ProjectorResult) if "projector" in job.spec.parents else None
    taken_bytes = eyes.bytes + eyes.working_bytes if eyes else 0
    unpadded = job.file("unpadded") if "unpadded" in job.spec.parents else None
    reference, added_bytes = job.file("reference"), settings.added_header_bytes
    return budget.resolve(
        job.engine, reference, settings.target, settings.keep, devices, wide, taken_bytes, unpadded, added_bytes
    )


def _allocate(job: Job) -> AllocateResult:
    """Give each tensor of a tuned variant its type."""
    bounds, statistics = header_room.narrowed(job), Statistics.load(job.file("statistics"))
    chosen = allocation.allocate(bounds, statistics, fold=AllocateSettings.model_validate(job.spec.settings).fold)
    choices = chosen.tensors
    with job.output() as path:
        chosen.save(path)
    return AllocateResult(
        target=bounds.target,
        short=sum(bounds.options[name][choice.type] for name, choice in choices.items()) < bounds.least_bytes,
        plain_tensors={name: choice.reason for name, choice in choices.items() if choice.reason},
        unmeasured_tensors=[name for name, choice in choices.items() if not choice.measured],
        unreached_experts={name: own.unreached_experts for name, own in choices.items() if own.unreached_experts},
        raised_tensors=[name for name, choice in choices.items() if choice.raised],
    )


def _round(job: Job) -> FileResult:
    """Round the reference as allocated, or gather what other jobs rounded. The file is named once it is read back."""
    settings = RoundSettings.model_validate(job.spec.settings)
    with job.output() as path:
        if settings.effort == "high":
            with model_and_text(job) as source, files.scratch(job.spec.link.artifact) as scratch:
                _writer(job).write_in_order(path, settings.label, source, scratch)
        else:
            _writer(job).write(path, settings.label, shares_of(job))
        sweep = Sweep.load(job.file("statistics") / SWEEP)
        made = verify.read_back(job.engine, path, "tuned", recipe=False, sweep=sweep)
    if "unpadded" not in job.spec.parents:
        return made
    parameters = job.result("unpadded", FileResult).parameters  # The zeros cost bits, but are no weights.
    return made.model_copy(update={"parameters": parameters, "bpw": made.bpw * made.parameters / parameters})


def _round_blocks(job: Job) -> ShareResult:
    with job.output() as path:
        _writer(job).write_share(BlockRange.of_job(job.spec.settings), path)
    return ShareResult()


def _writer(job: Job) -> "GgufWriter":
    from quantmill.methods.tuned.writer import GgufWriter

    statistics, chosen = Statistics.load(job.file("statistics")), Allocation.load(job.file("allocation"))
    limit_bytes = Manifest.load().max_memory_bytes(job.spec.link)
    return GgufWriter(job.engine, job.file("reference"), statistics, chosen, limit_bytes, hollow.reference_tensors(job))


KINDS = (
    JobKind("budget", ("model", "variant"), _resolve_budget, BudgetResult, trivial, local=True, restorable=True),
    JobKind(
        "allocate",
        ("model", "variant"),
        _allocate,
        AllocateResult,
        trivial,
        outputs=(paths.ALLOCATION,),
        holds=header_room.holds,
        local=True,
    ),
    JobKind(
        "tuned",
        ("model", "variant"),
        _round,
        FileResult,
        costs.rounding,
        outputs=(paths.TUNED_GGUF,),
        format=GGUF,
        gpu=lambda spec: GpuUse.NONE if gathers(spec) else GpuUse.ONE,
    ),
    share_kind(
        "round_blocks", ("model", "variant", "share"), _round_blocks, cost=costs.rounding, outputs=(paths.TUNED_SHARE,)
    ),
)
