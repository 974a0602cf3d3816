"""Each API logs the turns of a conversation in its own form, and chat templates take them all in OpenAI's."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from quantmill.config.fields import as_list
from quantmill.corpus.values import Fields, as_text, decoded, is_empty, unread
from quantmill.errors import QuantmillError

# A turn has a "role" and a text as "content". It may have "reasoning_content", "tool_calls", "tool_call_id" and "name".
Turn = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking")
_CONTENT = ("content", "value", "parts", "text", "refusal")
_ROLES = dict.fromkeys(["gpt", "chatgpt", "bot", "model", "ai", "function_call"], "assistant")
_ROLES |= dict.fromkeys(["observation", "function_response", "function"], "tool") | {"human": "user"}
_CALL = re.compile(r"(\w+_)?(tool|function)[_-]?(use|call)", re.IGNORECASE)
_RESULT = re.compile(r"(\w+_)?(tool|function)[_-]?(result|response|call_output)", re.IGNORECASE)
_MEDIA = re.compile(r"(\w+_)?(image|audio|video|file|document|inline)(_?(url|data))?", re.IGNORECASE)


def is_turn(item: Any) -> bool:
    keys = {str(key).lower() for key in item} if isinstance(item, Mapping) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "parts", "tool_calls"})


def is_conversation(value: Any) -> bool:
    items = decoded(value)
    return isinstance(items, list) and any(map(is_turn, items[:1]))


def texts(turns: Iterable[Turn]) -> Iterator[str]:
    return (turn[key] for turn in turns for key in ("content", "reasoning_content") if key in turn)


def read(items: Iterable[Any], where: str, left_out: set[str]) -> list[Turn]:
    """Return the turns of a logged conversation, and add to `left_out` whatever they cannot hold."""
    turns: list[Turn] = []
    for item in items:
        for turn in _from_item(item, where, left_out):
            if turns and turns[-1]["role"] == "assistant" and "tool_calls" in turn and _CALL.fullmatch(_kind(item)):
                turns[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])  # It is a part of that reply.
                continue
            if turns and _is_only_reasoning(turns[-1]) and turn["role"] == "assistant":
                _append(turn, "reasoning_content", turns.pop()["reasoning_content"])
            turns.append(turn)
    return turns


def _kind(item: Mapping[str, Any]) -> str:
    return str(item.get("type"))


def _is_only_reasoning(turn: Turn) -> bool:
    return "reasoning_content" in turn and not turn["content"] and "tool_calls" not in turn


def _from_item(item: Any, where: str, left_out: set[str]) -> list[Turn]:
    fields = Fields(item if isinstance(item, Mapping) else {})
    kind = _kind(fields)
    role = fields.take("role", "from", "author", "speaker")
    role = role.get("role") if isinstance(role, Mapping) else role
    if not role and (kind == "reasoning" or _CALL.fullmatch(kind) or _RESULT.fullmatch(kind)):
        listed = _from_content({"role": "assistant"}, item, left_out)  # The Responses API lists these beside the turns.
        return [turn for turn in listed if turn["role"] == "tool" or _holds_anything(turn)]  # Reasoning may be hidden.
    if not role and "_" in kind:  # The server ran a tool of its own, as in a `web_search_call`.
        left_out.add(f'items of the type "{kind}"')
        return []
    if not role and kind not in ("human", "ai", "system", "tool"):  # LangChain gives the role as the type.
        raise QuantmillError(f'{where}: a turn needs "role" and "content", or "from" and "value"; correct it')
    role = str(role or kind).strip().lower()
    if not fields.keys() & {*_CONTENT, *REASONING, "tool_calls", "function_call"}:
        raise QuantmillError(f'{where}: a turn of "{role}" has no "content" or "value"; correct it')
    turn: Turn = {"role": _ROLES.get(role, role), "content": ""}
    if calls := decoded(fields.take("tool_calls")):
        turn["tool_calls"] = list(as_list(calls))
    if isinstance(call := decoded(fields.get("function_call")), Mapping):
        _add_call(turn, Fields(call))
    turn |= {key: value for key in ("tool_call_id", "name") if (value := fields.take(key))}
    _append(turn, "reasoning_content", _text(fields.take(*REASONING), left_out))
    content = fields.take(*_CONTENT)
    turns = _from_content(turn, _as_result(content) if turn["role"] == "tool" else content, left_out)
    fields.take("function_call")
    left_out.update(f'the key "{name}" of a turn' for name in unread(fields, texts(turns)))
    return turns


def _from_content(turn: Turn, content: Any, left_out: set[str]) -> list[Turn]:
    """Fill a turn from the parts of its content. The result of a tool becomes a turn of its own."""
    turns, turn = [], {"role": turn["role"], "content": ""} | turn
    for kind, part in _parts(content):
        if _CALL.fullmatch(kind):
            _add_call(turn, part)
        elif _RESULT.fullmatch(kind):
            if _holds_anything(turn):
                turns.append(turn)
                turn = {"role": turn["role"], "content": ""}
            output = part.take("content", "output", "response", "result")
            result = {"role": "tool", "content": _text(_as_result(output), left_out)}
            if call_id := part.take("tool_use_id", "tool_call_id", "call_id", "tooluseid", "toolcallid", "id"):
                result["tool_call_id"] = call_id
            turns.append(result)
        elif kind in ("thinking", "reasoning"):
            _append(turn, "reasoning_content", _text(part.take(*REASONING, *_CONTENT, "summary"), left_out))
        else:
            turn["content"] += _part_text(kind, part, left_out)
    return [*turns, turn] if _holds_anything(turn) or not turns else turns


def _as_result(content: Any) -> Any:
    """Spell a tool's data as JSON, so that a `type` or a `text` in it is not taken for a part of a message."""
    records = [item for item in as_list(content) if isinstance(item, Mapping)]
    kinds = [str(record.get("type") or record.get("content_type")) for record in records]
    has_parts = any(kind.endswith("text") or _MEDIA.fullmatch(kind) or _RESULT.fullmatch(kind) for kind in kinds)
    is_wrapped = all(len(record) == 1 and ("text" in record or _RESULT.fullmatch(*record)) for record in records)
    return content if has_parts or is_wrapped else json.dumps(content, ensure_ascii=False, default=str)


