"""These functions change one top-level key in the text of a config, and keep its comments and its layout."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import yaml

from quantmill.errors import QuantmillError


def flow(value: Any) -> str:
    """Return a mapping or a list as one line of YAML."""
    return yaml.safe_dump(
        value, default_flow_style=True, sort_keys=False, width=sys.maxsize, allow_unicode=True
    ).strip()


def with_value(text: str, key: str, value: Any) -> str:
    """Return the config with this key set to this value."""
    if found := _find(text, key):
        edited = f"{text[: found[0].end_mark.index]}: {flow(value)}{text[_end(found[1]) :]}"
    else:
        edited = f"{text.rstrip()}\n{key}: {flow(value)}\n"
    return _checked(text, edited, key, value)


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
    node = found[1]
    end = _end(node.value[-1])
    if node.flow_style:
        added = "".join(f", {flow(item)}" for item in items)
    else:
        end += len(text[end:].partition("\n")[0])  # A comment stays on the line that it describes.
        added = "".join(f"\n{' ' * node.start_mark.column}- {flow(item)}" for item in items)
    return _checked(text, text[:end] + added + text[end:], key, [*yaml.safe_load(text)[key], *items])


def _find(text: str, key: str) -> Any:
    """Return the nodes of a top-level key and of its value, or None."""
    try:
        pairs = getattr(yaml.compose(text), "value", ())
        return next((pair for pair in pairs if pair[0].value == key), None)
    except yaml.YAMLError as error:
        raise QuantmillError(f"cannot edit `{key}` in a config with tabs; replace them with spaces") from error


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
