"""These functions change one key in the text of a config, and keep its comments and its layout."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import yaml

from quantmill.errors import QuantmillError


def flow(value: Any) -> str:
    """Return a value as one line of YAML."""
    listed = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize, allow_unicode=True)
    return listed.strip()[1:-1]  # A scalar on its own would end in YAML's mark for the end of a document.


def with_value(text: str, key: str, value: Any) -> str:
    """Return the config with this key set to this value. A key such as `evaluate.speed` is one level down."""
    outer, _, inner = key.partition(".")
    found = _find(text, outer)
    if not inner:
        edited = _replaced(text, found, value) if found else f"{text.rstrip()}\n{key}: {flow(value)}\n"
        return _checked(text, edited, key, value)
    line, before = f"{inner}: {flow(value)}", (yaml.safe_load(text).get(outer) or {})
    if not found:
        edited = f"{text.rstrip()}\n{outer}:\n  {line}\n"
    elif not before:
        edited = _replaced(text, found, {inner: value})
    elif own := _pair(found[1], inner):
        edited = _replaced(text, own, value)
    else:
        edited = _appended(text, found[1], [line])
    return _checked(text, edited, outer, before | {inner: value})


def _replaced(text: str, pair: Any, value: Any) -> str:
    return f"{text[: pair[0].end_mark.index]}: {flow(value)}{text[_end(pair[1]) :]}"


def _appended(text: str, node: Any, items: Sequence[str]) -> str:
    """Return the config with these items at the end of a list or a mapping that is not empty."""
    is_list = isinstance(node, yaml.SequenceNode)
    end = _end(node.value[-1] if is_list else node.value[-1][1])
    if node.flow_style:
        return text[:end] + "".join(f", {item}" for item in items) + text[end:]
    end += len(text[end:].partition("\n")[0])  # A comment stays on the line that it describes.
    start = " " * node.start_mark.column + "- " * is_list
    return text[:end] + "".join(f"\n{start}{item}" for item in items) + text[end:]


def with_items(text: str, key: str, items: Sequence[Any], default: Sequence[Any] = ()) -> str:
    """Return the config with these items at the end of a list, which is `default` if the config lacks it."""
    if not items:
        return text
    found = _find(text, key)
    if not (found and found[1].value):
        whole = [*(() if found else default), *items]
        block = f"{key}:" + "".join(f"\n  - {flow(item)}" for item in whole)
        if found:
            return _checked(text, text[: found[0].start_mark.index] + block + text[_end(found[1]) :], key, whole)
        return _checked(text, f"{text.rstrip()}\n{block}\n", key, whole)
    edited = _appended(text, found[1], [flow(item) for item in items])
    return _checked(text, edited, key, [*yaml.safe_load(text)[key], *items])


def _find(text: str, key: str) -> Any:
    """Return the nodes of a top-level key and of its value, or None."""
    try:
        return _pair(yaml.compose(text), key)
    except yaml.YAMLError as error:
        raise QuantmillError(f"cannot edit `{key}` in a config with tabs; replace them with spaces") from error


def _pair(mapping: Any, key: str) -> Any:
    return next((pair for pair in getattr(mapping, "value", ()) if pair[0].value == key), None)


def _end(node: Any) -> int:
    """Return where a node's own text ends. YAML counts the comments after a block as a part of it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _checked(before: str, after: str, key: str, value: Any) -> str:
    with contextlib.suppress(yaml.YAMLError):
        if yaml.safe_load(after) == yaml.safe_load(before) | {key: value}:
            return after
    raise QuantmillError(
        f"cannot edit the config as it is laid out; write `{key}: {flow(value)}` there, then use `quantmill run`"
    )
