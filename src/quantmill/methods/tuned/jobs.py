"""These jobs turn a calibration and an allocation into a tuned GGUF. Each imports torch only when it runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.calibration.costs import gathers
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.store import SWEEP, Statistics
from quantmill.calibration.sweep import Sweep
from quantmill.config.corpora import DEFAULT_LENGTH
from quantmill.config.expansion import Variant
from quantmill.config.methods import GGUF
from quantmill.corpus import windows
from quantmill.evaluate import verify
from quantmill.evaluate.divergence import against_reference
from quantmill.jobs.graph import PlannedModel
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods import hollow
from quantmill.methods.statistics import Parents, ShareResult, model_and_text, share_kind, shares_of
from quantmill.methods.tuned import costs, effort_costs
from quantmill.records.allocation import Allocation
from quantmill.records.jobs import Manifest, Record
from quantmill.records.results import CorpusResult, EffortStage, FileResult
from quantmill.schema import Strict, fingerprint

if TYPE_CHECKING:
    from quantmill.methods.tuned.writer import GgufWriter

_TRAINING_SIZES = 4  # By default, high effort takes this many times the text of the calibration.


class RoundSettings(Strict):
    label: str | None  # The file's header names this recipe.
    effort: str = "normal"


def effort_parents(model: PlannedModel, variant: Variant) -> Parents:
    """Add the text of high effort and the teacher's states on it, which all sizes share, and what judges the result."""
    name, text = str(variant.calibration), model.texts[str(variant.calibration)]
    tokens = variant.tokens or _TRAINING_SIZES * text.samples * (text.length or DEFAULT_LENGTH)
    walked = {"corpus": model.training_corpus(name, tokens), "weights": model.walkable()}
    held_out = against_reference(model.whole, name, held_out=True)
    return walked | {
        "teacher": model.add("teacher", [walked["corpus"].key["corpus"]], **walked),
        "held_out": held_out["corpus"],
        "reference_scores": held_out["reference_scores"],
    }


def _teach(job: Job) -> ShareResult:
    """Store the unquantized model's last hidden states on the training text."""
    from quantmill.methods.tuned.teacher import write_states

    with model_and_text(job) as source, files.resumable(job.spec.link.artifact, _identity(job)) as work:
        write_states(source, work, Manifest.load().max_memory_bytes(job.spec.link))
    return ShareResult()


def _round(job: Job) -> FileResult:
    """Round the reference as allocated, or gather what other jobs rounded. The file is named once it is read back."""
    settings, stages = RoundSettings.model_validate(job.spec.settings), list[EffortStage]()
    with job.output() as path:
        if settings.effort == "high":
            stages = _with_effort(job, path, settings.label)
        else:
            _writer(job).write(path, settings.label, shares_of(job))
        sweep = Sweep.load(job.file("statistics") / SWEEP)
        made = verify.read_back(job.engine, path, "tuned", recipe=False, sweep=sweep)
    made = made.model_copy(update={"effort": stages})
    if "unpadded" not in job.spec.parents:
        return made
    parameters = job.result("unpadded", FileResult).parameters  # The zeros cost bits, but are no weights.
    return made.model_copy(update={"parameters": parameters, "bpw": made.bpw * made.parameters / parameters})


def _with_effort(job: Job, output: Path, label: str | None) -> list[EffortStage]:
    from quantmill.methods.tuned.effort import Effort, HeldOut

    every, sources = windows.load(job.file("held_out")), job.result("held_out", CorpusResult).sources
    chosen = [every[index] for index in windows.held_out(len(every), len(every[0].tokens))]
    domains = [window.domain or f"source {window.source + 1} of {len(sources)}" for window in chosen]
    held_out, folder = (
        HeldOut(chosen, domains, job.file("reference_scores")),
        job.spec.link.artifact.with_suffix(".effort"),
    )
    with model_and_text(job) as source, files.resumable(folder, _identity(job)) as work:
        stages = Effort(_writer(job), source, job.file("teacher"), held_out, work).write(output, label, shares_of(job))
    files.remove(folder)
    return stages


def _identity(job: Job) -> str:
    """Name a job's work by its settings and by what its parents gave, so that only the same work is taken up again."""
    parents = (parent.stored() for parent in job.spec.parents.values() if parent.is_lasting)
    return fingerprint([job.spec.link.fingerprint, Record.inputs_digest(parents)])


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
    JobKind(
        "tuned",
        ("model", "variant"),
        _round,
        FileResult,
        effort_costs.tuning,
        outputs=(paths.TUNED_GGUF,),
        format=GGUF,
        gpu=lambda spec: GpuUse.NONE if gathers(spec) and "teacher" not in spec.parents else GpuUse.ONE,
    ),
    share_kind(
        "round_blocks", ("model", "variant", "share"), _round_blocks, cost=costs.rounding, outputs=(paths.TUNED_SHARE,)
    ),
    JobKind(
        "teacher",
        ("model", "corpus"),
        _teach,
        ShareResult,
        effort_costs.teaching,
        outputs=(paths.TEACHER_STATES,),
        gpu=GpuUse.ONE,
        intermediate=True,
    ),
)
