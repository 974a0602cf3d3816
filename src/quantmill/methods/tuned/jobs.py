"""This module has the four jobs that make a tuned file. Each imports torch only when it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.config import hardware
from quantmill.config.expansion import Keep, Target
from quantmill.corpus import windows
from quantmill.evaluate import verify
from quantmill.evaluate.first_tokens import Sweep
from quantmill.evaluate.vision.calibration import embeddings_for
from quantmill.jobs.costs import trivial
from quantmill.jobs.harness import Job
from quantmill.methods.tuned import allocating, budget, costs, header_room
from quantmill.methods.tuned.statistics import SWEEP, Statistics
from quantmill.model import folder
from quantmill.records.allocation import Allocation
from quantmill.records.jobs import Manifest
from quantmill.records.results import (
    AllocateResult,
    BudgetResult,
    CalibrateResult,
    CorpusResult,
    FileResult,
    WeightsResult,
)
from quantmill.records.vision import ProjectorResult
from quantmill.registry.job_kind import GpuUse, JobKind
from quantmill.registry.method import GGUF
from quantmill.schema import fingerprint

if TYPE_CHECKING:
    from quantmill.methods.tuned.calibration import Calibration
    from quantmill.methods.tuned.making import Rounding, Source


@contextmanager
def calibration(job: Job, work: Path) -> Iterator["Calibration"]:
    """Yield the calibration of a job's model on its corpus, which writes into the folder `work`."""
    from quantmill.methods.tuned import making

    limit_bytes = Manifest.load().max_memory_bytes(job.spec.link)
    with (
        _source(job) as source,
        making.calibration(job.engine, source, job.file("reference"), work, limit_bytes) as found,
    ):
        yield found


@contextmanager
def _source(job: Job) -> Iterator["Source"]:
    from quantmill.methods.tuned.making import Source

    model, tokens = job.result("weights", WeightsResult), [window.tokens for window in windows.load(job.file("corpus"))]
    with folder.view(model, job.spec.key["model"], weights=True) as path:
        yield Source(path, tokens, model.trust_remote_code, embeddings_for(job))


@contextmanager
def resumed_calibration(job: Job) -> Iterator["Calibration"]:
    """Yield a calibration whose folder becomes the job's output. If the job was stopped before, it goes on."""
    link, shared = (
        job.spec.link,
        sorted(parent.fingerprint for parent in job.spec.parents.values() if parent.kind.share),
    )
    inputs = [link.fingerprint, job.result("corpus", CorpusResult).sha256, job.result("reference", FileResult).sha256]
    with files.resumable(link.artifact, fingerprint(inputs + shared)) as work, calibration(job, work) as found:
        yield found


def rounding(job: Job) -> "Rounding":
    from quantmill.methods.tuned.making import Rounding

    statistics, allocation = Statistics.load(job.file("statistics")), Allocation.load(job.file("allocation"))
    limit_bytes = Manifest.load().max_memory_bytes(job.spec.link)
    return Rounding(job.engine, job.file("reference"), statistics, allocation, limit_bytes)


def _shares(job: Job) -> list[Path]:
    """Return the outputs of the jobs that did this one's work on the blocks, in the order of the blocks."""
    count = sum(role.startswith("blocks_") for role in job.spec.parents)
    return [job.file(f"blocks_{number}") for number in range(count)]


def _calibrate(job: Job) -> CalibrateResult:
    """Walk the model's layers, or gather the walks of other jobs, for all that the model's tuned variants need."""
    with resumed_calibration(job) as found:
        if shares := _shares(job):
            found.run_outer(job.file("hidden"), job.file("gradients"), shares)
        else:
            found.run()
    return CalibrateResult(**found.summary)


def _resolve_budget(job: Job) -> BudgetResult:
    """Turn a tuned variant's target into bytes, and refuse one that cannot be met."""
    settings = job.spec.settings
    target, keep = Target.model_validate(settings["target"]), [*map(Keep.model_validate, settings["keep"])]
    devices = [hardware.Device(**fields) for fields in settings.get("devices", ())]
    wide = job.result("reference", FileResult).wide_tensors
    eyes = job.result("projector", ProjectorResult) if "projector" in job.spec.parents else None
    taken_bytes = eyes.bytes + eyes.working_bytes if eyes else 0
    unpadded = job.file("unpadded") if "unpadded" in job.spec.parents else None
    reference, added_bytes = job.file("reference"), settings.get("added_header_bytes", 0)
    return budget.resolve(job.engine, reference, target, keep, devices, wide, taken_bytes, unpadded, added_bytes)


def _allocate(job: Job) -> AllocateResult:
    """Give each tensor of a tuned variant its type."""
    bounds, statistics = header_room.narrowed(job), Statistics.load(job.file("statistics"))
    allocation = allocating.allocate(bounds, statistics, fold=job.spec.settings["fold"])
    choices = allocation.tensors
    with job.output() as path:
        allocation.save(path)
    return AllocateResult(
        target=bounds.target,
        short=sum(bounds.options[name][choice.type] for name, choice in choices.items()) < bounds.least_bytes,
        plain_tensors={name: choice.reason for name, choice in choices.items() if choice.reason},
        unmeasured_tensors=[name for name, choice in choices.items() if not choice.measured],
        unreached_experts={name: found for name, choice in choices.items() if (found := choice.unreached_experts)},
        raised_tensors=[name for name, choice in choices.items() if choice.raised],
    )


def _round(job: Job) -> FileResult:
    """Round the reference as allocated, or gather what other jobs rounded. The file is named once it is read back."""
    with job.output() as path:
        label = job.spec.settings.get("label")
        if job.spec.settings.get("effort") == "high":
            with _source(job) as source, files.scratch(job.spec.link.artifact) as scratch:
                rounding(job).write_in_order(path, label, source, scratch)
        else:
            rounding(job).write(path, label, _shares(job))
        sweep = Sweep.load(job.file("statistics") / SWEEP)
        made = verify.read_back(job.engine, path, "tuned", recipe=False, sweep=sweep)
    if "unpadded" not in job.spec.parents:
        return made
    parameters = job.result("unpadded", FileResult).parameters  # The zeros cost bits, but are no weights.
    return made.model_copy(update={"parameters": parameters, "bpw": made.bpw * made.parameters / parameters})


KINDS = (
    JobKind(
        "calibrate",
        ("model", "corpus"),
        _calibrate,
        CalibrateResult,
        costs.calibration,
        outputs=(paths.STATISTICS,),
        gpu=GpuUse.ONE,
        intermediate=True,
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
    JobKind(
        "tuned",
        ("model", "variant"),
        _round,
        FileResult,
        costs.rounding,
        outputs=(paths.TUNED_GGUF,),
        format=GGUF,
        gpu=lambda spec: GpuUse.NONE if costs.gathers(spec) else GpuUse.ONE,
    ),
)
