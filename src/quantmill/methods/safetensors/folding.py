"""Scaling the columns of a block's matrices, and giving the inverse to the norm or the matrix that feeds them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.methods.safetensors.seen import ActivationStatistics
from quantmill.model import folds, matrices
from quantmill.model.matrices import Matrix
from quantmill.model.streamed import StreamedModel
from quantmill.quant import balance

_SAMPLED_ROWS = 2048


class Fold(NamedTuple):
    consumers: list[Matrix]
    producers: list[str]  # the weights, then any bias
    divide: Callable[[Tensor], None]
    offset: float | None  # what a norm adds to its weights; None for a matrix


def apply(
    method: str,
    model: StreamedModel,
    block: str,
    run: Callable[[], Tensor],
    quantized: Sequence[Matrix],
    seen: ActivationStatistics,
    group: int,
) -> set[str]:
    """Returns the parameters that changed. `run` gives what the block adds to a few hidden states."""
    parameters, changed = model.parameters(block), set[str]()
    for fold in list(_find(model, block, run, quantized)):
        readers = [matrix for matrix in fold.consumers if matrix in quantized]
        scales = _scales(method, readers, parameters, seen, group, shared=fold.offset is not None)
        if fold.offset is not None:  # the scales are made to suit the norm's weights as they will be stored
            before = parameters[fold.producers[0]] + fold.offset
            after = (before / scales[0] - fold.offset).to(model.checkpoint.dtype).float() + fold.offset
            scales = torch.where(before * after > 0, before / after, 1)
        fold.divide(scales)
        _multiply(fold.consumers, parameters, scales)
        for matrix in readers:
            seen.rescale(matrix, scales)
        changed |= {*fold.producers, *(matrix.name for matrix in fold.consumers)}
    return changed


def _scales(
    method: str,
    readers: Sequence[Matrix],
    parameters: Mapping[str, Tensor],
    seen: ActivationStatistics,
    group: int,
    *,
    shared: bool,
) -> Tensor:
    """[sets, columns]. A norm has one set for all experts."""
    views = [matrix.view(parameters) for matrix in readers]
    views = [view[:, :: max(1, view.shape[1] * (len(view) if shared else 1) // _SAMPLED_ROWS)] for view in views]
    views = [view.reshape(1, -1, view.shape[2]) if shared else view for view in views]
    scales = torch.ones_like(views[0][:, 0])
    group = group if scales.shape[1] % group == 0 else scales.shape[1]
    if method in ("sinq", "asinq"):
        scales = 1 / balance.sinkhorn(torch.cat(views, 1), scales.shape[1])
    if (importance := seen.importance(readers[0])) is None:
        return scales
    importance = importance.mean(0, keepdim=True) if shared else importance
    if method == "int8":
        return balance.smoothing(views, importance)
    views = [view * scales[:, None] for view in views]
    return scales * balance.column_scales(views, importance / scales.square(), balance.AWARE, group)


def _multiply(consumers: Sequence[Matrix], parameters: Mapping[str, Tensor], scales: Tensor) -> None:
    folds.multiply_columns([(matrix.view(parameters), slice(None)) for matrix in consumers], scales)


def _find(model: StreamedModel, block: str, run: Callable[[], Tensor], quantized: Sequence[Matrix]) -> Iterator[Fold]:
    parameters = model.parameters(block)
    whole = {name: parameter for name, parameter in parameters.items() if model.is_stored_whole(name)}
    readers = [matrices.describe(model, block, name) for name in whole if whole[name].dim() == 2]
    readers = list(dict.fromkeys([*quantized, *readers]))
    norms = [
        name
        for name in whole
        if name.endswith(".weight") and "Norm" in type(model.module.get_submodule(name.rpartition(".")[0])).__name__
    ]
    trial = folds.Trial(run, model.module, parameters, norms)

    def first_harmless(consumers: list[Matrix], candidates: Sequence[Fold]) -> Iterator[Fold]:
        for fold in candidates if any(matrix in quantized for matrix in consumers) else ():
            restored = [(parameters[n], parameters[n].clone()) for n in fold.producers if fold.offset is not None]
            harmless = trial.harmless(consumers[0].shape[2], fold.divide, partial(_multiply, consumers, parameters))
            for parameter, original in restored:
                parameter.copy_(original)
            if harmless:
                yield fold
                return

    for name in norms:
        consumers = [matrix for matrix in readers if trial.reads(matrix.name, name)]
        names = [name, *_bias(name, whole)]
        own = [parameters[name] for name in names]
        candidates = [Fold(consumers, names, partial(_divide_norm, own, offset), offset) for offset in (0.0, 1.0)]
        yield from first_harmless(consumers, candidates)
    for down in quantized:
        candidates = []
        for up in quantized if down.layer.endswith(("down_proj", "output_linear", "w2", "o_proj")) else ():
            beside = up.layer.rpartition(".")[0] == down.layer.rpartition(".")[0]
            if beside and up.layer.endswith(("up_proj", "input_linear", "w3", "v_proj")):
                names, width = [up.name, *_bias(up.name, whole)], down.shape[2]
                places = {width: [slice(None)], 2 * width: [slice(width, None), slice(1, None, 2)]}.get(up.shape[1], [])
                views = [up.view(parameters), *(parameters[name].view(*up.shape[:2], 1) for name in names[1:])]
                candidates += [Fold([down], names, partial(_divide_rows, views, rows), None) for rows in places]
        yield from first_harmless([down], candidates)


def _bias(name: str, parameters: Mapping[str, Tensor]) -> list[str]:
    return [bias for bias in (name.removesuffix("weight") + "bias", f"{name}_bias") if bias in parameters]


def _divide_norm(parameters: Sequence[Tensor], offset: float, scales: Tensor) -> None:
    for parameter, added in zip(parameters, (offset, 0.0), strict=False):
        folds.divide_norm(parameter, added, scales)


def _divide_rows(views: Sequence[Tensor], rows: slice, scales: Tensor) -> None:
    for view in views:
        folds.divide_rows(view, rows, scales)
