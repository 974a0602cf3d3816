"""The model writes many windows at a time. Prompts are read whole, and a finished window makes room for the next."""

import dataclasses
import itertools
import math
import random
from collections import deque
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from quantmill.config.corpora import WRITTEN_SHARE, Corpus, Domain
from quantmill.corpus import builtin, dialogue, seeds
from quantmill.corpus.dialogue import Cue, Dialogue
from quantmill.corpus.windows import Span
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import Tokenizer
from quantmill.runtimes.runtime import Logits, Runtime, TokenRun

USUAL_CACHED_TOKENS = 32768
_MOST_SEQUENCES = 128
_LEAST_SEQUENCE_TOKENS = 512  # However short a sequence is, it has its logits and any recurrent state.
_BLAS_SEQUENCES = 32
_MIN_P = 0.02  # A token below this share of the likeliest one's probability would derail a text.
_LEAST_REPLY_TOKENS = 256
_LENGTH_FOR_SEVERAL_TOOLS = 1024  # Their descriptions would take most of a shorter window.
_LONG_PROMPT_SHARE = 0.75  # The passages of a long request take this much of its window.


@dataclasses.dataclass
class OpenWindow:
    """This is a window that is being written. It goes through its dialogues until it is full or has no more."""

    domain: Domain
    dialogues: Iterator[Dialogue]
    length: int
    reply_tokens: int  # The model writes at most this many tokens in one dialogue.
    tokenizer: Tokenizer
    chance: random.Random

    def __post_init__(self) -> None:
        self.tokens = [] if self.tokenizer.bos is None else [self.tokenizer.bos]
        self.replies: list[Span] = []
        self._is_replying: bool = False
        self._left: int = 0  # The model may still write this many tokens of the dialogue.
        self._open([])

    @property
    def is_done(self) -> bool:
        return not self._left or len(self.tokens) >= self.length

    def add(self, token: int, end_tokens: Collection[int]) -> None:
        """Append a token that the model wrote, and the next prompt if that ends its reply."""
        start = self.replies.pop()[0] if self._is_replying else len(self.tokens)
        self.tokens.append(token)
        self.replies.append((start, len(self.tokens)))
        self._is_replying, self._left = True, self._left - 1
        if token not in end_tokens:
            if not self._left:
                self._open(self.tokenizer.text("\n\n"))
            return
        while self._cues and self._left:
            cue = self._cues.popleft()
            if cue.after_end(end_tokens) and cue.tool in self.tokenizer.decode(self.tokens[start:]):
                self._ask(cue.after_end(end_tokens))
                return
        self._open([])

    def _open(self, separator: list[int]) -> None:
        following = next(self.dialogues, None)
        self._left = self.reply_tokens if following else 0
        if following:
            self._cues: deque[Cue] = deque(following.cues)
            self._ask(separator + following.opening)

    def _ask(self, tokens: list[int]) -> None:
        self.tokens += tokens[: self.length - len(self.tokens)]
        self._is_replying = False


