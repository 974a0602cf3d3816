"""With `prune_if_better`, a tuned variant is made with and without pruning, and the file that measures best is kept.

Predicted losses cannot decide this, as those of a pruned model say nothing of what its lost experts cost.
"""

from typing import TYPE_CHECKING

from quantmill.config.expansion import Pruning, Variant
from quantmill.errors import QuantmillError
from quantmill.methods.tuned import candidates
from quantmill.model import experts
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel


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
    prunings = {experts.of_variant(model.pin, pruning).kept: pruning for pruning in _prunings(variant)}
    tried = []
    for kept, pruning in [("all", None), *prunings.items()]:
        changes: dict[str, object] = {"name": f"@{variant.name}@{kept}", "pruning": pruning, "prune_if_better": []}
        candidate = variant.model_copy(update=changes)
        tried.append(candidates.measured(model, candidate, model.make(candidate)))
    return candidates.add_choice(model, variant, tried)
