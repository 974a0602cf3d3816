"""A row's fields may be named in any letter case, and a table's cell may spell a list or a mapping."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

# This finds two words, or a run of a script without spaces. Ids, dates, labels and addresses have neither.
PROSE = re.compile(r"[^\W\d]\W? [^\W\d]|[^\x00-\x7f]{6}")


def field_name(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


class Fields(dict[str, Any]):
    """These are the fields of a row that have not been read yet, under their plain names."""

    def __init__(self, row: Mapping[Any, Any]) -> None:
        super().__init__()
        for name, value in row.items():
            key = field_name(name)
            self[str(name) if key in self and str(name) != key else key] = value

    def first(self, *names: str) -> str | None:
        """Return the first of these names whose field is not empty."""
        return next((name for name in names if not is_empty(self.get(name))), None)

    def take(self, *names: str) -> Any:
        """Remove and return the first of these fields that is not empty."""
        name = self.first(*names)
        return self.pop(name) if name else None


def unread(fields: Fields, taken: Iterable[str]) -> list[str]:
    """Return the names of the fields with prose that is not also in the text that was taken."""
    prose = [(name, text) for name, value in fields.items() for text in strings(value) if PROSE.search(text)]
    whole = "\n".join(taken) if prose else ""
    return list(dict.fromkeys(name for name, text in prose if text.strip() not in whole))


def strings(value: Any) -> Iterator[str]:
    """Yield the texts in a value, however deep they lie in its lists and mappings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings(item)


def decoded(text: Any) -> Any:
    """Return the list or mapping that a cell spells in JSON, or as pandas writes one. Any other value stays."""
    if isinstance(text, str) and text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if repr(value := ast.literal_eval(text)) == text.strip():  # NumPy's ['a' 'b'] would pass for ['ab'].
                return value
    return text


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {}) or value != value  # pandas writes a missing value as NaN.


def as_text(value: Any) -> str:
    """Return text that a tokenizer accepts. JSON can spell half of a surrogate pair, which none does."""
    return "" if is_empty(value) else str(value).encode(errors="replace").decode()
