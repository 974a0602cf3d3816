"""Plain rounding takes each weight to its grid on its own. `wavefront` lets other weights make up for its error."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.quant.grids import Grid


class Solution(NamedTuple):
    packed: Tensor  # This is uint8 [matrices, rows, bytes].
    errors: Tensor  # These are the weights less what `packed` decodes to, [matrices, rows, columns].
    costs: Tensor  # These are the errors as the Hessian of the inputs weighs them, [matrices, rows].


def rows_at_once(device: torch.device) -> int:
    """Return how many rows to round together. A CPU wants a step in its cache, and a GPU wants few, large calls."""
    return 1024 if device.type == "cpu" else 131072


def plain(weights: Tensor, grid: Grid, importance: Tensor) -> Solution:
    """Round weights [matrices, rows, columns] without compensation. `importance` is the diagonal of the Hessian."""
    matrices, rows, _ = weights.shape
    columns = weights.mT.contiguous()
    steps, importance = columns.view(-1, grid.step, rows), importance.reshape(-1, grid.step)
    count = max(1, rows_at_once(weights.device) // rows)
    batches = zip(
        *(tensor.split(count) for tensor in (steps, importance, grid.units(columns).flatten(0, 1))), strict=True
    )
    rounded = [grid.round(*batch) for batch in batches]
    errors = (steps - torch.cat([step.values for step in rounded])).view_as(columns)
    parts = [
        torch.cat(part).unflatten(0, (matrices, -1)) for part in zip(*(step.parts for step in rounded), strict=True)
    ]
    costs = importance.view(matrices, 1, -1) @ errors.square()
    return Solution(grid.pack(tuple(parts)), errors.mT, costs[:, 0])
