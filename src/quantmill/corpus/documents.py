"""A corpus is made of documents. This module turns a row of a table or a dataset into one."""

import ast
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, TextIO

from quantmill.config.fields import as_list
from quantmill.errors import QuantmillError, suggestion

# A document is {"text": str}, or {"messages": [{"role", "content"}], "tools": list or None}.
Document = dict[str, Any]

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_USUAL_FIELDS = (*_CHAT_FIELDS, "text", "content")
REQUESTS, REPLIES = ("instruction", "prompt", "question"), ("output", "response", "completion", "answer")
_ROLES = dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant")
_ROLES |= {"human": "user", "observation": "tool", "function_response": "tool"}


def size_chars(document: Document) -> int:
    return len(document["text"]) if "text" in document else sum(len(turn["content"]) for turn in document["messages"])


def passages(stream: TextIO, size: int) -> Iterator[Document]:
    """Cut text after about `size` characters: at a blank line if one comes soon, and otherwise at a line's end."""
    lines: list[str] = []
    held = 0
    while line := stream.readline(size):
        lines.append(line)
        held += len(line)
        if held >= (size if line.isspace() else size * 1.25):
            yield {"text": "".join(lines)}
            lines, held = [], 0
    if lines:
        yield {"text": "".join(lines)}


def split(document: Document, size: int) -> Iterator[Document]:
    return passages(io.StringIO(document["text"], newline=None), size) if "text" in document else iter([document])


def names_text(names: Collection[str], field: str | None) -> bool:
    """Say whether a row with these columns or keys is known to hold a document."""
    found = {name.strip().lower() for name in names}
    return bool(found & {field and field.lower(), *_USUAL_FIELDS} or (found & {*REQUESTS} and found & {*REPLIES}))


def is_turn(item: Any) -> bool:
    keys = item.keys() if isinstance(item, Mapping) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def decoded(text: Any) -> Any:
    """Return the list or mapping that a cell spells in JSON, or as pandas writes one. Any other value stays."""
    if isinstance(text, str) and text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if repr(value := ast.literal_eval(text)) == text.strip():  # NumPy's ['a' 'b'] would pass for ['ab'].
                return value
    return text


def from_row(row: Any, field: str | None, where: str) -> tuple[str, Document | None]:
    """Return the name of the field that holds a row's text, and the document unless that field is empty."""
    name, value = _value(row, field, where) if isinstance(row, Mapping) else ("the whole row", row)
    if isinstance(value, str) and re.match(r"\s*\[\s*[{\]]", value):
        turns = decoded(value)
        if name.lower() in _CHAT_FIELDS and not isinstance(turns, list):
            raise QuantmillError(f'{where}: the conversation in "{name}" is not valid JSON; correct it')
        if name.lower() in _CHAT_FIELDS or (turns and is_turn(turns[0])):
            value = turns
    if _is_empty(value):
        return name, None
    if isinstance(value, str):
        return name, {"text": _as_text(value)}
    if not isinstance(value, list):
        raise QuantmillError(f"{where}: found {type(value).__name__}, not text or a conversation; set `field`")
    messages = [_message(turn, where) for turn in value]
    extras = row if isinstance(row, Mapping) else {}
    if isinstance(system := extras.get("system"), str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    usable = isinstance(tools := decoded(extras.get("tools")), list) and any(isinstance(tool, dict) for tool in tools)
    return name, {"messages": messages, "tools": tools if usable else None}


def _is_empty(value: Any) -> bool:
    return value in (None, "", []) or value != value  # pandas writes a missing value as NaN.


def _as_text(value: Any) -> str:
    """Return text that a tokenizer accepts. JSON can spell half of a surrogate pair, which none does."""
    return "" if _is_empty(value) else str(value).encode(errors="replace").decode()


def _value(row: Mapping[str, Any], field: str | None, where: str) -> tuple[str, Any]:
    named = {str(name).strip().lower(): value for name, value in row.items()}
    if field:
        if field not in row and field.lower() not in named:
            raise QuantmillError(f'{where}: there is no field "{field}"; {suggestion(field, map(str, row))}')
        return field, row[field] if field in row else named[field.lower()]
    usual = [name for name in _USUAL_FIELDS if name in named]
    if filled := [name for name in usual if not _is_empty(named[name])]:
        return filled[0], named[filled[0]]
    request, reply = (next((key for key in keys if key in named), "") for keys in (REQUESTS, REPLIES))
    if request and reply and not any(isinstance(named[key], list | dict) for key in (request, reply)):
        details = [key for key in ("input", "context") if isinstance(named.get(key), str | int | float)]
        asked = "\n\n".join([_as_text(named[request]), *filter(None, (_as_text(named[key]) for key in details))])
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": named[reply]}]
        whole = all(named[key] == "" or not _is_empty(named[key]) for key in (request, reply))
        return " + ".join([request, *details, reply]), turns if whole else None
    if usual or len(row) <= 1:
        return next(iter(usual or named), ""), None if usual else next(iter(row.values()), None)
    raise QuantmillError(f"{where}: cannot tell which field holds the text; set `field` to one of {', '.join(named)}")


def _message(turn: Any, where: str) -> dict[str, Any]:
    if not isinstance(turn, Mapping) or not (role := turn.get("role") or turn.get("from")):
        raise QuantmillError(f'{where}: a turn needs "role" and "content", or "from" and "value"; correct it')
    calls = {key: turn[key] for key in ("tool_calls", "tool_call_id", "name") if turn.get(key)}
    if not (calls or turn.keys() & {"content", "value"}):
        raise QuantmillError(f'{where}: a turn of "{role}" has no "content" or "value"; correct it')
    calls |= {"tool_calls": as_list(decoded(calls["tool_calls"]))} if "tool_calls" in calls else {}
    content = turn.get("value") if _is_empty(turn.get("content")) else turn["content"]
    if isinstance(content, list):  # These are typed parts, of which only text is of use.
        content = "".join((part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content)
    role = str(role).strip().lower()
    return {"role": _ROLES.get(role, role), "content": _as_text(content), **calls}
