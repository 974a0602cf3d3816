"""A row can be the best of several tuned files, as measured on the held-out windows of its calibration.

The reported KLD has no part in that choice.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.config.expansion import Variant
from quantmill.config.methods import GGUF
from quantmill.evaluate.divergence import against_reference
from quantmill.jobs.costs import PYTHON_BYTES, Cost, trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.model import experts
from quantmill.records.allocation import Allocation
from quantmill.records.experts import Candidate
from quantmill.records.jobs import Link
from quantmill.records.results import AllocateResult, Divergence, FileResult

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel

# A file is assumed to have this many times the KLD on other text that it has on windows like those of its calibration.
EASIER = 1.15
_STANDARD_ERRORS = 1.645  # The true KLD is below the measured one plus this many standard errors, 19 times in 20.
_UNKNOWN_ERROR = 0.1  # One document gives no standard error, and this share of its KLD stands for it.

Tried = tuple[Variant, dict[str, Link]]  # These are a candidate, and the jobs that make and measure it by their roles.


def upper_bound(kld: float, stderr: float | None) -> float:
    """Return the most KLD to expect on other text, given that on the held-out windows."""
    return EASIER * (kld + _STANDARD_ERRORS * (_UNKNOWN_ERROR * kld if stderr is None else stderr))


def measured(model: "PlannedModel", candidate: Variant, made: dict[str, Link]) -> Tried:
    """Add the job that measures a candidate against the whole model."""
    corpus = str(candidate.calibration)
    inputs = {"engine": model.engine, "file": made["file"], **against_reference(model.whole, corpus, held_out=True)}
    divergence = model.add("divergence", [candidate.name, corpus], {"held_out": True}, **inputs)
    return candidate, made | {"divergence": divergence}


def add_choice(model: "PlannedModel", variant: Variant, tried: Sequence[Tried]) -> dict[str, Link]:
    """Add the jobs that choose a candidate and give it the variant's name."""

    def numbered(role: str, own: str) -> dict[str, Link]:
        return {f"{role}_{number}": jobs[own] for number, (_, jobs) in enumerate(tried)}

    left = [each.pruning and experts.of_variant(model.pin, each.pruning).model_dump() for each, _ in tried]
    settings: dict[str, object] = {"corpus": variant.calibration, "pruned_experts": left}
    parents = numbered("allocation", "allocation") | numbered("divergence", "divergence")
    made = numbered("candidate", "file")
    if variant.target and variant.target.kld:
        settings["kld"] = variant.target.kld
        parents |= made
    choice = model.add("choose", [variant.name], settings, **parents)
    return {"file": model.add("chosen", [variant.name], choice=choice, **made), "allocation": choice}


def best(found: Sequence[Candidate], most_kld: float | None) -> int:
    """Return the index of the smallest file that is surely within `most_kld`, or else of the one with the least KLD."""
    numbers = range(len(found))
    within = [at for at in numbers if most_kld and upper_bound(found[at].kld, found[at].kld_stderr) <= most_kld]
    return min(within, key=lambda at: found[at].bytes or 0) if within else min(numbers, key=lambda at: found[at].kld)


def _candidate(job: Job, number: int) -> Candidate:
    settings, own = job.spec.settings, job.result(f"divergence_{number}", Divergence)
    left = settings["pruned_experts"][number]
    found = Candidate(
        pruned_experts=left, corpus=settings["corpus"], kld=own.kld, kld_stderr=own.kld_stderr, chosen=False
    )
    if "kld" not in settings:
        return found
    choices = Allocation.load(job.file(f"allocation_{number}")).tensors.values()
    is_highest = all(choice.predicted_kld[choice.type] == min(choice.predicted_kld.values()) for choice in choices)
    size_bytes = job.result(f"candidate_{number}", FileResult).bytes
    return found.model_copy(update={"bytes": size_bytes, "is_highest": is_highest})


def _choose(job: Job) -> AllocateResult:
    """Take the allocation of the best candidate, and note what each one measured."""
    found = [_candidate(job, number) for number in range(len(job.spec.settings["pruned_experts"]))]
    chosen = best(found, job.spec.settings.get("kld"))
    found[chosen] = found[chosen].model_copy(update={"chosen": True})
    files.copy(job.file(f"allocation_{chosen}"), job.spec.link.artifact)
    return job.result(f"allocation_{chosen}", AllocateResult).model_copy(update={"candidates": found})


def _take(job: Job) -> FileResult:
    """Copy the chosen file. A link would not do, as its header may be edited in place."""
    chosen = next(at for at, each in enumerate(job.result("choice", AllocateResult).candidates) if each.chosen)
    files.copy(job.file(f"candidate_{chosen}"), job.spec.link.artifact)
    return job.result(f"candidate_{chosen}", FileResult)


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
