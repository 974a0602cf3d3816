"""Each parameter's loss on any uniform grid follows from its stored sample, and a budget goes where it saves most."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantmill.calibration import rounding
from quantmill.calibration.store import Statistics
from quantmill.config.expansion import Scheme
from quantmill.errors import QuantmillError
from quantmill.model.matrices import Matrix
from quantmill.quant import allocation, sensitivity
from quantmill.quant.floats import Nvfp4
from quantmill.quant.uniform import Uniform
from quantmill.records.checkpoints import KEPT, SensitivityResult

_REFERENCE_BITS = 4


def predict(
    statistics: Statistics, offered: Mapping[Matrix, Mapping[str, Uniform]], device: str
) -> dict[Matrix, dict[str, float]]:
    """Return the KLD that each matrix adds on each of the grids that it is offered.

    One that no held-out token reached is taken to lose as much for each weight as the worst of the rest.
    """
    losses = {matrix: _losses(statistics, matrix, grids, device) for matrix, grids in offered.items()}
    worst = max(
        loss * 4.0 ** (offered[matrix][kind].bits - _REFERENCE_BITS) / matrix.elements
        for matrix, own in losses.items()
        for kind, loss in own.items()
    )
    for matrix, grids in offered.items():
        if not any(losses[matrix].values()):
            assumed = worst * matrix.elements
            losses[matrix] = {kind: assumed / 4.0 ** (grid.bits - _REFERENCE_BITS) for kind, grid in grids.items()}
    return losses


def _losses(statistics: Statistics, matrix: Matrix, grids: Mapping[str, Uniform], device: str) -> dict[str, float]:
    losses = dict.fromkeys(grids, 0.0)
    for name in statistics.covering(matrix.name):
        found = statistics.tensors[name]
        sample, costs = statistics.sample(name, device)
        for kind, grid in grids.items():
            fitted = replace(grid, largest=float(sample.abs().max())) if isinstance(grid, Nvfp4) else grid
            errors = rounding.nearest(sample, fitted, costs.sqrt()).values() - sample
            losses[kind] += sensitivity.predict(sample, errors, costs, found.level, found.growth)
    return losses


def allocate(measured: SensitivityResult, scheme: Scheme) -> tuple[dict[str, str], float]:
    """Return the type of each matrix within the scheme's budget, and the predicted KLD."""
    options = [[(unit.bytes[kind], unit.klds[kind]) for kind in unit.bytes] for unit in measured.layers]
    least_bytes = sum(min(own)[0] for own in options)
    most_bytes = sum(max(own)[0] for own in options)
    if all(KEPT in unit.bytes for unit in measured.layers):
        most_bytes -= 1  # At least one layer must be quantized.
    if scheme.kld:
        budget_bytes = _least_budget(options, scheme.kld, least_bytes, most_bytes)
    else:
        budget_bytes = _given_budget(measured, scheme, least_bytes)
    picks = allocation.choose(options, min(budget_bytes, most_bytes))
    chosen = zip(measured.layers, picks, strict=True)
    return {name: list(unit.bytes)[pick] for unit, pick in chosen for name in unit.names}, _loss(options, picks)


def _given_budget(measured: SensitivityResult, scheme: Scheme, least_bytes: int) -> int:
    """Return the bytes that the scheme's size, or its bits per weight, leaves for the matrices."""
    if scheme.size_bytes:
        budget_bytes = scheme.size_bytes - measured.other_bytes - measured.other_tensor_bytes
    else:
        budget_bytes = math.floor((scheme.bpw or 0) * measured.parameters / 8) - measured.other_tensor_bytes
    if budget_bytes < least_bytes:
        tensor_bytes = least_bytes + measured.other_tensor_bytes
        bpw = math.ceil(800 * tensor_bytes / measured.parameters) / 100
        raise QuantmillError(
            f"the budget is too small: with every matrix at its fewest bits the variant has {bpw} bpw, or "
            f"{tensor_bytes + measured.other_bytes} bytes; ask for at least that"
        )
    return budget_bytes


def _least_budget(options: Sequence[Sequence[allocation.Option]], kld: float, least_bytes: int, most_bytes: int) -> int:
    """Bisect for the smallest budget whose predicted KLD is within `kld`."""
    lowest = _loss(options, allocation.choose(options, most_bytes))
    if lowest > kld:
        raise QuantmillError(f"kld: no precisions come below {lowest:.2g}; allow at least that")
    too_little, enough = least_bytes - 1, most_bytes
    while enough - too_little > max(1, least_bytes // 2000):
        middle = (too_little + enough) // 2
        if _loss(options, allocation.choose(options, middle)) <= kld:
            enough = middle
        else:
            too_little = middle
    return enough


def _loss(options: Sequence[Sequence[allocation.Option]], picks: Sequence[int]) -> float:
    return sum(own[pick][1] for own, pick in zip(options, picks, strict=True))
