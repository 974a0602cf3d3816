"""This module predicts the KLD that each matrix of an MLX variant adds, for each number of bits and each group.

Each matrix is rounded once, and the gradients of held-out tokens weigh its errors, as for `adaptive`. Rounding a few of
its rows onto every grid then gives the ratios between the grids.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from quantmill.errors import QuantmillError
from quantmill.formats.mlx_families import GROUPS
from quantmill.methods.calibration.statistics import ActivationStatistics
from quantmill.methods.calibration.walk import GRADIENTS, HIDDEN, CalibrationWalk, batched
from quantmill.methods.mlx import memory
from quantmill.methods.mlx.method import BITS
from quantmill.methods.mlx.writing import Contents
from quantmill.methods.safetensors import folding, rounding
from quantmill.methods.safetensors.adaptive import held_out_windows, sampled_gradient
from quantmill.methods.safetensors.building import Builder
from quantmill.methods.safetensors.memory import shapes_for
from quantmill.methods.safetensors.method import method_of
from quantmill.model.hooks import MatmulHooks, Watcher
from quantmill.model.matrices import Matrix
from quantmill.quant.affine import Affine
from quantmill.quant.moments import Moments
from quantmill.records.mlx import MlxSensitivityResult, Option

USUAL_GROUP = 64

_TRIAL_BITS = 4
_TRIAL_ELEMENTS = 2**16
# Corrections widen the weights that are still unrounded, so a coarse grid loses more than its plain errors show.
_SWELLING = {2: 1.8, 3: 1.15}

_Listener = Callable[[Tensor], None]


def measure(given: Builder, scratch: Path, embedding_moments: Path) -> MlxSensitivityResult:
    """Measure every matrix, and save the Hessian that the embeddings are to be rounded with."""
    model, windows, contents = given.model, held_out_windows(given.windows), Contents(given.model)
    found = contents.matrices(given.scheme.keep)
    footprint = memory.footprint(shapes_for(model, found), len(windows[0]), backward=True)
    count = min(footprint.fit(model, given.max_memory_bytes), len(windows) // 2)
    walk = CalibrationWalk(model, windows, batched(range(len(windows)), count), scratch)
    measurer = _Measurer(walk, given, contents, found)
    walk.embed()
    for index in tqdm(range(walk.depth), "Running", unit="block"):
        walk.forward(range(index, index + 1))
    measurer.start()
    for index in tqdm(range(walk.depth - 1, -1, -1), "Measuring", unit="block"):
        measurer.block(index)
    _save(measurer.outer(), embedding_moments)
    plain_bytes, other_bytes = contents.other_bytes(found)
    return MlxSensitivityResult(
        options=measurer.options(),
        other_tensor_bytes=plain_bytes,
        other_bytes=other_bytes,
        parameters=contents.parameters,
    )


class _Measurer:
    """Every other batch gives the Hessians to round with, and the rest give the gradients."""

    def __init__(self, walk: CalibrationWalk, given: Builder, contents: Contents, found: Sequence[Matrix]) -> None:
        self._walk, self._scheme, self._contents, self._found = walk, given.scheme, contents, found
        self._seen, self._held_out = walk.batches[::2], walk.batches[1::2]
        self._losses: dict[str, float] = defaultdict(float)
        self._ratios: dict[str, dict[Affine, float]] = {}
        self._errors: dict[str, Tensor] = {}
        self._energies = {"head": 0.0, "lookups": 0.0}  # These are the traces of the two Hessians of tied embeddings.

    def start(self) -> None:
        """Write the gradients that enter the last block."""

        def listen(inputs: Tensor, gradient: Tensor) -> None:
            self._energies["head"] += float((gradient.norm(dim=-1) * inputs.norm(dim=-1)).square().sum())

        self._from_logits(lambda _name, _matrix, x: partial(listen, x.detach()) if x.is_floating_point() else None)

    def block(self, index: int) -> None:
        walk, inputs = self._walk, ActivationStatistics()
        with walk.holding(index) as parameters:
            own = [matrix for matrix in self._found if matrix.name in parameters]
            walk.observe(index, inputs.watcher(own, rough=True, share_experts=False), self._seen)
            inputs.check()
            if self._scheme.fold:
                folding.apply(method_of(self._scheme), walk, index, own, inputs, USUAL_GROUP)
            self._try(own, parameters, inputs)
            walk.backward(range(index, index + 1), self._watch, self._held_out)
        walk.discard(GRADIENTS, index + 1)
        walk.discard(HIDDEN, index)

    def outer(self) -> Moments:
        """Measure the head and the embeddings, and return the Hessian of the latter.

        The gradients at the first block are to the embeddings what inputs are to a matrix. Tied ones have both.
        """
        walk, inputs, name = self._walk, ActivationStatistics(), self._contents.embedding
        with walk.holding(walk.depth) as parameters:
            own = [matrix for matrix in self._found if matrix.name in parameters]
            lookups = Moments.empty(1, parameters[name].shape[1], parameters[name].device)

            def listen(gradient: Tensor) -> None:
                lookups.add(gradient.flatten(0, -2))
                self._energies["lookups"] += float(gradient.square().sum())

            self._from_embeddings(parameters, lambda parameter, *_: listen if parameter == name else None)
            walk.observe(walk.depth, inputs.watcher(own, rough=True), self._seen)
            if as_head := inputs.moments.get(name):
                share = self._energies["lookups"] / max(self._energies["head"], 1e-30)
                as_head.merge(lookups, share * as_head.counts[0] / lookups.counts[0])
            inputs.owners[name], inputs.moments[name] = name, as_head or lookups
            inputs.check()
            self._try(own, parameters, inputs)
            self._from_embeddings(parameters, self._watch)
            self._from_logits(lambda at, matrix, x: self._watch(at, matrix, x) if x.is_floating_point() else None)
        return inputs.moments[name]

    def options(self) -> dict[str, list[Option]]:
        """A matrix that no held-out token reached is taken to lose as much for each weight as the worst of the rest."""
        tokens = sum(map(len, self._held_out)) * self._walk.length
        losses = torch.tensor([self._losses[matrix.name] / tokens for matrix in self._found], dtype=torch.float64)
        if not losses.isfinite().all():
            raise QuantmillError("the model's gradients are not finite; check its weights")
        worst = max(loss / matrix.elements for matrix, loss in zip(self._found, losses.tolist(), strict=True))
        return {
            matrix.name: [
                Option(
                    bits=grid.bits,
                    group_size=grid.group,
                    bytes=int(matrix.elements * grid.weight_bits) // 8,
                    kld=ratio * (loss or worst * matrix.elements),
                )
                for grid, ratio in self._ratios[matrix.name].items()
            ]
            for matrix, loss in zip(self._found, losses.tolist(), strict=True)
        }

    def _from_logits(self, watcher: Watcher) -> None:
        draw = partial(sampled_gradient, torch.Generator(self._walk.model.device).manual_seed(0))
        self._walk.backward_from_logits(draw, watcher, self._held_out, bfloat16=True)

    def _from_embeddings(self, parameters: Mapping[str, Tensor], watcher: Watcher) -> None:
        for batch in self._held_out:
            with torch.enable_grad(), MatmulHooks(parameters, watcher):
                hidden = self._walk.layers.embed(self._walk.tokens(batch))
            if hidden.requires_grad:
                torch.autograd.backward(hidden, self._walk.read(GRADIENTS, 0, batch))

    def _watch(self, name: str, matrix: int, inputs: Tensor) -> _Listener | None:
        return partial(self._listen, name, matrix, inputs.detach()) if name in self._errors else None

    def _listen(self, name: str, matrix: int, inputs: Tensor, gradient: Tensor) -> None:
        errors = self._errors[name][matrix]
        if inputs.is_floating_point():
            changes = torch.cat([inputs @ some.T.float() for some in errors.split(memory.rows_at_once(errors))], -1)
        else:
            changes = errors[inputs].float()
        self._losses[name] += float((changes * gradient).sum(-1).square().sum()) / 2

    def _try(self, own: Sequence[Matrix], parameters: Mapping[str, Tensor], inputs: ActivationStatistics) -> None:
        """Round these matrices, keep their errors, and find how much more or less each other grid would lose."""
        self._errors, dtype = {}, self._contents.dtype
        grids = {m: Affine(_TRIAL_BITS, 32 if m.shape[2] % USUAL_GROUP else USUAL_GROUP, dtype) for m in own}
        for matrix, rounded in rounding.round_all(self._scheme, grids, parameters, inputs):
            weights = matrix.view(parameters)
            errors = self._errors[matrix.name] = torch.empty_like(weights, dtype=torch.bfloat16)
            for place, values in memory.pieces(rounded):
                errors[place] = values - weights[place]
            costs = _costs(weights, inputs.importance(matrix), dtype)
            self._ratios[matrix.name] = {grid: cost / costs[grids[matrix]] for grid, cost in costs.items()}


def _costs(weights: Tensor, importance: Tensor | None, dtype: torch.dtype) -> dict[Affine, float]:
    """Return the cost of plain rounding for some rows, on each grid whose groups divide them."""
    count, rows, columns = weights.shape
    sample = weights[:, :: max(1, rows // max(1, _TRIAL_ELEMENTS // (count * columns)))].contiguous()
    cost = torch.ones_like(sample[:, 0]) if importance is None else importance.sqrt()
    grids = [Affine(bits, group, dtype) for bits in BITS for group in GROUPS if columns % group == 0]
    errors = (rounding.nearest(sample, grid, cost).values() - sample for grid in grids)
    sums = torch.stack([(error.square() * cost[:, None]).sum() for error in errors]).tolist()
    return {grid: max(total, 1e-30) * _SWELLING.get(grid.bits, 1) for grid, total in zip(grids, sums, strict=True)}


def _save(moments: Moments, path: Path) -> None:
    tensors = {"counts": torch.tensor(moments.counts), "diagonal": moments.diagonal}
    tensors |= {str(index): strip for index, strip in enumerate(moments.strips)}
    save_file({key: tensor.cpu() for key, tensor in tensors.items()}, path)


def load_moments(path: Path, device: str) -> Moments:
    tensors = load_file(path)
    counts, diagonal = tensors.pop("counts").tolist(), tensors.pop("diagonal").to(device)
    return Moments(counts, diagonal, [tensors[str(index)].to(device) for index in range(len(tensors))], diagonal)
