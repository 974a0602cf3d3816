"""This module measures what rounding each layer costs in KLD, and chooses the precisions that make most of a budget.

To second order the KLD is half the mean square of an error's effect on the log-likelihood of tokens that are drawn
from the model itself. One backward pass gives that for every layer.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from quantmill.config.expansion import Scheme
from quantmill.errors import QuantmillError
from quantmill.formats import experts
from quantmill.methods.calibration.statistics import ActivationStatistics
from quantmill.methods.calibration.walk import GRADIENTS, HIDDEN, CalibrationWalk, batched
from quantmill.methods.safetensors import memory, rounding
from quantmill.methods.safetensors.building import KEPT_BITS
from quantmill.methods.safetensors.method import method_of
from quantmill.model import shards
from quantmill.model.matrices import Matrix
from quantmill.model.streamed import StreamedModel
from quantmill.quant import allocation
from quantmill.records.checkpoints import Layers, SensitivityResult

_MOST_TOKENS = 32768
_KEY_BYTES = 1500  # A tensor takes up to this much in the headers, the index and the config.


def held_out_windows(windows: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    """Return as many of the windows as a measurement needs, which holds half of them out."""
    if len(windows) < 2:
        raise QuantmillError("this variant needs two calibration windows, to hold one out; raise `samples`")
    return windows[:: max(1, min(len(windows) // 2, len(windows) * len(windows[0]) // _MOST_TOKENS))]


def sampled_gradient(random: torch.Generator, logits: Tensor) -> Tensor:
    """Return the gradient of the negative log-likelihood of tokens that are drawn from these logits."""
    shares = logits.softmax(-1)
    drawn = torch.multinomial(shares, 1, generator=random)
    return shares.scatter_add_(1, drawn, torch.full_like(shares[:, :1], -1))


def measure(
    model: StreamedModel, scheme: Scheme, windows: Sequence[Sequence[int]], scratch: Path, limit_bytes: int | None
) -> SensitivityResult:
    """Measure each layer's loss. Half of the windows give the Hessians to round with, and half give the gradients."""
    windows, method = held_out_windows(windows), method_of(scheme)
    found = method.writer().matrices(model, scheme)
    group = method.group_size(scheme, (matrix.shape[1:] for matrix in found))
    footprint = memory.footprint(memory.shapes_for(model, found), scheme, len(windows[0]), hessians=True, backward=True)
    count = min(footprint.fit(model, limit_bytes), len(windows) // 2)
    walk = CalibrationWalk(model, windows, batched(range(len(windows)), count), scratch)
    sensitivity = _Sensitivity(walk, scheme, group)
    walk.embed()
    for index in tqdm(range(walk.depth), "Running", unit="block"):
        walk.forward(range(index, index + 1))
    for index in tqdm(range(walk.depth, -1, -1), "Measuring", unit="block"):
        with walk.holding(index) as parameters:
            sensitivity.visit(index, parameters, [matrix for matrix in found if matrix.name in parameters])
    return sensitivity.result(found)


class _Sensitivity:
    """This sums the loss of each matrix at each precision while the gradients pass back through the model."""

    def __init__(self, walk: CalibrationWalk, scheme: Scheme, group: int | None) -> None:
        self._walk, self._scheme, self._group = walk, scheme, group
        self._held_out, self._random = walk.batches[1::2], torch.Generator(walk.model.device).manual_seed(0)
        self._losses: dict[tuple[str, int], float] = defaultdict(float)
        self._owners: dict[str, str] = {}

    def visit(self, index: int, parameters: Mapping[str, Tensor], own: Sequence[Matrix]) -> None:
        walk, errors = self._walk, self._errors(index, parameters, own)

        def watch(name: str, matrix: int, inputs: Tensor) -> Callable[[Tensor], None] | None:
            return partial(listen, name, matrix, inputs.detach()) if name in errors else None

        def listen(name: str, matrix: int, inputs: Tensor, gradient: Tensor) -> None:
            for bits, error in errors[name].items():
                effects = ((inputs @ error[matrix].T.float()) * gradient).sum(-1)
                self._losses[name, bits] += float(effects.square().sum()) / 2

        if index == walk.depth:
            walk.backward_from_logits(partial(sampled_gradient, self._random), watch, self._held_out, bfloat16=True)
        else:
            walk.backward(range(index, index + 1), watch, self._held_out)
            walk.discard(GRADIENTS, index + 1)
        walk.discard(HIDDEN, index)

    def _errors(
        self, index: int, parameters: Mapping[str, Tensor], own: Sequence[Matrix]
    ) -> dict[str, dict[int, Tensor]]:
        """Return the rounding errors of these matrices at each precision."""
        inputs, method, dtype = ActivationStatistics(), method_of(self._scheme), self._walk.model.checkpoint.dtype
        if own:
            self._walk.observe(index, inputs.watcher(own, rough=True, share_experts=False), self._walk.batches[::2])
        inputs.check()
        self._owners |= inputs.owners
        errors: dict[str, dict[int, Tensor]] = {matrix.name: {} for matrix in own}
        for bits in method.widths(self._scheme):
            grids = {matrix: method.grid(self._scheme, matrix, bits, self._group, dtype) for matrix in own}
            for matrix, rounded in rounding.round_all(self._scheme, grids, parameters, inputs):
                errors[matrix.name][bits] = rounded.values().sub_(matrix.view(parameters)).bfloat16()
        return errors

    def _stored_bytes(self, matrix: Matrix, bits: int) -> int:
        method, model = method_of(self._scheme), self._walk.model
        grid = method.grid(self._scheme, matrix, bits, self._group, model.checkpoint.dtype)
        scale_bytes = matrix.elements // (grid.group or matrix.shape[2]) * (grid.dtype.itemsize if grid.dtype else 1)
        return matrix.elements * bits // 8 + scale_bytes + 16 * _layer_count(model, matrix)

    def result(self, found: Sequence[Matrix]) -> SensitivityResult:
        """Sum the losses of layers that must share a precision: those that read one input, and all the experts."""
        model, tokens = self._walk.model, sum(map(len, self._held_out)) * self._walk.length
        width, together = model.checkpoint.dtype.itemsize, defaultdict(list)
        for matrix in found:
            together["" if matrix.fused else self._owners.get(matrix.name, matrix.name)].append(matrix)
        units = []
        for owner, members in together.items():
            elements, widths = sum(m.elements for m in members), method_of(self._scheme).widths(self._scheme)
            sizes = {bits: sum(self._stored_bytes(matrix, bits) for matrix in members) for bits in widths}
            losses = {bits: sum(self._losses[m.name, bits] for m in members) / tokens for bits in widths}
            if owner:
                sizes[KEPT_BITS], losses[KEPT_BITS] = elements * width, 0.0
            units.append(Layers(names=[matrix.name for matrix in members], bytes=sizes, klds=losses))
        replaced = {key for matrix in found for key in model.sources[matrix.name]}
        added_keys = sum(_layer_count(model, matrix) for matrix in found) - len(replaced)
        small_bytes = sum(path.stat().st_size for path in shards.small_files(model.checkpoint.folder))
        return SensitivityResult(
            layers=units,
            other_tensor_bytes=sum(
                model.checkpoint.plain(k).nbytes for k in model.checkpoint.keys if k not in replaced
            ),
            other_bytes=small_bytes + _KEY_BYTES * (len(model.checkpoint.keys) + added_keys + 4),
            parameters=model.module.num_parameters(),
            tokens=tokens,
        )


def _layer_count(model: StreamedModel, matrix: Matrix) -> int:
    """Return the number of layers that store a matrix, of which each expert has its own."""
    return max(len(model.sources[matrix.name]), len(experts.layers(matrix.name, matrix.shape[0])) * matrix.fused)


def allocate(measured: SensitivityResult, scheme: Scheme) -> tuple[Mapping[str, int], float]:
    """Return the bits of each matrix within the scheme's budget, and the predicted KLD."""
    options = [[(unit.bytes[bits], unit.klds[bits]) for bits in unit.bytes] for unit in measured.layers]
    least, most = (sum(pick(size for size, _ in own) for own in options) for pick in (min, max))
    most -= 1  # At least one layer must be quantized.

    def loss(picks: Sequence[int]) -> float:
        return sum(own[pick][1] for own, pick in zip(options, picks, strict=True))

    if scheme.kld:
        if (lowest := loss(allocation.choose(options, most))) > scheme.kld:
            raise QuantmillError(f"kld: no precisions come below {lowest:.2g}; allow at least that")
        low, budget = least - 1, most
        while budget - low > max(1, least // 2000):
            middle = (low + budget) // 2
            low, budget = (low, middle) if loss(allocation.choose(options, middle)) <= scheme.kld else (middle, budget)
    else:
        fixed = measured.other_tensor_bytes + (0 if scheme.bpw else measured.other_bytes)
        budget = (scheme.size_bytes or math.floor((scheme.bpw or 0) * measured.parameters / 8)) - fixed
        if budget < least:
            bpw = math.ceil(800 * (least + measured.other_tensor_bytes) / measured.parameters) / 100
            raise QuantmillError(
                f"the budget is too small: with every layer at 4 bits the variant has {bpw} bpw, or "
                f"{least + measured.other_tensor_bytes + measured.other_bytes} bytes; ask for at least that"
            )
    picks = allocation.choose(options, min(budget, most))
    chosen = zip(measured.layers, picks, strict=True)
    return {name: list(unit.bytes)[pick] for unit, pick in chosen for name in unit.names}, loss(picks)
