"""This module turns YAML files into a checked config, or into one message that says what is wrong."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from quantmill.config import matrix, syntax
from quantmill.config.models import Config, config_model
from quantmill.errors import QuantmillError, one_line, suggestion

_EXPECTED = {
    "model_type": "keys and values, such as {key: value}",
    "dict_type": "keys and values, such as {key: value}",
    "list_type": "a list, such as [a, b]",
    "string_type": "text (put it in quotes)",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
}


def load(configfiles: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Config:
    """Read config files. Later ones, and then `overrides`, are merged over earlier ones as Snakemake does it."""
    raw: dict[str, Any] = {}
    for path in configfiles:
        raw = _merged(raw, syntax.read(path))
    try:
        return parse(_merged(raw, overrides or {}))
    except QuantmillError as error:
        raise QuantmillError(f"{' + '.join(map(str, configfiles)) or '--config'}: {error}") from error


def parse(raw: Mapping[str, Any]) -> Config:
    try:
        config = config_model().model_validate(raw)
    except ValidationError as error:
        # A misspelt key is also reported as a missing one; the spelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] == "missing")
        raise QuantmillError(_explain(first)) from error
    try:
        matrix.check(config)
    except (OSError, RuntimeError, ValueError) as error:  # It is too long, or has a NUL or an unknown ~user.
        raise QuantmillError(f"models: a source cannot be a path ({one_line(error)}); correct it") from error
    return config


def json_schema() -> str:
    return json.dumps(config_model().model_json_schema(), indent=2) + "\n"


def _merged(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if both else value
    return merged


def _explain(problem: ErrorDetails) -> str:
    location = [part for part in problem["loc"] if part != "[key]"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    kind, got = problem["type"], json.dumps(problem["input"], default=str, skipkeys=True, ensure_ascii=False)[:60]
    if kind == "extra_forbidden":
        return f"{key}: unknown key; {suggestion(str(location[-1]), _keys_at(location[:-1]))}"
    if kind == "missing":
        return f"{key}: this key is required; add it"
    if kind == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    if kind in ("too_short", "string_too_short") or problem["input"] is None:
        return f"{key}: is empty; give it a value"
    if kind in _EXPECTED:
        return f"{key}: expected {_EXPECTED[kind]}, found {got}"
    return f"{key}: {problem['msg'].removeprefix('Input ')}, found {got}"


def _keys_at(location: Sequence[int | str]) -> list[str]:
    """Return the keys that the schema allows in the mapping at `location`."""
    schema = config_model().model_json_schema()

    def container(node: dict[str, Any]) -> dict[str, Any]:
        while options := [option for option in node.get("anyOf", []) if option.keys() & {"$ref", "anyOf", "items"}]:
            node = options[0]
        return schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node

    node = schema
    for part in location:
        if isinstance(part, int) and "items" not in node:  # One mapping may stand for a list of them.
            continue
        node = container(node.get("items") or node.get("additionalProperties") or node["properties"][part])
    return list(node["properties"])