def _holds_anything(turn: Turn) -> bool:
    return any(turn.get(key) for key in ("content", "reasoning_content", "tool_calls"))


def _append(turn: Turn, key: str, text: str) -> None:
    if text:
        turn[key] = f"{turn[key]}\n\n{text}" if key in turn else text


def _add_call(turn: Turn, call: Fields) -> None:
    arguments = call.take("arguments", "input", "args") or {}
    added = {"type": "function", "function": {"name": call.take("name", "toolname") or "", "arguments": arguments}}
    if call_id := call.take("call_id", "id", "tooluseid", "toolcallid"):
        added["id"] = call_id
    turn.setdefault("tool_calls", []).append(added)


def _parts(content: Any) -> Iterator[tuple[str, Any]]:
    """Yield each part's type and its fields. Text, and data that is no part of a message, have the type ""."""
    if isinstance(content, list) and all(isinstance(part, str | Mapping | None) for part in content):
        for part in content:
            yield from _parts(part)
        return
    if not isinstance(content, Mapping):
        yield "", content
        return
    part = Fields({key: value for key, value in content.items() if value is not None})  # Parquet pads with nulls.
    keyed = [key for key in part if _CALL.fullmatch(key) or _RESULT.fullmatch(key) or _MEDIA.fullmatch(key)]
    if kind := part.get("type") or part.get("content_type"):
        yield str(kind), part
    elif keyed and isinstance(part[keyed[0]], Mapping):  # Gemini and Bedrock give the type as a key.
        yield keyed[0], Fields(part[keyed[0]])
    elif part.keys() & {"text", "parts"} or part.keys() - {"annotations"} in ({"value"}, {"content"}):
        yield "thinking" if part.get("thought") else "text", part
    else:
        yield "", content


def _text(content: Any, left_out: set[str]) -> str:
    return "".join(_part_text(kind, part, left_out) for kind, part in _parts(content))


def _part_text(kind: str, part: Any, left_out: set[str]) -> str:
    if not kind:
        is_data = isinstance(part, Mapping | list) and not is_empty(part)
        return as_text(json.dumps(part, ensure_ascii=False, default=str) if is_data else part)
    if _MEDIA.fullmatch(kind) or not part.keys() & {*_CONTENT}:
        left_out.add(f'parts of the type "{kind}"')
        return ""
    text = _text(part.take(*_CONTENT), left_out)
    left_out.update(f'the key "{name}" of a part' for name in unread(part, [text]))
    return text
