"""This module turns tokens into logits with a transformers model."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from quantmill.runtimes.runtime import Logits, Runtime, TokenRun

_BATCH_TOKENS = 512  # This counts the padding too.
_BATCH_CACHED_TOKENS = 16384
_SHORT_SEGMENT_TOKENS = 64

# A segment has each layer's keys and values as [heads, tokens, width]. It never changes, so forks can share it.
Segment = list[Tensor]


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    state: Any = None  # A model with recurrent layers keeps its whole cache here, in place of segments.


class TransformersRuntime(Runtime):
    """Models that have only attention run in padded batches. Padding would leak into a recurrent state."""

    def __init__(self, module: Any) -> None:
        self._module, config = module, module.config.get_text_config()
        self.vocab_size = config.vocab_size
        kinds = set(getattr(config, "layer_types", None) or ())
        self._batches = kinds <= {"full_attention", "sliding_attention"}
        self._sequences: dict[int, _Sequence] = {}

    def feed(self, pieces: Sequence[TokenRun]) -> Iterator[Logits]:
        for batch in self._group(pieces):
            with torch.no_grad():
                logits = self._run_batch(batch) if self._batches else self._run_alone(batch[0])
            for piece in batch:
                self._held(piece.sequence).tokens += piece.tokens
            if len(logits):
                yield logits.float().cpu().numpy()

    def fork(self, source: int, target: int) -> None:
        held = self._held(source)
        self._sequences[target] = _Sequence([*held.tokens], [*held.segments], copy.deepcopy(held.state))

    def drop(self, sequence: int) -> None:
        self._sequences.pop(sequence, None)

    def reset(self) -> None:
        self._sequences.clear()

    def end_tokens(self) -> set[int]:
        return end_tokens_of(self._module.generation_config)

    def _held(self, sequence: int) -> _Sequence:
        return self._sequences.setdefault(sequence, _Sequence())

    def _group(self, pieces: Sequence[TokenRun]) -> Iterator[list[TokenRun]]:
        batch: list[TokenRun] = []
        for sequence, tokens, outputs in pieces:
            for start in range(0, len(tokens), _BATCH_TOKENS):
                part = tokens[start : start + _BATCH_TOKENS]
                piece = TokenRun(sequence, part, min(len(part), max(0, start + len(part) - len(tokens) + outputs)))
                if batch and (start or not self._fit([*batch, piece])):
                    yield batch
                    batch = []
                batch.append(piece)
        if batch:
            yield batch

    def _fit(self, batch: Sequence[TokenRun]) -> bool:
        width = max(len(piece.tokens) for piece in batch)
        past = max(len(self._held(piece.sequence).tokens) for piece in batch)
        return self._batches and len(batch) * width <= _BATCH_TOKENS and len(batch) * past <= _BATCH_CACHED_TOKENS

    def _run_batch(self, batch: Sequence[TokenRun]) -> Tensor:
        """Pasts are padded on the left and new tokens on the right, so that a sliding window meets no gap."""
        held, device = [self._held(piece.sequence) for piece in batch], self._module.device
        past, width = max(len(one.tokens) for one in held), max(len(piece.tokens) for piece in batch)
        ids, positions = torch.zeros(2, len(batch), width, dtype=torch.long)
        mask = torch.zeros(len(batch), past + width, dtype=torch.long)
        for row, (piece, one) in enumerate(zip(batch, held, strict=True)):
            ids[row, : len(piece.tokens)] = torch.tensor(piece.tokens)
            positions[row, : len(piece.tokens)] = len(one.tokens) + torch.arange(len(piece.tokens))
            mask[row, past - len(one.tokens) :] = 1
        cache = _padded_cache(held, past)
        kept = max(1, *(width - len(piece.tokens) + piece.outputs for piece in batch if piece.outputs), 1)
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        logits = self._module(**inputs, cache=cache, use_cache=True, logits_to_keep=kept).logits
        tensors, rows = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)], []
        for row, (piece, one) in enumerate(zip(batch, held, strict=True)):
            merged = one.segments.pop() if one.segments and _tokens(one.segments[-1]) < _SHORT_SEGMENT_TOKENS else None
            new = slice(past - (_tokens(merged) if merged else 0), past + len(piece.tokens))
            one.segments.append([tensor[row, :, new].clone() for tensor in tensors])
            end = logits.shape[1] - width + len(piece.tokens)
            rows.append(logits[row, end - piece.outputs : end])
        return torch.cat(rows)

    def _run_alone(self, piece: TokenRun) -> Tensor:
        """Many recurrent layers can resume only one token at a time, so a longer piece starts over."""
        held = self._held(piece.sequence)
        state = held.state if len(piece.tokens) == 1 else None
        ids = torch.tensor([[*(held.tokens if state is None else ()), *piece.tokens]], device=self._module.device)
        output = self._module(input_ids=ids, use_cache=True, logits_to_keep=max(1, piece.outputs), cache=state)
        held.state = output.cache
        return output.logits[0, output.logits.shape[1] - piece.outputs :]  # type: ignore[no-any-return]


def end_tokens_of(generation_config: Any) -> set[int]:
    ends = generation_config.eos_token_id
    return set(ends) if isinstance(ends, list) else {ends} - {None}


def _tokens(segment: Segment) -> int:
    return segment[0].shape[1]


def _padded_cache(held: Sequence[_Sequence], past: int) -> Any:
    cache = transformers.DynamicCache()
    model = next((one.segments[0] for one in held if one.segments), [])
    tensors = [like.new_zeros(len(held), like.shape[0], past, like.shape[2]) for like in model]
    for row, one in enumerate(held):
        at = past - len(one.tokens)
        for segment in one.segments:
            for tensor, part in zip(tensors, segment, strict=True):
                tensor[row, :, at : at + part.shape[1]] = part
            at += _tokens(segment)
    for layer in range(len(tensors) // 2):
        cache.update(tensors.pop(0), tensors.pop(0), layer)
    return cache
