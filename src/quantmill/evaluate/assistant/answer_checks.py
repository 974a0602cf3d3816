"""This module finds loops and tool calls in an answer."""

import ast
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from quantmill.evaluate.assistant.prompts import TOOLS

_LEAST_REPEATS, _LEAST_LOOP_TOKENS = 3, 24
_REQUIRED = {tool["function"]["name"]: set(tool["function"]["parameters"]["required"]) for tool in TOOLS}
_NAME = rf"(?<!\w)({'|'.join(_REQUIRED)})"
# These may stand between a tool's name and its JSON: special tokens, a call's number, and a code fence.
_MARKERS = r"(?:\s|<[^<>\s]+>|\[[A-Z_]+\]|(?<=_ID\])\w+|:\d+|```|json|commentary)*"
_TAGGED = (  # Each has the pattern of a whole call, and that of an argument's name in it.
    (rf"<function={_NAME}>(.*?)</function>", r"<parameter=(\w+)>.*?</parameter>"),
    (rf"<invoke name=\"{_NAME}\">(.*?)</invoke>", r"<parameter name=\"(\w+)\">.*?</parameter>"),
    (rf"<tool_call>\s*{_NAME}(.*?)</tool_call>", r"<arg_key>(\w+)</arg_key>\s*<arg_value>.*?</arg_value>"),
    (rf"call:{_NAME}(\{{.*?)\}}", r"[{,]\s*(\w+):"),
)

_Call = tuple[Any, Collection[Any]]  # This is a tool's name, and the names of the arguments that it is given.


def loops(tokens: Sequence[int]) -> bool:
    """Say whether an answer ends by repeating one run of tokens at least three times, over at least 24 tokens."""
    for period in range(1, len(tokens) // _LEAST_REPEATS + 1):
        tail = tokens[-(length := max(_LEAST_REPEATS * period, _LEAST_LOOP_TOKENS)) :]
        if len(tail) == length and tail[period:] == tail[:-period]:
            return True
    return False


def called_tool(answer: str) -> str | None:
    """Return the tool of an answer's first call that parses and has all its arguments. Reasoning is passed over."""
    text = re.split(r"</think>|\[/THINK\]", answer)[-1]
    calls = (*_json_calls(text), *_tagged_calls(text), *_python_calls(text))
    return next((name for name, given in calls if isinstance(name, str) and _is_whole(name, given)), None)


def _is_whole(name: str, given: Collection[Any]) -> bool:
    return name in _REQUIRED and _REQUIRED[name] <= set(given)


def _json_at(text: str, start: int) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.JSONDecoder().raw_decode(text, start)[0], dict):
            return found
    return {}


def _json_calls(text: str) -> Iterator[_Call]:
    """Find objects that name their tool, and objects that follow a tool's name."""
    for brace in re.finditer(r"\{", text):
        found = _json_at(text, brace.start())
        given = found.get("arguments", found.get("parameters"))
        given = _json_at(given, 0) if isinstance(given, str) else given
        yield found.get("name"), given if isinstance(given, dict) else ()
    for named in re.finditer(rf"{_NAME}>?{_MARKERS}(?=\{{)", text):
        yield named[1], _json_at(text, named.end())


def _tagged_calls(text: str) -> Iterator[_Call]:
    for call, argument in _TAGGED:
        for name, inside in re.findall(call, text, re.DOTALL):
            yield name, re.findall(argument, inside, re.DOTALL)


def _python_calls(text: str) -> Iterator[_Call]:
    """Parse each call up to every closing bracket in turn. Nothing is run."""
    for named in re.finditer(rf"{_NAME}\(", text):
        for end in re.finditer(r"\)", rest := text[named.start() :]):
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                if isinstance(call := ast.parse(rest[: end.end()], mode="eval").body, ast.Call):
                    yield named[1], [keyword.arg for keyword in call.keywords]
                    break