def drafts(corpus: Corpus, index: int, count: int, length: int, tokenizer: Tokenizer) -> list[OpenWindow]:
    """Start this many windows of one generated source. With `score: replies`, each holds one dialogue."""
    source, started = corpus.sources[index], []
    domains = [source.domain] * count if source.domain else seeds.domains(source.split_name, count)
    room = length - (tokenizer.bos is not None)
    for domain, run in itertools.groupby(domains):
        label = f"{corpus.seed} {index} {domain}"
        drawn = seeds.draw(source.split_name, domain, random.Random(label))
        if domain == "long":
            drawn = _with_passages(drawn, int(_LONG_PROMPT_SHARE * room), tokenizer, random.Random(label))
        if length < _LENGTH_FOR_SEVERAL_TOOLS:
            drawn = map(_with_one_tool, drawn)
        dialogues = (dialogue.of(seed, tokenizer) for seed in drawn)
        for number, _ in enumerate(run):
            chance = random.Random(f"{label} {number}")
            if corpus.score == "replies":
                written = max(1, int(WRITTEN_SHARE * length))
                only = _within(next(dialogues), room - written)
                needed = length - room + len(only.opening) + sum(len(cue.tokens) for cue in only.cues) + written
                started.append(OpenWindow(domain, iter([only]), min(needed, length), written, tokenizer, chance))
            else:
                # Reasoning needs room to reach its answer. Elsewhere, more prompts give a wider text.
                written = length if domain == "reasoning" else max(_LEAST_REPLY_TOKENS, length // 2)
                fitting = (_within(own, 3 * room // 4) for own in dialogues)
                started.append(OpenWindow(domain, fitting, length, written, tokenizer, chance))
    return started


def _within(whole: Dialogue, tokens: int) -> Dialogue:
    """A prompt that leaves no room for its reply loses its start."""
    return whole._replace(opening=whole.opening[-tokens:])


def _with_one_tool(seed: seeds.Seed) -> seeds.Seed:
    needed = [tool for tool in seed.tools if seed.answer and tool.name == seed.answer[0]]
    return seed._replace(tools=needed or seed.tools[:1])


def _with_passages(
    drawn: Iterator[seeds.Seed], room: int, tokenizer: Tokenizer, chance: random.Random
) -> Iterator[seeds.Seed]:
    """Put numbered passages of about this many tokens before each request."""
    sizes = {text: len(tokenizer.text(text)) for text in builtin.passages()}
    for seed in drawn:
        chosen: list[str] = []
        left = room
        for text in chance.sample(list(sizes), len(sizes)):
            if sizes[text] <= left:
                chosen.append(f"[Text {len(chosen) + 1}]\n{text}")
                left -= sizes[text]
        yield seed._replace(text="\n\n".join([*chosen, seed.text]))


def batch_size(count: int, length: int, cached_tokens: int = USUAL_CACHED_TOKENS) -> int:
    """Return the number of sequences to decode together, so that all rounds are of equal size."""
    most = max(1, min(_MOST_SEQUENCES, cached_tokens // max(length, _LEAST_SEQUENCE_TOKENS)))
    return math.ceil(count / math.ceil(count / most))


def padded_size(size: int, length: int) -> int:
    """Return the batch to decode on a build whose only fast products are those of BLAS, which takes no small batch."""
    return _BLAS_SEQUENCES if 4 <= size < _BLAS_SEQUENCES <= USUAL_CACHED_TOKENS // length else 0


def write(runtime: Runtime, unwritten: Sequence[OpenWindow], sequences: int, least_batch: int = 0) -> None:
    """Finish these windows, on a runtime with this many sequences. Idle ones fill each batch up to `least_batch`."""
    end_tokens, waiting = runtime.end_tokens(), deque(unwritten)
    size, bos = unwritten[0].tokenizer.size, unwritten[0].tokenizer.bos
    running: dict[int, OpenWindow] = {}
    read: dict[int, int] = {}  # Each running sequence has this many of its tokens in the cache.
    runtime.reset()
    with tqdm(total=sum(draft.length for draft in unwritten), desc="Generating", unit="token") as progress:
        while waiting or running:
            for sequence in range(sequences):
                if waiting and sequence not in running:
                    runtime.drop(sequence)
                    running[sequence], read[sequence] = waiting.popleft(), 0
            # llama.cpp passes through the weights once for each unbroken run of sequences, so idle ones fill the gaps.
            pieces = []
            for sequence in range(0 if least_batch else min(running), max(least_batch, max(running) + 1)):
                if sequence in running:
                    pieces.append(TokenRun(sequence, running[sequence].tokens[read[sequence] :], 1))
                else:
                    runtime.drop(sequence)
                    pieces.append(TokenRun(sequence, [0], 0))
            rows = list(itertools.chain.from_iterable(runtime.feed(pieces)))
            for piece, logits in zip((piece for piece in pieces if piece.outputs), rows, strict=True):
                draft = running[piece.sequence]
                read[piece.sequence] = len(draft.tokens)
                if bos is not None and bos not in end_tokens:
                    logits[bos] = -np.inf
                draft.add(_sample(logits[:size], draft.chance), end_tokens)
                progress.update(len(piece.tokens))
                if draft.is_done:
                    progress.update(draft.length - read[piece.sequence])
                    del running[piece.sequence]


def _sample(logits: Logits, chance: random.Random) -> int:
    """Draw a token at temperature 1. Few pass min-p, so only theirs are turned into probabilities."""
    highest = logits.max()
    if not np.isfinite(highest):
        raise QuantmillError("the model's output is not finite; check its weights")
    candidates = np.flatnonzero(logits >= highest + math.log(_MIN_P))
    totals = np.exp(logits[candidates] - highest).cumsum(dtype=np.float64)
    return int(candidates[totals.searchsorted(chance.random() * totals[-1])])
