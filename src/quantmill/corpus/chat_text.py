"""A conversation goes through the model's chat template as a server would send it, and what gets lost is named."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

from quantmill.corpus.documents import Document
from quantmill.corpus.turns import REASONING, Turn
from quantmill.corpus.values import as_text, decoded
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer

REASONING_PART, TOOLS_PART = "reasoning", "the list of tools"
THINKING_SWITCHES = ("enable_thinking", "thinking")  # Templates differ in their name for this option.


def encode(tokenizer: Tokenizer, document: Document) -> tuple[list[int], set[str]]:
    """Return a conversation's tokens, and the names of the parts that the template passes over."""
    messages, dropped = prepare(tokenizer, document)
    return tokenizer.conversation(messages, tools=document["tools"]), dropped


def prepare(tokenizer: Tokenizer, document: Document) -> tuple[list[Turn], set[str]]:
    """Return a conversation's turns in the form of which the template prints most, and the names of what it does not.

    A system prompt or a use of tools that the template has no place for is given as plain turns.
    """
    messages, plain = document["messages"], _tools_as_text(document["messages"])
    forms = [messages, _system_in_request(messages), plain, _system_in_request(plain)]
    results, rejections = [], []
    for form in (form for index, form in enumerate(forms) if form not in forms[:index]):
        try:
            prepared, dropped = _prepare(tokenizer, form, document["tools"])
        except RejectedConversationError as error:
            rejections.append(error)
            continue
        if dropped <= {REASONING_PART, TOOLS_PART}:  # No other form keeps these.
            return prepared, dropped
        results.append((prepared, dropped))
    if not results:
        raise rejections[0]
    return min(results, key=lambda result: len(result[1]))


def _system_in_request(messages: list[Turn]) -> list[Turn]:
    if [turn["role"] for turn in messages[:2]] not in (["system", "user"], ["developer", "user"]):
        return messages
    system, request, *rest = messages
    return [request | {"content": f"{system['content']}\n\n{request['content']}"}, *rest]


def _tools_as_text(messages: list[Turn]) -> list[Turn]:
    """Write calls as JSON in the assistant's turns, and let the user give their results."""
    if not any("tool_calls" in turn for turn in messages):
        return messages
    plain: list[Turn] = []
    for turn in messages:
        role = "user" if turn["role"] == "tool" else turn["role"]
        texts = [
            turn["content"],
            *(_call_as_text(call) for call in _functions(turn.get("tool_calls"))),
        ]
        if plain and plain[-1]["role"] == role and "reasoning_content" not in plain[-1]:  # Roles have to alternate.
            texts.insert(0, plain.pop()["content"])
        kept = {key: value for key, value in turn.items() if key != "tool_calls"}
        plain.append(kept | {"role": role, "content": as_text("\n".join(filter(None, texts)))})
    return plain


def _call_as_text(call: dict[str, Any]) -> str:
    """Logs spell the arguments as JSON text, which a model would not escape a second time."""
    arguments = {"arguments": decoded(call["arguments"])} if "arguments" in call else {}
    return json.dumps(call | arguments, ensure_ascii=False)


def _prepare(tokenizer: Tokenizer, messages: list[Turn], tools: Any) -> tuple[list[Turn], set[str]]:
    messages = deepcopy(messages)
    for turn in messages:
        if "reasoning_content" in turn:  # Templates differ in their name for it.
            turn |= dict.fromkeys(REASONING, turn["reasoning_content"])
    _parse_arguments(tokenizer, messages, tools)
    tokenizer.render_all(messages, tools=tools)
    return messages, _dropped(tokenizer, deepcopy(messages), deepcopy(tools))


def _functions(calls_or_tools: Any) -> Iterator[dict[str, Any]]:
    for item in calls_or_tools or ():
        if isinstance(item, dict):
            yield item["function"] if isinstance(item.get("function"), dict) else item


def _parse_arguments(tokenizer: Tokenizer, messages: list[Turn], tools: Any) -> None:
    """Give the arguments of tool calls as objects, or as JSON text if the template prints that as it is."""
    functions = [call for turn in messages for call in _functions(turn.get("tool_calls")) if "arguments" in call]
    if not functions:
        return
    given = [function["arguments"] for function in functions]
    texts = [as_text(own if isinstance(own, str) else json.dumps(own, ensure_ascii=False)) for own in given]
    for function, text in zip(functions, texts, strict=True):
        function["arguments"] = text
    with suppress(RejectedConversationError):
        rendered = tokenizer.render(messages, tools=tools)
        if all(text in rendered and json.dumps(text, ensure_ascii=False) not in rendered for text in texts):
            return
    for function, text in zip(functions, texts, strict=True):
        function["arguments"] = decoded(text or "{}")


def _dropped(tokenizer: Tokenizer, messages: list[Turn], tools: Any) -> set[str]:
    """Add a mark to each part, in place, and return the names of the parts whose marks the template does not print."""
    marks: dict[str, str] = {}

    def mark(name: str) -> str:
        marks[text := f"QM{len(marks)}MQ"] = name
        return text

    for turn in messages:
        if turn["role"] == "assistant" and "</think>" in turn["content"]:
            turn["content"] = turn["content"].replace("</think>", mark(REASONING_PART) + "</think>", 1)
        if turn["content"].strip():
            turn["content"] += mark(f'text of the role "{turn["role"]}"')
        if "reasoning_content" in turn:
            turn |= dict.fromkeys(REASONING, mark(REASONING_PART))
        for call in _functions(turn.get("tool_calls")):
            call["name"] = mark("tool calls")
    for tool in _functions(tools):
        tool["name"] = mark(TOOLS_PART)
    try:
        rendered = tokenizer.render(messages, tools=tools)
    except RejectedConversationError:  # A template may check names. It has taken the real conversation.
        return set()
    printed = set(re.findall(r"QM\d+MQ", rendered))
    return {name for text, name in marks.items() if text not in printed}
