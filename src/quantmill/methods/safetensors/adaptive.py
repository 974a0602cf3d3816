"""`adaptive`: what rounding each layer costs in KLD, and the precisions that make the most of a budget.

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
from quantmill.fit import groups
from quantmill.methods.safetensors import rounding, walking, writers
from quantmill.methods.safetensors.building import KEPT_BITS
from quantmill.methods.safetensors.seen import ActivationStatistics
from quantmill.model import matrices, memory, shards
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.hooks import MatmulHooks
from quantmill.model.matrices import Matrix
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel
from quantmill.quant import allocation
from quantmill.records.checkpoints import Layers, SensitivityResult

_WIDTHS = (4, 8)
_MOST_TOKENS = 32768
_LOGIT_TOKENS = 128
_KEY_BYTES = 1500  # of a matrix, in the headers, the index and the config


def measure(
    model: StreamedModel, scheme: Scheme, windows: Sequence[Sequence[int]], scratch: Path, limit_bytes: int | None
) -> SensitivityResult:
    """Half of the windows give the Hessians to round with, and the other half judge the result."""
    if len(windows) < 2:
        raise QuantmillError("an adaptive variant needs two calibration windows, to hold one out; raise `samples`")
    windows = windows[:: max(1, min(len(windows) // 2, len(windows) * len(windows[0]) // _MOST_TOKENS))]
    found = matrices.find(model, scheme.keep)
    writers.check_compressible(model, found)
    group = groups.group_size(scheme, (matrix.shape[1:] for matrix in found))
    outer_bytes, block_bytes, token_bytes = walking.needs(model, found, correlations=True)
    outer_bytes += 16 * _LOGIT_TOKENS * model.module.config.get_text_config().vocab_size
    needs = memory.Needs(outer_bytes, block_bytes + max(map(model.size_bytes, model.blocks)), token_bytes)
    count = min(memory.fit(model, needs, len(windows[0]), limit_bytes), len(windows) // 2)
    walk = walking.Walk(model, windows, count, scratch)
    judge = _Judge(walk, scheme, group)
    with torch.no_grad():
        for block in tqdm(walk.layers.blocks, "Running", unit="block"):
            with model.holding(block):
                walk.observe(block, ActivationStatistics())
        for part in tqdm([OUTSIDE_BLOCKS, *reversed(walk.layers.blocks)], "Measuring", unit="block"):
            with model.holding(part):
                judge.visit(part, [matrix for matrix in found if matrix.part == part])
            memory.release()
    return judge.result(found)


class _Judge:
    def __init__(self, walk: walking.Walk, scheme: Scheme, group: int | None) -> None:
        self._walk, self._scheme, self._group = walk, scheme, group
        self._held_out, self._random = walk.batches[1::2], torch.Generator(walk.model.device).manual_seed(0)
        self._losses: dict[tuple[str, int], float] = defaultdict(float)
        self._owners: dict[str, str] = {}

    def visit(self, part: str, own: Sequence[Matrix]) -> None:
        walk, index, parameters = self._walk, self._walk.index(part), self._walk.model.parameters(part)
        errors = self._errors(part, own)

        def watch(name: str, matrix: int, inputs: Tensor) -> Callable[[Tensor], None] | None:
            return partial(listen, name, matrix, inputs.detach()) if name in errors else None

        def listen(name: str, matrix: int, inputs: Tensor, gradient: Tensor) -> None:
            for bits, error in errors[name].items():
                effects = ((inputs @ error[matrix].T.float()) * gradient).sum(-1)
                self._losses[name, bits] += float(effects.square().sum()) / 2

        def earlier(batch: range) -> Tensor:
            hidden = walk.read("hidden", index, batch)
            if batch not in self._held_out:
                return torch.zeros_like(hidden)
            if not part:
                slices = hidden.flatten(0, 1).split(_LOGIT_TOKENS)
                return torch.cat([back(some[None], None)[0] for some in slices]).view_as(hidden)
            return back(hidden, walk.read("gradients", index + 1, batch))

        def back(hidden: Tensor, later: Tensor | None) -> Tensor:
            with torch.enable_grad(), MatmulHooks(parameters, watch):
                leaf = hidden.clone().requires_grad_()
                output = walk.layers.run(part, leaf) if part else walk.layers.logits(leaf)
            return torch.autograd.grad(output, leaf, self._drawn(output.detach()) if later is None else later)[0]

        with Bfloat16Matmuls(parameters):
            walk.stored("gradients", index).write(map(earlier, walk.batches))
        walk.forget(part)
        walk.stored("gradients", index + 1).path.unlink(missing_ok=True)

    def _errors(self, part: str, own: Sequence[Matrix]) -> dict[str, dict[int, Tensor]]:
        model, seen = self._walk.model, ActivationStatistics(own, correlations=True)
        if own:
            self._walk.observe(part, seen, self._walk.batches[::2])
        self._owners |= seen.owners
        errors: dict[str, dict[int, Tensor]] = defaultdict(dict)
        for bits in _WIDTHS:
            grids = {m: rounding.grid_for(self._scheme, m, bits, self._group, model.checkpoint.dtype) for m in own}
            for matrix, rounded in rounding.round_all(self._scheme, grids, model.parameters(part), seen):
                errors[matrix.name][bits] = rounded.values().sub_(matrix.view(model.parameters(part))).bfloat16()
        return dict(errors)

    def _drawn(self, logits: Tensor) -> Tensor:
        """The gradient of the surprise at tokens that are drawn from these logits."""
        shares = logits[0].float().softmax(-1)
        drawn = torch.multinomial(shares, 1, generator=self._random)
        return shares.scatter_add_(1, drawn, torch.full_like(shares[:, :1], -1))[None]

    def result(self, found: Sequence[Matrix]) -> SensitivityResult:
        """Layers that read one input get one precision, as engines fuse them. So do all experts."""
        model, tokens = self._walk.model, sum(map(len, self._held_out)) * self._walk.length
        width, together = model.checkpoint.dtype.itemsize, defaultdict(list)
        for matrix in found:
            together["" if matrix.fused else self._owners.get(matrix.name, matrix.name)].append(matrix)
        units = []
        for owner, members in together.items():
            elements, keys = sum(m.elements for m in members), sum(len(model.sources[m.name]) for m in members)
            sizes = {b: elements * b // 8 + elements // (self._group or 1) * width + 16 * keys for b in _WIDTHS}
            losses = {bits: sum(self._losses[m.name, bits] for m in members) / tokens for bits in _WIDTHS}
            if owner:
                sizes[KEPT_BITS], losses[KEPT_BITS] = elements * width, 0.0
            units.append(Layers(names=[matrix.name for matrix in members], bytes=sizes, klds=losses))
        replaced = {key for matrix in found for key in model.sources[matrix.name]}
        small_bytes = sum(path.stat().st_size for path in shards.small_files(model.checkpoint.folder))
        return SensitivityResult(
            layers=units,
            other_tensor_bytes=sum(
                model.checkpoint.plain(k).nbytes for k in model.checkpoint.keys if k not in replaced
            ),
            other_bytes=small_bytes + _KEY_BYTES * (len(model.checkpoint.keys) + 4),
            parameters=model.module.num_parameters(),
            tokens=tokens,
        )


def allocate(measured: SensitivityResult, scheme: Scheme) -> tuple[Mapping[str, int], float]:
    """The bits of each matrix, and the predicted KLD."""
    options = [[(unit.bytes[bits], unit.klds[bits]) for bits in unit.bytes] for unit in measured.layers]
    least, most = (sum(pick(size for size, _ in own) for own in options) for pick in (min, max))
    most -= 1  # something must be quantized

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
