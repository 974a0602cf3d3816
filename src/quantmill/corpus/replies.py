"""The assistant's tokens are found by how a conversation's text grows, so a chat template needs no markers for them."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from quantmill.corpus import chat_text
from quantmill.corpus.documents import Document
from quantmill.corpus.turns import REASONING, Turn
from quantmill.corpus.windows import Span
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer

_MARK = "\N{REFERENCE MARK}"  # No reply starts with this.
_THINK, _THOUGHT = "<think>", "</think>"


class Scored(NamedTuple):
    tokens: list[int]
    spans: list[Span]


class Conversation(NamedTuple):
    windows: list[Scored]
    dropped: set[str]  # The template passes over these parts.
    is_cut: bool  # Some of its replies lie beyond the length of a window.


class _Reply(NamedTuple):
    tokens: list[int]  # This is the conversation up to the reply's end, as it was when the model wrote that.
    start: int


class ReplyFinder:
    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer, self._length = tokenizer, length
        self._start = [] if tokenizer.bos is None else [tokenizer.bos]
        closing, stops = tokenizer.turn_ends(), {tokenizer.eos, *tokenizer.stop_tokens()}
        self._end = ([token for token in closing if token in stops] or closing)[:1]  # The model stops at this token.
        self._special = {token for token, text in tokenizer.added_tokens().items() if text.strip()}

    def find(self, document: Document) -> Conversation:
        """Return windows in which each reply is scored once.

        One window holds them all, unless the template rewrites a reply once it is history, as by dropping its
        reasoning. Such a reply gets a window that ends with it.
        """
        messages, dropped = chat_text.prepare(self._tokenizer, document)
        dropped.discard(chat_text.REASONING_PART)
        replies, is_cut = [], False
        for reply in self._replies(messages, document["tools"], dropped):
            if reply.start < min(len(reply.tokens), self._length):
                replies.append(reply._replace(tokens=reply.tokens[: self._length]))
            if is_cut := len(reply.tokens) > self._length:
                break
        windows: list[Scored] = []
        for reply in reversed(replies):
            span = _place(reply, windows[0]) if windows else None
            if span:
                windows[0].spans.insert(0, span)
            else:
                windows.insert(0, Scored(reply.tokens, [(reply.start, len(reply.tokens))]))
        return Conversation(windows, dropped, is_cut)

    def _replies(self, messages: list[Turn], tools: Any, dropped: set[str]) -> Iterator[_Reply]:
        for index, turn in enumerate(messages):
            if turn["role"] != "assistant":
                continue
            before, reasoning = messages[:index], _reasoning(turn)
            switches: dict[str, Any] = dict.fromkeys(chat_text.THINKING_SWITCHES, True) if reasoning else {}
            render: Callable[..., str] = partial(self._tokenizer.render, tools=tools, **switches)
            try:
                text = render([*before, turn])
            except RejectedConversationError:  # Some templates take no greeting that comes before any request.
                dropped.add("replies that come before any request")
                continue
            start = _reply_start(render, before, text)
            if reasoning and render([*before, _with_marked_reasoning(turn)]) == text:
                if _THOUGHT in (self._tokenizer.template or ""):  # It drops even the latest, which the model did write.
                    prompt = re.sub(rf"({_THINK})?\s*{_THOUGHT}\s*\Z|{_THINK}\s*\Z", "", text[:start])
                    text = f"{prompt}{_THINK}\n{reasoning}\n{_THOUGHT}\n\n{text[start:].lstrip()}"
                    start = max(len(prompt), _prompt_length(render, before, text))
                else:
                    dropped.add(chat_text.REASONING_PART)
            tokens = self._encode(text)
            first = max(1, _shared(tokens, self._encode(text[:start])))
            yield _Reply(tokens[:first] + self._to_end_of_turn(tokens[first:], turn), first)

    def _encode(self, text: str) -> list[int]:
        return self._start + self._tokenizer.without_bos(self._tokenizer.encode(text, special=False))

    def _to_end_of_turn(self, tokens: list[int], turn: Turn) -> list[int]:
        """Drop what the template adds after the token at which the model stops."""
        ends = [at for at, token in enumerate(tokens) if token in self._end]
        if ends:
            return tokens[: ends[-1] + 1]
        while tokens and not self._tokenizer.decode(tokens[-1:]).strip():
            tokens = tokens[:-1]
        # With some templates a reply is ended by the marker that opens the next turn.
        is_open = tokens and tokens[-1] not in self._special and "tool_calls" not in turn
        return tokens + self._end if is_open else tokens


def _reply_start(render: Callable[..., str], before: list[Turn], text: str) -> int:
    """Return the number of characters of a rendered conversation that come before its last reply."""
    if length := _prompt_length(render, before, text):
        return length
    # The template has no generation prompt, or it prints the prompt in another way once that is answered.
    other = render([*before, {"role": "assistant", "content": _MARK}])
    return len(re.sub(r"<[^<>\s]*\Z", "", text[: _shared(text, other)]))  # Two different markers may start alike.


def _prompt_length(render: Callable[..., str], before: list[Turn], text: str) -> int:
    """Return the length of the prompt that a server would have sent, with reasoning on or off, if `text` starts so."""
    if not before:
        return 0
    try:
        bare = render(before)
        switches: list[dict[str, bool]] = [{}, dict.fromkeys(chat_text.THINKING_SWITCHES, False)]
        prompts = [render(before, prompt=True, **options) for options in switches]
    except RejectedConversationError:
        return 0
    return max((len(prompt) for prompt in prompts if prompt != bare and text.startswith(prompt)), default=0)


def _with_marked_reasoning(turn: Turn) -> Turn:
    marked = {key: _MARK for key in REASONING if key in turn}
    return turn | marked | {"content": turn["content"].replace(_THOUGHT, _MARK + _THOUGHT, 1)}


def _reasoning(turn: Turn) -> str:
    inline, mark, _ = turn["content"].partition(_THOUGHT)
    return str(turn.get("reasoning_content") or (inline.replace(_THINK, "", 1) if mark else "")).strip()


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the start that two sequences have in common."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _place(reply: _Reply, later: Scored) -> Span | None:
    """Return where a window that ends with a later reply has this one, if it has it unchanged."""
    written = reply.tokens[reply.start :]
    earliest = min(reply.start, _shared(reply.tokens, later.tokens))
    for start in range(earliest, later.spans[0][0] - len(written) + 1):
        if later.tokens[start] == written[0] and later.tokens[start : start + len(written)] == written:
            return start, start + len(written)
    return None
