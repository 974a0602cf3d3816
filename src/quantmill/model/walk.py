"""The parts of any transformers model can be run one at a time, without naming an architecture."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from quantmill.errors import QuantmillError
from quantmill.model import walkable
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel

_Call = tuple[tuple[Any, ...], dict[str, Any]]
_CHOICE = "prev_topk_indices"  # GLM-5's blocks pass on which positions each token attends to under this name.


class ReachedError(Exception):
    """This ends a forward pass that has got as far as is needed."""


class LayerWalk:
    """The model's own forward pass, with its blocks bypassed, shows in which order they run and what else they get.

    The caller holds the part that it runs: a block for `run`, and what lies outside them for `embed` and `logits`.
    """

    def __init__(self, model: StreamedModel, shapes: Iterable[tuple[int, int]]) -> None:
        """Record the arguments of every block, for batches of these numbers of windows and tokens."""
        self.model, self.width = model, 0  # The hidden state of one token has `width` values.
        self._calls: dict[tuple[int, ...], dict[str, _Call]] = {}
        self._rest: tuple[Any, ...] | None = None  # A block that returns a tuple has these after its hidden states.
        self._config = model.module.config.get_text_config().to_dict()
        self._passes_choice = walkable.shares_plain_choice(self._config)
        with torch.no_grad(), model.holding(OUTSIDE_BLOCKS):
            tokens = torch.arange(8, device=model.device).view(2, 1, 4)
            calls, others = (self._record(window, run_first=True) for window in tokens)
            if not calls or not _alike(calls, others):
                raise _unwalkable("its blocks take more from the tokens than their hidden states")
            for shape in shapes:
                self._calls[shape] = self._record(torch.zeros(shape, dtype=torch.long, device=model.device))
        self.blocks = list(calls)

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the hidden states that enter the first block. A negative id gets its row of the model's `images`."""
        reached = []

        def stop(_name: str, hidden: Tensor, _call: _Call) -> None:
            reached.append(hidden)
            raise ReachedError

        with self._bypassed(stop), suppress(ReachedError):
            self.model.module(input_ids=tokens.clamp(min=0), use_cache=False)
        if self.model.images is None:
            return reached[0]
        # Some encoders append inputs for later blocks to each row, which are left out.
        rows = self.model.images[(-1 - tokens[tokens < 0]).cpu().numpy(), : self.width]
        return reached[0].index_put((tokens < 0,), torch.from_numpy(rows).to(tokens.device))

    def run(self, block: str, hidden: Tensor) -> Tensor:
        arguments, keywords = self._calls[hidden.shape[:2]][block]
        if self._passes_choice:
            keywords = keywords | {_CHOICE: self._choice(block, hidden)}
        output = self.model.blocks[block].forward(hidden, *arguments, **keywords)
        if self._passes_choice:
            setattr(output[0], _CHOICE, output[1])
        return output if isinstance(output, Tensor) else output[0]

    def _choice(self, block: str, hidden: Tensor) -> Tensor | None:
        """Return the positions that the block before has chosen. States that come from a file no longer have them."""
        (windows, length), most = hidden.shape[:2], self._config["index_topk"]
        if hasattr(hidden, _CHOICE) or self._config["indexer_types"][self.model.decoder_blocks.index(block)] == "full":
            return getattr(hidden, _CHOICE, None)
        if length > most:
            raise QuantmillError(
                f"this model's blocks share a choice among more than {most} tokens, so they cannot be calibrated one "
                f"at a time on windows of {length}; give the corpus a `length` of at most {most}"
            )
        positions = torch.arange(length, device=hidden.device)
        return positions.where(positions <= positions[:, None], -1).expand(windows, -1, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for the hidden states that leave the last block."""
        tokens = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        with self._bypassed(lambda *_: self._as_output(hidden)):
            return self.model.module(input_ids=tokens, use_cache=False).logits  # type: ignore[no-any-return]

    def _record(self, tokens: Tensor, *, run_first: bool = False) -> dict[str, _Call]:
        calls: dict[str, _Call] = {}
        passed: list[Tensor] = []

        def note(name: str, hidden: Tensor, call: _Call) -> Any:
            if name in calls or (passed and not torch.equal(hidden, passed.pop())):
                raise _unwalkable("its blocks do not simply follow one another")
            if run_first and not calls:
                block = self.model.blocks[name]
                with self.model.holding(name):
                    output = type(block).forward(block, hidden, *call[0], **call[1])
                self._rest = None if isinstance(output, Tensor) else tuple(output[1:])
            if self._passes_choice:
                call[1].pop(_CHOICE)
            calls[name], self.width = call, hidden[0, 0].numel()
            passed.append(hidden + 1)
            return self._as_output(passed[0])

        with self._bypassed(note):
            self.model.module.base_model(input_ids=tokens, use_cache=False)
        return calls

    def _as_output(self, hidden: Tensor) -> Any:
        return hidden if self._rest is None else (hidden, *self._rest)

    @contextmanager
    def _bypassed(self, stand_in: Callable[[str, Tensor, _Call], Any]) -> Iterator[None]:
        def forward(name: str, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
            return stand_in(name, hidden_states, (arguments, keywords))

        for name, block in self.model.blocks.items():
            block.forward = partial(forward, name)
        try:
            yield
        finally:
            for block in self.model.blocks.values():
                del block.forward


def _alike(first: Any, second: Any) -> bool:
    ours, theirs = ([leaf for leaf in tree_leaves(calls) if isinstance(leaf, Tensor)] for calls in (first, second))
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _unwalkable(reason: str) -> QuantmillError:
    return QuantmillError(f"this model cannot be run one block at a time: {reason}; use `method: stock` for it")
