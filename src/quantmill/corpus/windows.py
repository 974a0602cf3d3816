"""A built corpus consists of windows, which are token sequences of one length."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

from quantmill.corpus.documents import Document, decoded
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import Messages, RejectedConversationError, Tokenizer
from quantmill.schema import Strict


class Window(Strict):
    source: int
    text: str  # This lacks the BOS that `tokens` may start with.
    tokens: list[int]


class Packer:
    """This cuts one source's documents into windows, and keeps count of what it found."""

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
            return self._tokenizer.conversation(self._as_served(document), tools=document["tools"])
        except RejectedConversationError as error:
            self.rejections.append(str(error))
            return []

    def _as_served(self, document: Document) -> Messages:
        """Parse the arguments of tool calls, which APIs log as JSON text, unless the template prints that as it is."""
        messages: Messages = deepcopy(document["messages"])
        calls = [call for turn in messages for call in turn.get("tool_calls", ()) if isinstance(call, dict)]
        functions = [call["function"] if isinstance(call.get("function"), dict) else call for call in calls]
        if not (logged := [function for function in functions if isinstance(function.get("arguments"), str)]):
            return messages
        with suppress(RejectedConversationError):
            text, texts = self._tokenizer.render(messages, tools=document["tools"]), [f["arguments"] for f in logged]
            if all(own in text and json.dumps(own, ensure_ascii=False) not in text for own in texts):
                return messages
        for function in logged:
            function["arguments"] = decoded(function["arguments"] or "{}")
        return messages


def save(windows: Iterable[Window], path: Path) -> None:
    path.write_text("".join(window.model_dump_json() + "\n" for window in windows), encoding="utf-8")


def load(path: Path) -> list[Window]:
    with path.open("rb") as file:
        return [Window.model_validate(json.loads(line)) for line in file]
