"""These jobs turn a tuned variant's target into a budget, and the budget into a type for each tensor."""

from typing import Any

from quantmill import paths
from quantmill.calibration.store import Statistics
from quantmill.config import hardware
from quantmill.config.expansion import Keep, Target
from quantmill.config.methods import GGUF
from quantmill.jobs.costs import trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import HeaderUse, JobKind
from quantmill.methods.tuned import allocation, budget, header_room
from quantmill.records.allocation import RowSize
from quantmill.records.results import AllocateResult, BudgetResult, FileResult
from quantmill.records.vision import ProjectorResult
from quantmill.schema import Strict


class BudgetSettings(Strict):
    target: Target
    keep: list[Keep]
    devices: list[dict[str, Any]] = []  # These are the fields of each device that a `fit` target names.
    added_header_bytes: int = 0


class AllocateSettings(Strict):
    fold: bool


def _resolve_budget(job: Job) -> BudgetResult:
    """Turn a tuned variant's target into bytes, and refuse one that cannot be met."""
    settings = BudgetSettings.model_validate(job.spec.settings)
    devices = [hardware.Device(**fields) for fields in settings.devices]
    wide = job.result("reference", FileResult).wide_tensors
    eyes = job.result("projector", ProjectorResult) if "projector" in job.spec.parents else None
    taken_bytes = eyes.bytes + eyes.working_bytes if eyes else 0
    unpadded = job.file("unpadded") if "unpadded" in job.spec.parents else None
    return budget.resolve(
        job.engine,
        job.file("reference"),
        settings.target,
        settings.keep,
        devices,
        wide,
        taken_bytes,
        unpadded,
        settings.added_header_bytes,
        job.result("matched", RowSize) if "matched" in job.spec.parents else None,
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


def _read_size(job: Job) -> RowSize:
    """Note the size of a row that another is to match. Unlike the row's file, this note stays on the disk."""
    file = job.result("file", FileResult)
    is_gguf = job.spec.parents["file"].kind.format == GGUF
    return RowSize(bytes=file.bytes, tensor_types=file.tensor_types if is_gguf else {})


KINDS = (
    JobKind(
        "size",
        ("model", "variant"),
        _read_size,
        RowSize,
        trivial,
        local=True,
        reads_header=lambda _: HeaderUse.ARCHITECTURE,
        reads_file=False,
    ),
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
)
