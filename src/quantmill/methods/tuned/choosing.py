"""With `prune_if_better`, a tuned variant is made with and without pruning, and the file that measures best is kept.

Predicted losses cannot decide this, as those of a pruned model say nothing of what its lost experts cost.
The files are measured on the held-out windows of the calibration, so the reported KLD has no part in the choice.
"""

from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.config.expansion import Pruning, Variant
from quantmill.errors import QuantmillError
from quantmill.evaluate.divergence import against_reference
from quantmill.jobs.costs import PYTHON_BYTES, Cost, trivial
from quantmill.jobs.harness import Job
from quantmill.model import experts
from quantmill.records.experts import Candidate
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.results import AllocateResult, Divergence, FileResult
from quantmill.registry.job_kind import JobKind
from quantmill.registry.method import GGUF

if TYPE_CHECKING:
    from quantmill.plan.graph import PlannedModel


def _prunings(variant: Variant) -> list[Pruning]:
    return [Pruning(share=share, calibration=str(variant.calibration)) for share in variant.prune_if_better]


def check_model(variant: Variant, pin: ModelPin) -> None:
    for pruning in _prunings(variant):
        try:
            experts.of_variant(pin, pruning)
        except QuantmillError as error:
            raise QuantmillError(str(error).replace("prune_experts", "prune_if_better")) from error


def add_jobs(model: "PlannedModel", variant: Variant) -> dict[str, Link]:
    """Add the jobs that make and measure each candidate, and those that choose. Shares that prune alike count once."""
    corpus = str(variant.calibration)
    prunings = {experts.of_variant(model.pin, pruning).kept: pruning for pruning in _prunings(variant)}
    made, measured, left = dict[str, Link](), dict[str, Link](), []
    for number, (kept, pruning) in enumerate([("all", None), *prunings.items()]):
        name = f"@{variant.name}@{kept}"
        own = model.make(variant.model_copy(update={"name": name, "pruning": pruning, "prune_if_better": []}))
        inputs = {"engine": model.engine, "file": own["file"], **against_reference(model, corpus, held_out=True)}
        made[f"candidate_{number}"], measured[f"allocation_{number}"] = own["file"], own["allocation"]
        measured[f"divergence_{number}"] = model.add("divergence", [name, corpus], {"held_out": True}, **inputs)
        left.append(pruning and experts.of_variant(model.pin, pruning).model_dump())
    choice = model.add("choose", [variant.name], {"corpus": corpus, "pruned_experts": left}, **measured)
    return {"file": model.add("chosen", [variant.name], choice=choice, **made), "allocation": choice}


def _choose(job: Job) -> AllocateResult:
    """Take the allocation of the candidate with the lowest KLD, and note what each one measured."""
    settings = job.spec.settings
    found = [job.result(f"divergence_{number}", Divergence) for number in range(len(settings["pruned_experts"]))]
    best = min(range(len(found)), key=lambda number: found[number].kld)
    candidates = [
        Candidate(
            pruned_experts=left, corpus=settings["corpus"], kld=own.kld, kld_stderr=own.kld_stderr, chosen=at == best
        )
        for at, (left, own) in enumerate(zip(settings["pruned_experts"], found, strict=True))
    ]
    files.copy(job.file(f"allocation_{best}"), job.spec.link.artifact)
    return job.result(f"allocation_{best}", AllocateResult).model_copy(update={"candidates": candidates})


def _take(job: Job) -> FileResult:
    """Copy the chosen file. A link would not do, as its header may be edited in place."""
    best = next(at for at, each in enumerate(job.result("choice", AllocateResult).candidates) if each.chosen)
    files.copy(job.file(f"candidate_{best}"), job.spec.link.artifact)
    return job.result(f"candidate_{best}", FileResult)


KINDS = (
    JobKind(
        "choose", ("model", "variant"), _choose, AllocateResult, trivial, outputs=(paths.CHOSEN_ALLOCATION,), local=True
    ),
    JobKind(
        "chosen",
        ("model", "variant"),
        _take,
        FileResult,
        lambda work: Cost(work.file_bytes, PYTHON_BYTES, 2 + work.copying_seconds),
        outputs=(paths.CHOSEN_GGUF,),
        format=GGUF,
        most_cores=1,
    ),
)
