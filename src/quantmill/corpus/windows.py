"""Windows: the fixed-length token sequences that a built corpus consists of."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from quantmill.corpus.documents import Document
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer
from quantmill.schema import Strict


class Window(Strict):
    source: int
    text: str  # without the BOS that `tokens` may start with
    tokens: list[int]


class Packer:
    """Cuts one source's documents into windows, and keeps count of what it found."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer = tokenizer
        self._start = [] if tokenizer.bos is None else [tokenizer.bos]
        self._separator = tokenizer.text("\n\n")
        self.room = length - len(self._start)
        self.tokens_found = 0
        self.rejections: list[str] = []

    def windows(self, documents: Iterable[Document]) -> Iterator[list[int]]:
        """A window starts where a document does, and short documents share one. What overflows is used last."""
        window: list[int] = []
        overflow: list[int] = []
        for document in documents:
            tokens = self._encode(document)
            self.tokens_found += len(tokens)
            window += tokens
            if len(window) >= self.room:
                yield self._start + window[: self.room]
                overflow += window[self.room :]
                window = []
        rest = window + overflow
        for start in range(0, len(rest) - self.room + 1, self.room):
            yield self._start + rest[start : start + self.room]

    def _encode(self, document: Document) -> list[int]:
        if "text" in document:
            text = document["text"].strip("\n")
            return self._tokenizer.text(text) + self._separator if text.strip() else []
        if not self._tokenizer.has_template:
            raise QuantmillError("it holds conversations, but the model has no chat template; use plain text for it")
        try:
            return self._tokenizer.conversation(document["messages"], tools=document["tools"])
        except RejectedConversationError as error:
            self.rejections.append(str(error))
            return []


def save(windows: Iterable[Window], path: Path) -> None:
    path.write_text("".join(window.model_dump_json() + "\n" for window in windows), encoding="utf-8")


def load(path: Path) -> list[Window]:
    with path.open("rb") as file:
        return [Window.model_validate(json.loads(line)) for line in file]
