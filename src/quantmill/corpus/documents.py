"""What a corpus is made of, and how a row of a table or dataset becomes one."""

import io
import json
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

from quantmill.errors import QuantmillError, suggestion

# {"text": str}, or {"messages": [{"role", "content"}], "tools": list or None}
Document = dict[str, Any]

USUAL_FIELDS = ("messages", "conversations", "conversation", "text", "content")
_REQUESTS, _REPLIES = ("instruction", "prompt", "question"), ("output", "response", "completion", "answer")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def size_chars(document: Document) -> int:
    return len(document["text"]) if "text" in document else sum(len(turn["content"]) for turn in document["messages"])


def has_words(document: Document) -> bool:
    return "messages" in document or bool(document["text"].strip())


def passages(stream: TextIO, size: int) -> Iterator[str]:
    """Cut text after about `size` characters: at a blank line if one comes soon, else at a line's end."""
    lines: list[str] = []
    held = 0
    while line := stream.readline(size):
        lines.append(line)
        held += len(line)
        if held >= (size if line.isspace() else size * 1.25):
            yield "".join(lines)
            lines, held = [], 0
    if lines:
        yield "".join(lines)


def from_row(row: Any, field: str | None, where: str) -> Document | None:
    """None for a row whose field is empty."""
    value = _value(row, field, where) if isinstance(row, Mapping) else row
    if isinstance(value, str) and value.lstrip().startswith("[{"):  # a conversation in a CSV cell
        turns = _json_list(value)
        value = turns if turns and turns[0].keys() & {"role", "from"} else value
    if value is None or value == []:
        return None
    if isinstance(value, str):
        # JSON can spell half a surrogate pair, which no tokenizer accepts.
        return {"text": value.encode(errors="replace").decode()}
    if not isinstance(value, list):
        raise QuantmillError(f"{where}: found {type(value).__name__}, not text or a conversation; set `field`")
    messages = [_message(turn, where) for turn in value]
    extras = row if isinstance(row, Mapping) else {}
    if isinstance(system := extras.get("system"), str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _json_list(tools) if isinstance(tools := extras.get("tools"), str) else tools
    return {"messages": messages, "tools": tools if isinstance(tools, list) and tools else None}


def split(document: Document, size: int) -> Iterator[Document]:
    if "text" in document:
        yield from ({"text": text} for text in passages(io.StringIO(document["text"], newline=None), size))
    else:
        yield document


def _json_list(text: str) -> list[dict[str, Any]]:
    """The objects of a JSON array that was stored as a string, or none if it is something else."""
    try:
        value = json.loads(text)
    except ValueError:
        return []
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


def _value(row: Mapping[str, Any], field: str | None, where: str) -> Any:
    if field is not None and field in row:
        return row[field]
    named = {str(name).strip().lower(): value for name, value in row.items()}
    for wanted in [field.lower()] if field else USUAL_FIELDS:
        if wanted in named:
            return named[wanted]
    if field:
        raise QuantmillError(f'{where}: there is no field "{field}"; {suggestion(field, map(str, row))}')
    request, reply = (next((named[key] for key in keys if key in named), None) for keys in (_REQUESTS, _REPLIES))
    if isinstance(request, str) and isinstance(reply, str):
        details = [named[key] for key in ("input", "context") if isinstance(named.get(key), str) and named[key]]
        return [{"role": "user", "content": "\n\n".join([request, *details])}, {"role": "assistant", "content": reply}]
    if len(row) <= 1:
        return next(iter(row.values()), None)
    raise QuantmillError(f"{where}: cannot tell which field holds the text; set `field` to one of {', '.join(named)}")


def _message(turn: Any, where: str) -> dict[str, Any]:
    if not isinstance(turn, Mapping) or not (role := turn.get("role") or turn.get("from")):
        raise QuantmillError(f'{where}: a turn needs "role" and "content", or "from" and "value"; correct it')
    calls = {key: turn[key] for key in ("tool_calls", "tool_call_id", "name") if turn.get(key)}
    if not (calls or turn.keys() & {"content", "value"}):
        raise QuantmillError(f'{where}: a turn of "{role}" has no "content" or "value"; correct it')
    content = turn.get("content") or turn.get("value") or ""
    if isinstance(content, list):  # typed parts, of which only text is of use
        content = "".join((part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content)
    role = str(role).strip().lower()
    return {"role": _ROLES.get(role, role), "content": str(content).encode(errors="replace").decode(), **calls}
