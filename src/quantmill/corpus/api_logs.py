"""A log wraps each request to an API, and its response, in fields of its own. Both are taken out of them here."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from quantmill.config.fields import as_list
from quantmill.corpus import turns
from quantmill.corpus.values import Fields, decoded, field_name

ENVELOPES = ("request", "request_body", "body", "params", "input", "inputs")
_RESPONSES = [
    *("response", "response_body", "responsebody", "result", "res", "output", "outputs", "completion"),
    *("message", "body", "data", "chunks", "events"),
]
_CONVERSATIONS = ("messages", "conversations", "conversation", "contents", "input")
_SETTINGS = {"model", "instructions", "previous_response_id"}
_MOST_DEPTH = 4


def lift(fields: Fields, path: Sequence[str]) -> bool:
    """Move the fields of each mapping on this path up into the row, and say whether the path leads to a mapping."""
    for name in map(field_name, path):
        inner = decoded(fields.get(name))
        if isinstance(inner, list):
            inner = {str(index): item for index, item in enumerate(inner)}
        if not isinstance(inner, Mapping):
            return False
        del fields[name]
        fields.update(Fields(inner))
    return True


def find_request(fields: Mapping[str, Any], names: Sequence[str], depth: int = 0) -> list[str]:
    """Return the path to the first request that lies under one of these names, or an empty one."""
    for name in names if depth < _MOST_DEPTH else ():
        inner = decoded(fields.get(name))
        if not isinstance(inner, Mapping):
            continue
        inner = Fields(inner)
        has_prompt = not inner.keys().isdisjoint(["input", "prompt"])
        if has_prompt and (name in ENVELOPES or inner.keys() & _SETTINGS) and not find_request(inner, ["input"]):
            return [name]
        if any(turns.is_conversation(inner.get(key)) for key in _CONVERSATIONS):
            return [name]
        if path := find_request(inner, list(inner), depth + 1):
            return [name, *path]
    return []


def is_request(fields: Fields) -> bool:
    """Say whether these are the fields of a request to the Responses API."""
    return "input" in fields and not _SETTINGS.isdisjoint(fields)


def take_response(fields: Fields) -> Mapping[str, Any] | None:
    """Remove an API's response from a row, and return it with its turns as `output`. A failure has no turns."""
    for name in (name for name in _RESPONSES if name in fields):
        if found := _response(fields[name], 0):
            del fields[name]
            return found
    names = ["choices", "candidates"]  # A row may have a response's fields among its own.
    names += ["content"] if "stop_reason" in fields else []
    names += ["output"] if fields.get("object") == "response" or is_request(fields) else []
    own = fields.first(*names)
    if own and (found := _whole({key: fields[key] for key in (own, "id") if key in fields})):
        del fields[own]
        return found
    return None


def _response(value: Any, depth: int) -> Mapping[str, Any] | None:
    if isinstance(value, str) and value.lstrip().startswith(("data:", "event:")):  # These are server-sent events.
        value = [decoded(line[5:]) for line in value.split("\n") if line.startswith("data:")]
    value = decoded(value)
    if isinstance(value, list):
        return _streamed([event for event in value if isinstance(event, Mapping)])
    if not isinstance(value, Mapping) or depth == _MOST_DEPTH:
        return None
    inner = (_response(value[name], depth + 1) for name in _RESPONSES if name in value)
    return _whole(value) or next(filter(None, inner), None)


def _whole(response: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Read a response of the OpenAI, Anthropic or Gemini APIs."""
    match response:
        case {"choices": [{"message": Mapping() as turn}, *_]} | {"candidates": [{"content": Mapping() as turn}, *_]}:
            return {"output": [{"role": "assistant", **turn}]}
        case {"choices": [{"text": str(text), "finish_reason": _}, *_]}:
            return {"output": [{"role": "assistant", "content": text}]}
        case {"output": [{"type": _} | {"role": _}, *_]}:
            return {key: response[key] for key in ("output", "id", "previous_response_id") if key in response}
        case {"role": "assistant"} if turns.is_turn(response):
            return {"output": [response]}
        case {"content": [{"type": _}, *_] as parts}:
            return {"output": [{"role": "assistant", "content": parts}]}
        case {"error": Mapping()} | {"type": "errored" | "canceled" | "expired"} | {"choices": []} | {"output": []}:
            return {"output": []}
        case {"error": str(problem)} if problem and (len(response) == 1 or response.keys() & {"status", "status_code"}):
            return {"output": []}
    return None


def _streamed(events: list[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """Put a response together from the events in which it was streamed."""
    texts: dict[str, list[str]] = defaultdict(list)
    calls: dict[Any, dict[str, Any]] = {}  # The keys are the calls' indices in the stream.
    for event in events:
        match event:
            case {"type": "response.completed" | "response.incomplete", "response": Mapping() as whole}:
                return _whole(whole)
            case {"content_block": {"type": "tool_use", "name": name} as block, "index": int(index)}:
                calls[index] = _call(block.get("id"), name)
            case {"delta": {"partial_json": str(piece)}, "index": int(index)} if index in calls:
                calls[index]["function"]["arguments"] += piece
            case {"type": "content_block_delta", "delta": Mapping() as delta}:
                _add_delta(delta, texts, calls)
            case {"choices": [{"delta": Mapping() as delta} as choice, *_]} if not choice.get("index"):
                _add_delta(delta, texts, calls)
    if not (texts or calls):
        return None
    turn = {"role": "assistant", "content": "", "tool_calls": list(calls.values())}
    return {"output": [turn | {key: "".join(pieces) for key, pieces in texts.items()}]}


def _add_delta(delta: Mapping[str, Any], texts: dict[str, list[str]], calls: dict[Any, dict[str, Any]]) -> None:
    fields = Fields(delta)
    for key, names in {"content": ("content", "text", "refusal"), "reasoning_content": turns.REASONING}.items():
        if isinstance(piece := fields.take(*names), str):
            texts[key].append(piece)
    for part in as_list(fields.get("tool_calls")):
        match part:
            case {"index": int(index), "function": Mapping() as function}:
                call = calls.setdefault(index, _call(part.get("id"), function.get("name")))
                call["function"]["arguments"] += str(function.get("arguments") or "")


def _call(call_id: Any, name: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
