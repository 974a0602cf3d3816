"""Each tensor of a tuned GGUF gets its type and its rounding from the predicted losses."""

from collections.abc import Callable
from functools import partial

import numpy as np

from quantmill.calibration.store import Statistics, TensorStatistics
from quantmill.config import gguf_types
from quantmill.methods.tuned.machine import Placer
from quantmill.model.stored import EMBEDDINGS, HEAD
from quantmill.quant import allocation
from quantmill.records.allocation import Allocation, Choice
from quantmill.records.results import BudgetResult

_UNMEASURED_QUANTILE = 0.9
_CPU_SHARE = 0.5  # Only a CPU rounds the inputs of some types coarsely, and a file may run on a GPU as well.
_GUARD_COST = 1.1  # Raising tensors without statistics may multiply the predicted KLD by at most this.

_LOSES = "compensation did worse on held-out text"
_UNMEASURED = "calibration gave no statistics"

Losses = dict[str, dict[str, float]]  # This gives the loss of each tensor at each type.


def predicted_losses(budget: BudgetResult, statistics: Statistics) -> Losses:
    measured = {name: found for name, found in statistics.tensors.items() if name in budget.options}
    highest = [min(found.losses[gguf_types.HIGHEST_TYPE]) / budget.elements[name] for name, found in measured.items()]
    cautious = float(np.quantile(highest, _UNMEASURED_QUANTILE))

    def predicted(name: str, kind: str) -> float:
        """Return the measured loss, or else that of the highest type, times four for each bit less."""
        if kind in gguf_types.FLOAT_TYPES:
            return 0.0
        if name in measured and kind in measured[name].losses:
            coarse_loss = measured[name].coarse_loss if kind in gguf_types.SUPERBLOCK_TYPES else 0
            return min(measured[name].losses[kind]) + _CPU_SHARE * coarse_loss
        elements = budget.elements[name]
        loss = min(measured[name].losses[gguf_types.HIGHEST_TYPE]) if name in measured else cautious * elements
        return float(loss * 4 ** (gguf_types.HIGHEST_BITS - 8 * budget.options[name][kind] / elements))

    return {name: {kind: predicted(name, kind) for kind in sizes} for name, sizes in budget.options.items()}


def allocate(budget: BudgetResult, statistics: Statistics, *, fold: bool) -> Allocation:
    losses = predicted_losses(budget, statistics)
    choose = partial(_choose, statistics, losses)
    free = choose(budget)
    assert free, "A budget is refused unless it has room for the smallest types."
    chosen = _guarded(budget, statistics, losses, free, choose)

    tensors = {}
    for name, kind in chosen.items():
        found = statistics.tensors.get(name)
        reason = None if kind in gguf_types.FLOAT_TYPES else _why_plain(found, kind)
        tensors[name] = Choice(
            type=kind,
            rounding="none" if kind in gguf_types.FLOAT_TYPES else "plain" if reason else "compensated",
            reason=reason,
            measured=found is not None,
            unreached_experts=found.unreached if found else [],
            predicted_kld=losses[name],
            raised=_exposed(budget, statistics, name, free[name]) and not _exposed(budget, statistics, name, kind),
        )
    whole = {name for name, choice in tensors.items() if choice.rounding == "none"}  # No fold may change these.
    folds = {
        name: consumers for name, consumers in statistics.folds.items() if fold and whole.isdisjoint([name, *consumers])
    }
    return Allocation(target=budget.target, tensors=tensors, folds=folds)


def _choose(statistics: Statistics, losses: Losses, budget: BudgetResult) -> dict[str, str] | None:
    """Return the types with the least loss, or None if even the smallest exceed the budget."""
    if budget.machine:
        return Placer(budget.machine, budget.options).choose(losses)
    if sum(min(sizes.values()) for sizes in budget.options.values()) > budget.most_bytes:
        return None
    options = [[(size, losses[name][kind]) for kind, size in sizes.items()] for name, sizes in budget.options.items()]
    bounds_bytes = budget.most_bytes, budget.least_bytes
    if budget.stock_types and gguf_types.DECODE_TIMES.keys() >= {*budget.stock_types.values()}:
        times = [
            [_decode_time(budget, statistics, name, kind) for kind in sizes] for name, sizes in budget.options.items()
        ]
        stock_time = sum(_decode_time(budget, statistics, *entry) for entry in budget.stock_types.items())
        picks = allocation.choose_in_time(options, times, stock_time, *bounds_bytes)
    else:
        picks = allocation.choose(options, *bounds_bytes)
    return {name: list(sizes)[pick] for (name, sizes), pick in zip(budget.options.items(), picks, strict=True)}


def _exposed(budget: BudgetResult, statistics: Statistics, name: str, kind: str) -> bool:
    """Say whether the type has too few bits for weights that calibration never saw used."""
    blind = name not in statistics.tensors or bool(statistics.tensors[name].unreached)
    return blind and 8 * budget.options[name][kind] < gguf_types.BLIND_BITS * budget.elements[name]


def _guarded(
    budget: BudgetResult,
    statistics: Statistics,
    losses: Losses,
    free: dict[str, str],
    choose: Callable[[BudgetResult], dict[str, str] | None],
) -> dict[str, str]:
    """Return types that give unreached weights enough bits, if the other tensors can pay for it, or else `free`."""
    options = {
        name: {kind: size for kind, size in sizes.items() if not _exposed(budget, statistics, name, kind)} or sizes
        for name, sizes in budget.options.items()
    }
    if all(kind in options[name] for name, kind in free.items()):
        return free
    guarded = choose(budget.model_copy(update={"options": options})) or free
    before, after = (sum(losses[name][kind] for name, kind in types.items()) for types in (free, guarded))
    return guarded if after <= _GUARD_COST * before else free


def _decode_time(budget: BudgetResult, statistics: Statistics, name: str, kind: str) -> float:
    """Estimate a tensor's time to decode a token, which reads only one row of embeddings that are not the head."""
    if name == EMBEDDINGS and HEAD in budget.options:
        return 0.0
    active = statistics.tensors[name].active if name in statistics.tensors else 1.0
    # Only a kept tensor can be unquantized, and then its time goes with its bytes.
    by_size = gguf_types.DECODE_TIMES[gguf_types.HIGHEST_TYPE] * 16 / gguf_types.HIGHEST_BITS
    return active * budget.elements[name] * gguf_types.DECODE_TIMES.get(kind, by_size)


def _why_plain(found: TensorStatistics | None, kind: str) -> str | None:
    if found is None:
        return _UNMEASURED
    plain, compensated = found.losses.get(kind, found.losses[gguf_types.HIGHEST_TYPE])
    return _LOSES if plain <= compensated else None
