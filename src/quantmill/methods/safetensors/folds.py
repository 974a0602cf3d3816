"""The columns of a block's matrices are scaled in place, and the norm or matrix that feeds them gets the inverse."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from quantmill.calibration.folds import Fold, Norm, search
from quantmill.calibration.rounding import ParameterStatistics
from quantmill.calibration.walk import CalibrationWalk
from quantmill.model import matrices
from quantmill.model.matrices import Matrix

_SAMPLED_ROWS = 2048


def apply(
    choose_scales: Callable[[Sequence[torch.Tensor], torch.Tensor | None, int], torch.Tensor],
    walk: CalibrationWalk,
    index: int,
    quantized: Sequence[Matrix],
    statistics: ParameterStatistics,
    group: int,
) -> set[str]:
    """Fold scales into a block that the caller holds, and return the parameters that changed."""
    parameters, changed = walk.model.parameters(walk.parts[index]), set[str]()
    for fold in _find(walk, index, quantized):
        producer, readers = fold.producer, [matrix for matrix in fold.consumers if matrix in quantized]
        shared = isinstance(producer, Norm)  # A norm has one set of scales for all the experts.
        views = [_sampled(matrix.view(parameters), joined=shared) for matrix in readers]
        columns = views[0].shape[2]
        importance = statistics.importance(readers[0])
        if importance is not None and shared:
            importance = importance.mean(0, keepdim=True)
        scales = choose_scales(views, importance, columns if columns % group else group)
        if isinstance(producer, Norm):  # The scales are made to suit the norm's weights as they will be stored.
            before = parameters[producer.parameter] + producer.offset
            after = (before / scales[0] - producer.offset).to(walk.model.checkpoint.dtype).float() + producer.offset
            scales = torch.where(before * after > 0, before / after, 1)
        fold.apply(parameters, scales)
        statistics.scaled_columns |= {matrix.name: scales for matrix in readers}
        statistics.scaled_rows.add(producer.name)
        changed |= {producer.name, *fold.biases, *(matrix.name for matrix in fold.consumers)}
    return changed


def _sampled(weights: torch.Tensor, *, joined: bool) -> torch.Tensor:
    """Return evenly spaced rows of each matrix, or with `joined` of all experts as one matrix."""
    count, rows, columns = weights.shape
    sample = weights[:, :: max(1, (count * rows if joined else rows) // _SAMPLED_ROWS)]
    return sample.reshape(1, -1, columns) if joined else sample


def _find(walk: CalibrationWalk, index: int, quantized: Sequence[Matrix]) -> list[Fold]:
    model, parameters = walk.model, walk.model.parameters(walk.parts[index])
    whole = [name for name in parameters if model.is_stored_whole(name)]
    others = [matrices.describe(model, name) for name in whole if parameters[name].dim() == 2]
    norms = [
        Norm(name, name, offset)
        for name in whole
        if name.endswith(".weight") and "Norm" in type(model.module.get_submodule(name.rpartition(".")[0])).__name__
        for offset in (0.0, 1.0)
    ]
    readers, names = list(dict.fromkeys([*quantized, *others])), {matrix.name for matrix in quantized}
    run, feeders = partial(walk.residual, index), partial(_feeders, quantized)
    return search(run, model.module, parameters, readers, names, norms, feeders, biases=whole)


def _feeders(quantized: Sequence[Matrix], down: Matrix) -> Iterator[Matrix]:
    """Yield the rows that may feed a down or output projection. A fused up projection has two possible layouts."""
    width = down.shape[2]
    layouts = {width: [slice(None)], 2 * width: [slice(width, None), slice(1, None, 2)]}
    for up in quantized if down.layer.endswith(("down_proj", "output_linear", "w2", "o_proj")) else ():
        beside = up.layer.rpartition(".")[0] == down.layer.rpartition(".")[0]
        if beside and up.layer.endswith(("up_proj", "input_linear", "w3", "v_proj")):
            yield from (replace(up, rows=rows) for rows in layouts.get(up.shape[1], []))
