"""Stored JSON is opened here, so that a damaged file and one from a newer quantmill are always told apart."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.schema import Strict

Stored = TypeVar("Stored", bound=Strict)


def load(kind: type[Stored], path: Path, fix: str) -> Stored:
    return parse(kind, files.read_text(path), path, fix)


def parse(kind: type[Stored], text: str, path: Path, fix: str) -> Stored:
    """Validate the text of a file. The default of the model's version field is the newest version that it reads."""
    key = "schema_version" if "schema_version" in kind.model_fields else "format_version"
    newest = kind.model_fields[key].default
    try:
        found = kind.model_validate_json(text)
    except ValidationError as error:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            check_version(path, json.loads(text)[key], newest, key)
        raise QuantmillError(
            f"{path} is damaged or from a newer quantmill ({error.errors()[0]['msg']}); upgrade quantmill, or {fix}"
        ) from error
    check_version(path, getattr(found, key), newest, key)
    return found


def check_version(path: Path, version: int, newest: int, key: str = "format_version") -> None:
    if version > newest:
        raise QuantmillError(f"{path} has {key.replace('_', ' ')} {version}; upgrade quantmill to read it")
