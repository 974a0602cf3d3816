"""This module measures the tensors outside the blocks: the head, where gradients start, and the embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from quantmill.errors import QuantmillError
from quantmill.methods.calibration.statistics import ActivationStatistics
from quantmill.methods.calibration.walk import GRADIENTS, CalibrationWalk, batched
from quantmill.methods.tuned.gradients import Gradients, watcher
from quantmill.methods.tuned.matching import match
from quantmill.model.hooks import MatmulHooks, Watcher
from quantmill.model.matrices import Matrix
from quantmill.model.stored import EMBEDDINGS, HEAD, StoredTensor
from quantmill.quant.moments import Moments

# This many positions at the start of a window give no gradients. The first token carries massive activations, which a
# late block cancels again. Its logits are so sensitive that they would claim that block's bits, although no answer is
# ever drawn from them.
_UNSCORED = 1


@dataclass
class Outer:
    """This holds the statistics of the head and the embeddings while the gradients pass back through the blocks."""

    tokens: int  # This many tokens are held out.
    inputs: ActivationStatistics = field(default_factory=ActivationStatistics)
    held_out: ActivationStatistics = field(default_factory=ActivationStatistics)
    gradients: dict[str, Gradients] = field(default_factory=dict)

    def add_head(
        self, walk: CalibrationWalk, tensors: Sequence[StoredTensor], rest: Sequence[range], held_out: int
    ) -> None:
        """Gather the head's inputs, and start the gradients of the first `held_out` windows."""
        with walk.holding(walk.depth) as parameters:
            matrices = _match(walk, tensors, parameters)
            has_head = any(matrix.name == HEAD for matrix in matrices)  # A file can hold tied embeddings twice.
            multiplied = [matrix for matrix in matrices if not (has_head and matrix.name == EMBEDDINGS)]
            walk.observe(walk.depth, self.inputs.watcher(multiplied), rest)
            self.gradients = {m.name: Gradients.empty(m, parameters, self.tokens) for m in matrices}
            start_gradients(walk, watcher(multiplied, self.held_out, self.gradients), held_out)

    def add_embeddings(
        self,
        walk: CalibrationWalk,
        tensors: Sequence[StoredTensor],
        held_out: Sequence[range],
        first: CalibrationWalk | None,
    ) -> None:
        """Gather the gradients at the first block, which are to the embeddings what inputs are to a matrix.

        Embeddings that are tied to the head get a blend of both kinds of Hessian. The walk of the `first` tokens adds
        only to the predicted losses.
        """
        halves: dict[str, list[Moments]] = {}
        energies: dict[str, float] = {}

        def listen(name: str, tokens: Tensor, gradient: Tensor) -> None:
            vectors = gradient.flatten(0, -2)
            first, second = vectors.tensor_split(2)
            pair = halves.setdefault(name, [Moments.empty(1, vectors.shape[1], vectors.device) for _ in range(2)])
            pair[0].add(first)
            pair[1].add(second)
            energies[name] = energies.get(name, 0.0) + float(vectors.square().sum())
            # Only the second half is held out, so it counts twice.
            self.gradients[name].sketch.add_lookups(tokens.flatten()[len(first) :], 2**0.5 * second)

        def listen_to_first(name: str, tokens: Tensor, gradient: Tensor) -> None:
            self.gradients[name].sketch.add_lookups(tokens.flatten(), gradient.flatten(0, -2))

        def look_up(own: CalibrationWalk, batches: Sequence[range], listener: Callable[..., None]) -> None:
            def watch(parameter: str, _matrix: int, inputs: Tensor) -> Callable[[Tensor], None] | None:
                looked_up = parameter in names and not inputs.is_floating_point()
                return partial(listener, names[parameter], inputs) if looked_up else None

            for batch in batches:
                with torch.enable_grad(), MatmulHooks(parameters, watch):
                    hidden = own.layers.embed(own.tokens(batch))
                if hidden.requires_grad:
                    torch.autograd.backward(hidden, own.read(GRADIENTS, 0, batch))

        with walk.holding(walk.depth) as parameters:
            names = {m.parameter: m.name for m in _match(walk, tensors, parameters) if m.name != HEAD}
            look_up(walk, held_out, listen)
            if first:
                look_up(first, first.batches, listen_to_first)

        for name, pair in halves.items():
            sides = list(zip((self.inputs, self.held_out), pair, strict=True))
            if name in self.inputs.owners:
                as_head = sum(inputs.moments[name].counts[0] for inputs, _ in sides)
                weight = energies[name] / max(float(self.gradients[name].energy), 1e-30) * as_head / self.tokens
                for inputs, moments in sides:
                    inputs.moments[name].merge(moments, weight)
            else:
                for inputs, moments in sides:
                    inputs.owners[name], inputs.moments[name] = name, moments
        self.gradients = {name: found for name, found in self.gradients.items() if name in self.inputs.owners}


def start_gradients(walk: CalibrationWalk, watch: Watcher, windows: int) -> None:
    """Write the gradients of the last hidden states of the first windows."""
    draw = partial(_draw, torch.Generator().manual_seed(0))
    walk.backward_from_logits(draw, watch, batched(range(windows), 1), bfloat16=False, unscored=_UNSCORED)


def _match(walk: CalibrationWalk, tensors: Sequence[StoredTensor], parameters: Mapping[str, Tensor]) -> list[Matrix]:
    """Find each tensor's parameter. The head can have the embeddings' values, so it is compared only with its own."""
    head = {name: parameter for name, parameter in parameters.items() if parameter is walk.model.head_weights}
    return [found for tensor in tensors for found in match([tensor], head if tensor.name == HEAD else parameters)]


def _draw(generator: torch.Generator, logits: Tensor) -> Tensor:
    """Return the gradient of the loss at tokens drawn from these logits. Its square is the Fisher information."""
    slopes = torch.threshold_(logits.softmax(-1), 1e-12, 0)  # Subnormal numbers would make a CPU crawl.
    chances, totals = torch.rand(len(slopes), 1, generator=generator).to(slopes.device), slopes.cumsum(-1)
    if not (totals[:, -1] > 0.5).all():
        raise QuantmillError("the model's output is not finite; check its weights")
    drawn = torch.searchsorted(totals, chances * totals[:, -1:]).clamp_(max=slopes.shape[1] - 1)
    return slopes.scatter_add_(1, drawn, -torch.ones_like(chances))
