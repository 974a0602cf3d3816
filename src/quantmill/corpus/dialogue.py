"""A seed becomes the tokens that come before each of the model's replies, in its own chat format."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from quantmill.corpus import chat_text
from quantmill.corpus.seeds import Seed
from quantmill.corpus.turns import Turn
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer

_REPLY, _MESSAGE = "QMreplyMQ", "QMmessageMQ"  # These stand for what the model will write, and for what it is told.
_CALL_ID = "call00001"  # Some templates insist on nine letters and digits.


class Cue(NamedTuple):
    """These tokens lead from the end of one reply's text to the start of the next reply."""

    tokens: list[int]
    markers: int  # This many of them come before the next message's text.
    tool: str = ""  # The cue gives this tool's result, so it fits only after a call of it.

    def after_end(self, end_tokens: Collection[int]) -> list[int]:
        """Return what follows the token that ends a reply, or nothing if the template has no such token here."""
        ends = [at for at, token in enumerate(self.tokens[: self.markers]) if token in end_tokens]
        return self.tokens[ends[0] + 1 :] if ends else []


class Dialogue(NamedTuple):
    opening: list[int]
    cues: list[Cue]


def of(seed: Seed, tokenizer: Tokenizer) -> Dialogue:
    """A model without a chat template gets a request as plain text, and no follow-up."""
    if not seed.is_request:
        return Dialogue(tokenizer.text(seed.text), [])
    if not tokenizer.has_template:
        parts = (_with_listed_tools(seed).system, seed.text)
        return Dialogue(tokenizer.text("".join(f"{part}\n\n" for part in parts if part)), [])
    try:
        return _chat(seed, tokenizer)
    except RejectedConversationError as error:
        if seed.follow_ups or seed.tools or seed.system:
            return of(Seed(seed.text, is_request=True, thinks=seed.thinks), tokenizer)
        raise QuantmillError(f"the model's chat template rejects a plain question ({error}); correct it") from error


def _chat(seed: Seed, tokenizer: Tokenizer) -> Dialogue:
    tools = [tool.schema_for_chat() for tool in seed.tools] or None
    messages, dropped = chat_text.prepare(tokenizer, {"messages": _messages(seed), "tools": tools})
    if chat_text.TOOLS_PART in dropped:
        messages, _ = chat_text.prepare(tokenizer, {"messages": _messages(_with_listed_tools(seed)), "tools": tools})
    options: dict[str, Any] = dict.fromkeys(chat_text.THINKING_SWITCHES, seed.thinks)
    turns = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"] + [len(messages)]
    opening, *later = (tokenizer.render(messages[:index], tools=tools, prompt=True, **options) for index in turns)
    cues = []
    for index, rendered in zip(turns[1:], later, strict=True):
        _, mark, text = rendered.rpartition(_REPLY)
        marked = [*messages[: index - 1], messages[index - 1] | {"content": _MESSAGE}]
        markers = tokenizer.render(marked, tools=tools).rpartition(_REPLY)[2].partition(_MESSAGE)[0]
        if mark:
            tool = seed.answer[0] if seed.answer and index == turns[1] else ""
            cues.append(Cue(tokenizer.encode(text, special=False), len(tokenizer.encode(markers, special=False)), tool))
    return Dialogue(tokenizer.without_bos(tokenizer.encode(opening, special=False)), cues)


def _messages(seed: Seed) -> list[Turn]:
    messages: list[Turn] = [{"role": "system", "content": seed.system}] if seed.system else []
    messages.append({"role": "user", "content": seed.text})
    if seed.answer:
        name, result = seed.answer
        call = {"type": "function", "id": _CALL_ID, "function": {"name": name, "arguments": {"value": _REPLY}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": result, "tool_call_id": _CALL_ID, "name": name})
    for text in seed.follow_ups:
        messages += [{"role": "assistant", "content": _REPLY}, {"role": "user", "content": text}]
    return messages


def _with_listed_tools(seed: Seed) -> Seed:
    """Describe the tools in the system prompt, for a model whose template has no place for them."""
    if not seed.tools:
        return seed
    listed = [json.dumps(tool.schema_for_chat()["function"], ensure_ascii=False) for tool in seed.tools]
    usage = 'To call one of these functions, reply with {"name": ..., "arguments": {...}} and nothing else.'
    return seed._replace(system="\n".join([seed.system, usage, *listed]).strip())
