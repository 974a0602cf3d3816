"""This module reads and writes lists of tensor types, in the form that `llama-quantize --tensor-type-file` takes."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from quantmill import files
from quantmill.config.gguf_types import ALL_TYPES
from quantmill.errors import QuantmillError, suggestion
from quantmill.schema import Strict

_TYPES = (*ALL_TYPES, "MXFP4", "TQ1_0", "TQ2_0")
_MOST_CHARS = 1_000_000
_EXAMPLE = "ffn_down=Q6_K"


class TypeRule(Strict):
    pattern: str  # This is a regular expression, which may match any part of a tensor's name.
    type: str

    def __str__(self) -> str:
        return f"{self.pattern}={self.type.lower()}"


def read(path: Path) -> list[TypeRule]:
    """Read rules as llama-quantize does, but also with comments and with spaces around the equals signs."""
    with files.open_text(path) as file:
        if len(text := file.read(_MOST_CHARS + 1)) > _MOST_CHARS:
            raise QuantmillError(f"{path} has more than the limit of {_MOST_CHARS:,} characters; use wider patterns")
    rules = [
        _rule(word, f"{path}, line {number}")
        for number, line in enumerate(text.splitlines(), 1)
        for word in "=".join(part.strip() for part in line.partition("#")[0].split("=")).split()
    ]
    if not rules:
        raise QuantmillError(f"{path} has no rules; write one on each line, such as {_EXAMPLE}")
    return rules


def _rule(word: str, where: str) -> TypeRule:
    pattern, _, kind = word.partition("=")
    if not (pattern and kind):
        raise QuantmillError(f'{where}: "{word[:80]}" is not a rule; write PATTERN=TYPE, such as {_EXAMPLE}')
    if not (word.isascii() and word.isprintable()):
        raise QuantmillError(f"{where}: {word[:80]!a} has a character that no tensor's name or type has; remove it")
    if kind.upper() not in _TYPES:
        raise QuantmillError(f'{where}: "{kind[:80]}" is not a tensor type; {suggestion(kind[:80], _TYPES)}')
    try:
        re.compile(pattern := pattern.lower())  # llama-quantize lowers its patterns too.
    except (re.error, RecursionError, OverflowError) as error:
        raise QuantmillError(f'{where}: "{pattern[:80]}" is not a regular expression ({error}); correct it') from error
    return TypeRule(pattern=pattern, type=kind.upper())


def text_of(rules: Iterable[TypeRule]) -> str:
    return "".join(f"{rule}\n" for rule in rules)


def matches(rules: Sequence[TypeRule], names: Sequence[str]) -> list[list[str]]:
    """Return the names that each rule matches."""
    return [list(filter(re.compile(rule.pattern).search, names)) for rule in rules]


def apply(rules: Sequence[TypeRule], names: Sequence[str]) -> dict[str, str]:
    """Give each tensor the type of the first rule that matches it, if any does."""
    found = list(zip(rules, matches(rules, names), strict=True))
    return {name: rule.type for rule, some in reversed(found) for name in some}
