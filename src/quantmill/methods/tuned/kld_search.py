"""A `kld` target is met by three roundings, each at a size that the measurements of those before it suggest.

The predicted losses give a curve of KLD against size, whose level and slope the measurements correct.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quantmill import text
from quantmill.calibration.store import Statistics
from quantmill.config.expansion import Variant
from quantmill.jobs.costs import trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.methods.tuned import allocation, candidates
from quantmill.methods.tuned.candidates import upper_bound
from quantmill.quant.allocation import frontier
from quantmill.records.catalog import Flag
from quantmill.records.experts import Candidate
from quantmill.records.jobs import Link
from quantmill.records.results import BudgetResult, Divergence

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel

ROUNDINGS = 3
_SLOPES = (0.5, 3.0)  # The measured KLD is taken to follow a power of the predicted one that is between these.
_CLOSE = 0.1  # Two files whose predictions differ by less than this share say nothing of the slope.
# A size is aimed below the target by these shares of it, and by a part of how far an earlier file was off.
_SHORTFALL, _SAFE_SHORTFALL, _CAUTION = 0.02, 0.1, 0.1


class RoundedSize(NamedTuple):
    predicted: float
    bound: float  # This is the measured KLD, with the allowance for noise and for other text.


def next_prediction(target: float, trials: Sequence[RoundedSize]) -> float:
    """Return the predicted KLD of the file to try next."""
    if not trials:
        return target / upper_bound(1, None)
    logs = [(math.log(max(predicted, 1e-12)), math.log(max(bound, 1e-12))) for predicted, bound in trials]
    slope = 1.0
    if len(logs) > 1 and abs(logs[-1][0] - logs[-2][0]) > _CLOSE:
        slope = float(np.clip((logs[-1][1] - logs[-2][1]) / (logs[-1][0] - logs[-2][0]), *_SLOPES))
    predicted, bound = min(logs, key=lambda pair: abs(pair[1] - math.log(target)))
    miss = bound - math.log(target)
    if within := [trial.bound for trial in trials if trial.bound <= target]:
        # The further a file that is within the target lies below it, the more is lost by going just over.
        shortfall = _SHORTFALL + _CAUTION * min(1, math.log(target / max(*within, 1e-12)))
    else:  # A miss is worse than a few more bytes, and more so at the last chance.
        shortfall = _SAFE_SHORTFALL * len(trials) + miss * (1 if len(trials) == ROUNDINGS - 1 else _CAUTION)
    return math.exp(predicted - (miss + shortfall) / slope)


def add_jobs(
    model: "PlannedModel",
    variant: Variant,
    widest: Link,
    statistics: Link,
    add_rounding: Callable[[Variant, Link], dict[str, Link]],
) -> dict[str, Link]:
    """Add the search. The `widest` budget has room for the highest types, and `add_rounding` fills a budget."""
    settings = variant.model_dump(include={"target"}, exclude_defaults=True)
    tried, earlier = [], dict[str, Link]()
    for number in range(ROUNDINGS):
        candidate = variant.model_copy(update={"name": f"@{variant.name}@{number + 1}"})
        budget = model.add("aim", [candidate.name], settings, budget=widest, statistics=statistics, **earlier)
        tried.append(candidates.measured(model, candidate, add_rounding(candidate, budget)))
        earlier |= {f"tried_{number}": budget, f"divergence_{number}": tried[-1][1]["divergence"]}
    return candidates.add_choice(model, variant, tried)


def typical_bpw(kld: float) -> float:
    """Guess the bits for a KLD before any calibration. Q4_K_M has about 0.03, and each further bit quarters that."""
    return max(1.6, 4.8 + math.log(0.03 / kld, 4))


def _aim(job: Job) -> BudgetResult:
    """Return the budget of the next rounding."""
    widest = job.result("budget", BudgetResult)
    losses = allocation.predicted_losses(widest, Statistics.load(job.file("statistics")))
    options = [[(size, losses[name][kind]) for kind, size in sizes.items()] for name, sizes in widest.options.items()]
    sizes_bytes, predicted = frontier(options)
    logs = np.log(np.maximum(predicted, 1e-12))
    trials = []
    for number in range(sum(role.startswith("tried_") for role in job.spec.parents)):
        size_bytes = job.result(f"tried_{number}", BudgetResult).most_bytes
        found = job.result(f"divergence_{number}", Divergence)
        expected = math.exp(np.interp(size_bytes, sizes_bytes, logs))
        trials.append(RoundedSize(expected, upper_bound(found.kld, found.kld_stderr)))
    wanted = next_prediction(job.spec.settings["target"]["kld"], trials)
    most_bytes = math.ceil(np.interp(-math.log(wanted), -logs, sizes_bytes))
    return widest.model_copy(update={"most_bytes": most_bytes, "least_bytes": 0})


def flags(target: float, tried: Sequence[Candidate]) -> Iterator[Flag]:
    """Say how a file was chosen, and whether that met its target."""
    chosen = next(each for each in tried if each.chosen)
    measured = f"{text.with_error(chosen.kld, chosen.kld_stderr)} on held-out windows of {chosen.corpus}"
    bound = upper_bound(chosen.kld, chosen.kld_stderr)
    figures = f"it has {measured}, which allows for {bound:.3g} on other text"
    if bound <= target:
        yield Flag(
            code="chosen", message=f"it is the smallest file tried that is within a KLD of {target:g}: {figures}"
        )
    elif any(each.is_highest for each in tried):
        message = f"a KLD of {target:g} is out of reach, even with the highest types: {figures}; raise `kld`"
        yield Flag(code="kld-out-of-reach", message=message)
    else:
        message = f"none of {len(tried)} roundings was surely within a KLD of {target:g}: {figures}"
        yield Flag(code="kld-missed", message=f"{message}; ask for a larger `size` than this file's")


KINDS = (JobKind("aim", ("model", "variant"), _aim, BudgetResult, trivial, local=True),)
