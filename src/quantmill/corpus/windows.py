"""A built corpus consists of windows of tokens. Those of a calibration set have one length."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantmill.corpus import chat_text
from quantmill.corpus.documents import Document
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer
from quantmill.schema import Strict

Cut = tuple[list[int], Hashable]  # These are a window's tokens, and the document that gives most of them.
Span = tuple[int, int]  # This is a half-open range of a window's token indices.

UNSCORED_START = 16  # With so little context a model can only guess, and no user reads those predictions.
_HELD_OUT_EVERY, MOST_HELD_OUT_TOKENS = 4, 32768


class Window(Strict):
    source: int
    text: str  # This lacks the BOS that `tokens` may start with.
    tokens: list[int]
    document: int = 0  # The windows of one document have the same number.
    scored: list[Span] | None = None  # The predictions of these tokens are scored. None means all but the first few.
    domain: str | None = None  # The model wrote the window from seeds of this domain.


def scored_mask(window: Window) -> NDArray[np.bool_]:
    """Say of each token whether its prediction is scored. The logits of token i - 1 predict token i."""
    count = len(window.tokens)
    spans = [(min(UNSCORED_START, count // 4), count)] if window.scored is None else window.scored
    mask = np.zeros(count, dtype=np.bool_)
    for start, stop in spans:
        mask[max(1, start) : stop] = True
    return mask


class Packer:
    """This cuts one source's documents into windows, and keeps count of what it found."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer = tokenizer
        self.start = [] if tokenizer.bos is None else [tokenizer.bos]
        self._separator = tokenizer.text("\n\n")
        self.room = length - len(self.start)
        self.tokens_found = 0
        self.rejections: list[str] = []
        self.dropped: Counter[str] = Counter()  # This counts conversations by what the chat template left out.
        self._openings: set[int] = set()  # These are hashes of how the documents so far start, at several lengths.

    def windows(self, documents: Iterable[Document]) -> Iterator[Cut]:
        """A window starts where a document does, and short documents share one. What overflows is used last."""
        window: list[int] = []
        origins: list[Hashable] = []  # Each token has its document's.
        overflow: list[int] = []
        overflow_origins: list[Hashable] = []
        conversations = set()
        for number, document in enumerate(documents):
            tokens = self._after_shared_opening(self._encode(document))
            self.tokens_found += len(tokens)
            if "messages" in document:
                conversations.add(number)
            window += tokens
            origins += [("row", document["row"]) if "row" in document else number] * len(tokens)
            if len(window) >= self.room:
                yield self._cut(window, origins, 0)
                overflow += window[self.room :]
                overflow_origins += origins[self.room :]
                window, origins = [], []
        rest, origins = window + overflow, origins + overflow_origins
        cuts = [self._cut(rest, origins, start) for start in range(0, len(rest) - self.room + 1, self.room)]
        yield from _in_turns(cuts, conversations)

    def _cut(self, tokens: list[int], origins: list[Hashable], start: int) -> Cut:
        span = slice(start, start + self.room)
        return self.start + tokens[span], Counter(origins[span]).most_common(1)[0][0]

    def _after_shared_opening(self, tokens: list[int]) -> list[int]:
        """Skip most of an opening that an earlier document has too, if it would take over half of a window.

        Its end stays, as the context of what follows, and so does enough to fill a window.
        """
        step, opening, shared = max(1, self.room // 8), 0, 0
        for start in range(0, len(tokens), step):
            opening = hash((opening, *tokens[start : start + step]))
            if opening in self._openings:
                shared = start + step
            self._openings.add(opening)
        if shared <= self.room // 2:
            return tokens
        return tokens[max(0, min(shared - step, len(tokens) - self.room)) :]

    def require_template(self) -> None:
        if not self._tokenizer.has_template:
            raise QuantmillError("it holds conversations, but the model has no chat template; use plain text for it")

    def _encode(self, document: Document) -> list[int]:
        if "text" in document:
            text = document["text"].strip("\n")
            return self._tokenizer.text(text) + self._separator if text.strip() else []
        self.require_template()
        try:
            tokens, dropped = chat_text.encode(self._tokenizer, document)
        except RejectedConversationError as error:
            self.rejections.append(str(error))
            return []
        self.dropped.update(dropped)
        return tokens


def _in_turns(cuts: list[Cut], conversations: set[int]) -> list[Cut]:
    """Let conversations give their windows in turn. They may be of any length, while a passage is short."""
    given: Counter[Hashable] = Counter()
    rounds = []
    for _, origin in cuts:
        rounds.append(given[origin])
        given[origin] += origin in conversations
    return [cuts[index] for index in sorted(range(len(cuts)), key=rounds.__getitem__)]


def held_out(count: int, length: int) -> range:
    """Return the calibration windows that are kept for choices. They are spread, as a corpus is ordered by source."""
    return range(1, count, max(_HELD_OUT_EVERY, count * length // MOST_HELD_OUT_TOKENS))


def save(windows: Iterable[Window], path: Path) -> None:
    """Write a line for each window. It leaves out empty fields, and a `document` that is the line's own number."""
    with path.open("w", encoding="utf-8") as file:
        for number, window in enumerate(windows):
            implied = {"document"} if window.document == number else None
            print(window.model_dump_json(exclude=implied, exclude_none=True), file=file)


def read(path: Path) -> Iterator[Window]:
    """Yield a corpus's windows one at a time. One that names no document is its own."""
    with path.open("rb") as file:
        for number, line in enumerate(file):
            window = Window.model_validate_json(line)
            yield window if "document" in window.model_fields_set else window.model_copy(update={"document": number})


def load(path: Path) -> list[Window]:
    return list(read(path))
