"""This module turns tokens into logits one block at a time, for a model that is too large to load."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig

from quantmill.model.shapes import PAGED_GROWTH
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel
from quantmill.model.walk import LayerWalk
from quantmill.runtimes.runtime import BATCH_TOKENS, PASS_TOKENS, Logits, Runtime, TokenRun
from quantmill.runtimes.transformers.runtime import end_tokens_of

_LENGTH_STEP = 32  # Rows are padded to a multiple of this, so that their batches have few shapes.
_LOGIT_TOKENS = 512

_Batch = list[TokenRun]  # Each piece has all the tokens of its sequence.


class WalkedRuntime(Runtime):
    """A pass reads every block once, so it takes as many tokens as it can. Nothing is cached between passes."""

    walks = True

    def __init__(self, folder: Path, *, trust_remote_code: bool = False, vocab_size: int | None = None) -> None:
        """A `vocab_size` leaves out the padding at the end of the model's vocabulary."""
        self.model = StreamedModel(folder, trust_remote_code=trust_remote_code, exact=False)
        config = self.model.module.config.get_text_config()
        if getattr(config, "attn_logit_softcapping", None):  # Only eager attention applies the cap.
            self.model.module.set_attn_implementation("eager")
        self.vocab_size = min(config.vocab_size, vocab_size or config.vocab_size)
        self._tokens: dict[int, list[int]] = {}

    def quantize_activations(self) -> None:
        """Round the inputs of the layers for which the checkpoint asks that, as transformers does."""
        from quantmill.runtimes.transformers import activations

        activations.quantize(self.model.module, self.model.checkpoint)

    def feed(self, pieces: Sequence[TokenRun]) -> Iterator[Logits]:
        def whole(piece: TokenRun) -> TokenRun:
            self._tokens[piece.sequence] = tokens = [*self._tokens.get(piece.sequence, ()), *piece.tokens]
            return piece._replace(tokens=tokens)

        return self._run([piece for piece in map(whole, pieces) if piece.outputs])

    def fork(self, source: int, target: int) -> None:
        self._tokens[target] = self._tokens.get(source, [])

    def drop(self, sequence: int) -> None:
        self._tokens.pop(sequence, None)

    def reset(self) -> None:
        self._tokens.clear()

    def end_tokens(self) -> set[int]:
        if ((folder := self.model.checkpoint.folder) / "generation_config.json").exists():
            return end_tokens_of(GenerationConfig.from_pretrained(folder))
        return end_tokens_of(self.model.module.generation_config)

    def _run(self, rows: Iterable[TokenRun]) -> Iterator[Logits]:
        batches: list[_Batch] = []
        for batch in _packed(rows, BATCH_TOKENS * (PAGED_GROWTH if self.model.paged else 1)):
            if batches and sum(len(one) * _width(one) for one in (*batches, batch)) > PASS_TOKENS:
                yield from self._pass(batches)
                batches = []
            batches.append(batch)
        if batches:
            yield from self._pass(batches)

    @torch.no_grad()
    def _pass(self, batches: Sequence[_Batch]) -> Iterator[Logits]:
        """Padding follows the tokens, where neither attention nor a recurrent state lets them see it."""
        model, tokens = self.model, [_padded(batch) for batch in batches]
        with model.holding(OUTSIDE_BLOCKS):
            walk = LayerWalk(model, {(len(ids), ids.shape[1]) for ids in tokens})
            hidden = [walk.embed(ids.to(model.device)) for ids in tokens]
        for block in walk.blocks:
            with model.holding(block):
                for index in range(len(hidden)):
                    hidden[index] = walk.run(block, hidden[index])
        with model.holding(OUTSIDE_BLOCKS):
            for piece, states in zip(itertools.chain(*batches), itertools.chain(*hidden), strict=True):
                for some in states[len(piece.tokens) - piece.outputs : len(piece.tokens)].split(_LOGIT_TOKENS):
                    yield walk.logits(some[None])[0, :, : self.vocab_size].float().cpu().numpy()


def _width(batch: _Batch) -> int:
    longest = max(len(piece.tokens) for piece in batch)
    return longest + -longest % _LENGTH_STEP


def _packed(rows: Iterable[TokenRun], most_tokens: int) -> Iterator[_Batch]:
    batch: _Batch = []
    for row in rows:
        if batch and (len(batch) + 1) * _width([*batch, row]) > most_tokens:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _padded(batch: _Batch) -> Tensor:
    width = _width(batch)
    return torch.tensor([[*piece.tokens, *[0] * (width - len(piece.tokens))] for piece in batch])
