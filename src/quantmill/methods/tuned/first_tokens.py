"""Thousands of first tokens are calibrated, each as a window of length one.

A model without BOS builds its attention sink from whichever token opens the text. Most tokens give the same sink, but
some, such as a tab, only just give one, and a small error in an early block then harms all that follows. The few tokens
that open calibration windows say nothing of those. A first token's hidden states depend on it alone, and later tokens
read them through a norm, so the loss that stands in for theirs is the relative error of those states.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantmill.evaluate.first_tokens import LENGTH, SCORED, WINDOWS, Sweep
from quantmill.maths import divergence as maths
from quantmill.methods.calibration.walk import GRADIENTS, HIDDEN, CalibrationWalk, batched
from quantmill.methods.tuned import memory
from quantmill.model.streamed import StreamedModel
from quantmill.model.tokenizer import Tokenizer
from quantmill.model.walk import LayerWalk

_WEIGHT = 4  # The mean squared relative error of first tokens counts as half this many times as much KLD.
_SIGN_ROWS = 256
_RECURRENT_CHUNK = 64  # Recurrent blocks that name no `chunk_size` have this one.
_USUAL = ("\t", "\n", " ", "    ", "#", "<", " <", "{", " {", "[", '"', "-", " *", "/", "1", "The")
_SWEPT_TEXT = (
    "When the river rose in the spring, the miller and her two sons carried the grain up to the loft, sack by sack. "
    "Le lendemain, tout le village est venu voir les dégâts, et personne ne savait qui allait payer. "
    "By noon the water had gone down again, and the wheel was turning as if nothing had happened."
)


@dataclass
class Openers:
    """These tokens are tried at the start of a text, in calibration and in the sweep that checks a file."""

    calibrated: list[int]  # There are none if BOS opens every text, since the windows then cover position 0.
    spelled: dict[int, str]  # The sweep chooses among these, which are plain text, and starts with the first of them.
    bos: list[int]
    text: list[int]  # This follows each token of the sweep.
    vocabulary_size: int

    @staticmethod
    def choose(tokenizer: Tokenizer, windows: Sequence[Sequence[int]], count: int) -> "Openers":
        """Take `count` tokens for calibration, of which half have the lowest ids.

        In BPE those are the single characters and the commonest merges. The others are the special tokens, the
        commonest in the windows, and a sample of the whole vocabulary.
        """
        size, special = tokenizer.size, tokenizer.added_tokens()
        seen = Counter(token for window in windows for token in window if token >= 0)
        commonest = [token for token, _ in seen.most_common()]
        shuffled = torch.randperm(size, generator=torch.Generator().manual_seed(0)).tolist()
        turns = itertools.zip_longest(range(0, size, 2), range(1, size, 2), commonest, shuffled)
        offered = [token for text in _USUAL for token in tokenizer.text(text)[-1:]] + [*special][: count // 16]
        offered += [token for turn in turns for token in turn if token is not None]
        texts = ((token, tokenizer.decode([token])) for token in dict.fromkeys(offered))
        used = ((token, text) for token, text in texts if text)  # The padding of a vocabulary spells nothing.
        taken = dict(itertools.islice(used, max(count, WINDOWS)))
        plain = {token: text for token, text in taken.items() if token not in special and _is_plain(text)}
        bos = [] if tokenizer.bos is None else [tokenizer.bos]
        text = tokenizer.text(_SWEPT_TEXT)[: LENGTH - 1 - len(bos)]
        return Openers([] if bos else [*taken], plain, bos, text, size)

    def sweep(self, model: StreamedModel, fragility: Mapping[int, float], batch_tokens: int, scratch: Path) -> Sweep:
        """Run the reference on the usual first tokens, and on those that calibration found most fragile."""
        usual, others = [*self.spelled][: len(_USUAL)], [*self.spelled][len(_USUAL) :]
        tokens = [*usual, *sorted(others, key=lambda token: -fragility.get(token, 0))][:WINDOWS]
        windows = [[*self.bos, token, *self.text] for token in tokens]
        scratch.mkdir(exist_ok=True)
        batches = batched(range(len(windows)), max(1, batch_tokens // max(LENGTH, _padded_length(model))))
        walk, sketches, random = CalibrationWalk(model, windows, batches, scratch), [], np.random.default_rng(0)
        walk.embed()
        for index in range(walk.depth):
            walk.forward(range(index, index + 1))
            walk.discard(HIDDEN, index)
        with walk.holding(walk.depth):
            for window in batched(range(len(windows)), 1):
                logits = walk.run(walk.depth, walk.read(HIDDEN, walk.depth, window)[:, -SCORED:])
                found = maths.distributions(logits[0, :, : self.vocabulary_size].cpu().numpy())
                sketches.append(maths.sketch(found, random.random(SCORED)))
        return Sweep(np.array([self.spelled[token] for token in tokens]), np.array(windows), np.stack(sketches))


def _is_plain(text: str) -> bool:
    """Say whether people type this. Models hardly know control characters or stray bytes, at any precision."""
    return all(character in "\t\n" or character.isprintable() for character in text) and "\ufffd" not in text


def count(model: StreamedModel, windows: Sequence[Sequence[int]]) -> int:
    """Return how many first tokens are calibrated beside these windows."""
    return memory.first_tokens(sum(map(len, windows)), _padded_length(model))


def _padded_length(model: StreamedModel) -> int:
    """Return what a window of one token costs, in tokens. A recurrent block, which has a convolution, pads it."""
    modules = [module for name in model.decoder_blocks for module in model.blocks[name].modules()]
    if not any(isinstance(module, torch.nn.Conv1d) for module in modules):
        return 1
    return max(getattr(module, "chunk_size", _RECURRENT_CHUNK) for module in modules)


class FirstTokenWalk(CalibrationWalk):
    """First tokens pass through the blocks in `reached`, in which sinks form. Their states start each scratch file."""

    def __init__(
        self, model: StreamedModel, tokens: Sequence[int], batch_tokens: int, held_out_tokens: int, scratch: Path
    ) -> None:
        together = max(1, batch_tokens // _padded_length(model))
        batches = batched(range(len(tokens)), together)
        layers = LayerWalk(model, {(len(batch), 1) for batch in batches})
        super().__init__(model, [[token] for token in tokens], batches, scratch, layers)
        self.reached = range(math.ceil(self.depth / 2))
        # With this factor, sums over the first tokens compare with sums over the held-out tokens.
        self._scale = math.sqrt(_WEIGHT * held_out_tokens / len(tokens) / len(self.reached))

    def leaving_gradients(self, index: int, batch: range, output: Tensor) -> Tensor:
        """Add a random gradient whose square, on average, is the squared relative error of the block's output.

        Along the state itself it has one sign in all blocks, so that a change in the sink's size never cancels.
        """
        output = output.detach()
        lengths = output.norm(dim=2, keepdim=True).clamp(min=1e-20)
        along, across = output / lengths, self._signs(index + 1, batch)
        across -= along * (along * across).sum(2, keepdim=True)
        along *= self._signs(0, batch)[:, :, :1] / math.sqrt(len(self.reached))
        own = (along + across) * (self._scale / lengths)
        return own + self.read(GRADIENTS, index + 1, batch) if index + 1 in self.reached else own

    def fragility(self) -> dict[int, float]:
        """Return how much a small relative error in each token's embedding matters, once gradients have got there."""
        found = {}
        with self.holding(self.depth):
            for batch in self.batches:
                tokens = self.tokens(batch)
                costs = self.layers.embed(tokens).norm(dim=2) * self.read(GRADIENTS, 0, batch).norm(dim=2)
                found |= dict(zip(tokens.flatten().tolist(), costs.flatten().tolist(), strict=True))
        return found

    def _signs(self, seed: int, batch: range) -> Tensor:
        """Return random signs that do not depend on how the tokens are cut into batches."""
        table = torch.randint(2, (_SIGN_ROWS, 1, self.layers.width), generator=torch.Generator().manual_seed(seed))
        return (2.0 * table - 1)[torch.tensor(batch) % _SIGN_ROWS].to(self.model.device)
