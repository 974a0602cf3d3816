"""The statistics of what lies outside the blocks: the head, where gradients start, and the embeddings."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantmill.errors import QuantmillError
from quantmill.methods.tuned.matching import Match, match
from quantmill.methods.tuned.observing import Gradients, Inputs, Observer
from quantmill.model.hooks import MatmulHooks
from quantmill.model.stored import EMBEDDINGS, HEAD, StoredTensor
from quantmill.model.walk import LayerWalk, ReachedError
from quantmill.quant.moments import Moments

LOGIT_TOKENS = 128


def match_outside(walk: LayerWalk, tensors: Sequence[StoredTensor], parameters: Mapping[str, Tensor]) -> list[Match]:
    """A head can have the very values of the embeddings, so it is looked for among nothing else."""
    head = {name: parameter for name, parameter in parameters.items() if parameter is _head_weights(walk)}
    return [found for tensor in tensors for found in match([tensor], head if tensor.name == HEAD else parameters)]


def _head_weights(walk: LayerWalk) -> Tensor | None:
    return getattr(walk.model.module.get_output_embeddings(), "weight", None)


def _multiplied(matches: Sequence[Match]) -> list[Match]:
    """A file can hold tied embeddings twice, and then each copy has one use."""
    has_head = any(found.tensor.name == HEAD for found in matches)
    return [found for found in matches if not (has_head and found.tensor.name == EMBEDDINGS)]


@dataclass
class Outer:
    seen: Inputs
    held_out: Inputs
    gradients: dict[str, Gradients]
    tokens: int  # held out

    @staticmethod
    def start(
        walk: LayerWalk, matches: Sequence[Match], parameters: Mapping[str, Tensor], rest: Iterable[Tensor], tokens: int
    ) -> "Outer":
        """`rest` are the last hidden states of the windows that are not held out. They need no logits."""
        observer, head = Observer(_multiplied(matches)), _head_weights(walk)

        def watch(parameter: str, matrix: int, inputs: Tensor) -> None:
            observer(parameter, matrix, inputs)
            if inputs.is_floating_point() and parameters[parameter] is head:
                raise ReachedError

        for hidden in rest:
            with MatmulHooks(parameters, watch), suppress(ReachedError):
                walk.logits(hidden)
        gradients = {}
        for found in matches:
            weights = found.weights(parameters)
            scales = weights.new_ones(len(weights), weights.shape[2])
            gradients[found.tensor.name] = Gradients.empty(found.tensor, weights, scales, tokens)
        return Outer(observer.inputs, Inputs(), gradients, tokens)

    def draw(
        self, walk: LayerWalk, matches: Sequence[Match], parameters: Mapping[str, Tensor], windows: Iterable[Tensor]
    ) -> Iterator[Tensor]:
        """For each window's last hidden states, the gradient of the log-probability of tokens drawn from the model.

        Its square is the Fisher information, which is the curvature of the KL divergence.
        """
        observer = Observer(_multiplied(matches), self.gradients)
        self.held_out, generator = observer.inputs, torch.Generator().manual_seed(0)
        for hidden in windows:
            gradients = []
            for part in hidden.split(LOGIT_TOKENS, 1):
                with torch.enable_grad(), MatmulHooks(parameters, observer):
                    logits = walk.logits(leaf := part.clone().requires_grad_())
                slopes = torch.threshold_(logits[0].softmax(-1), 1e-12, 0)  # subnormal numbers make a CPU crawl
                chances, totals = torch.rand(len(slopes), 1, generator=generator).to(slopes.device), slopes.cumsum(-1)
                if not (totals[:, -1] > 0.5).all():
                    raise QuantmillError("the model's output is not finite; check its weights")
                drawn = torch.searchsorted(totals, chances * totals[:, -1:]).clamp_(max=slopes.shape[1] - 1)
                gradients += torch.autograd.grad(
                    logits, leaf, slopes.scatter_add_(1, drawn, -torch.ones_like(chances))[None]
                )
            yield torch.cat(gradients, 1)

    def add_embeddings(
        self,
        walk: LayerWalk,
        matches: Sequence[Match],
        parameters: Mapping[str, Tensor],
        batches: Iterable[tuple[Tensor, Tensor]],
    ) -> None:
        """`batches` are tokens, with the gradients at the first block.

        To a table of embeddings the gradients are what inputs are to a matrix. A tied table gets a blend of both.
        """
        names = {found.parameter: found.tensor.name for found in matches if found.tensor.name != HEAD}
        halves: dict[str, list[Moments]] = {}
        energies = dict.fromkeys(names.values(), 0.0)

        def listen(name: str, tokens: Tensor, gradient: Tensor) -> None:
            vectors = gradient.flatten(0, -2)
            first, second = vectors.tensor_split(2)
            pair = halves.setdefault(name, [Moments.empty(1, vectors.shape[1], vectors.device) for _ in range(2)])
            pair[0].add(first)
            pair[1].add(second)
            energies[name] += float(vectors.square().sum())
            # Only the second half is held out, so it counts twice.
            self.gradients[name].sketch.add_lookups(tokens.flatten()[len(first) :], 2**0.5 * second)

        def watch(parameter: str, _matrix: int, inputs: Tensor) -> Callable[[Tensor], None] | None:
            looked_up = parameter in names and not inputs.is_floating_point()
            return partial(listen, names[parameter], inputs) if looked_up else None

        for tokens, gradient in batches:
            with torch.enable_grad(), MatmulHooks(parameters, watch):
                hidden = walk.embed(tokens)
            if hidden.requires_grad:
                torch.autograd.backward(hidden, gradient)

        for name, pair in halves.items():
            sides = list(zip((self.seen, self.held_out), pair, strict=True))
            if name in self.seen.owners:
                as_head = sum(inputs.moments[name].counts[0] for inputs, _ in sides)
                weight = energies[name] / max(float(self.gradients[name].energy), 1e-30) * as_head / self.tokens
                for inputs, moments in sides:
                    inputs.moments[name].merge(moments, weight)
            else:
                for inputs, moments in sides:
                    inputs.owners[name], inputs.moments[name] = name, moments
        self.gradients = {name: found for name, found in self.gradients.items() if name in self.seen.owners}
