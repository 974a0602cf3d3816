"""This module reads and writes lists of tensor types, in the form that `llama-quantize --tensor-type-file` takes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from quantmill import files
from quantmill.config.gguf_types import ALL_TYPES
from quantmill.errors import QuantmillError, suggestion
from quantmill.schema import Strict

TYPES = (*ALL_TYPES, "MXFP4", "TQ1_0", "TQ2_0")
_MOST_CHARS = 1_000_000
_EXAMPLE = "ffn_down=Q6_K"
_COPIED = "# These are the types of a GGUF.\n"  # A list that starts with this line is read as that file would be.


class TypeRule(Strict):
    pattern: str  # This is a regular expression, which may match any part of a tensor's name.
    type: str
    is_copied: bool = False  # It comes from a GGUF's header, whose converter may have written other tensors.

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
    return [rule.model_copy(update={"is_copied": text.startswith(_COPIED)}) for rule in rules]


def copied(types: Mapping[str, str]) -> list[TypeRule]:
    """Return the rules that give each of a GGUF's tensors its type."""
    return [TypeRule(pattern=f"^{re.escape(name)}$", type=kind, is_copied=True) for name, kind in types.items()]


def _rule(word: str, where: str) -> TypeRule:
    pattern, _, kind = word.partition("=")
    if not (pattern and kind):
        raise QuantmillError(f'{where}: "{word[:80]}" is not a rule; write PATTERN=TYPE, such as {_EXAMPLE}')
    if not (word.isascii() and word.isprintable()):
        raise QuantmillError(f"{where}: {word[:80]!a} has a character that no tensor's name or type has; remove it")
    if kind.upper() not in TYPES:
        raise QuantmillError(f'{where}: "{kind[:80]}" is not a tensor type; {suggestion(kind[:80], TYPES)}')
    try:
        re.compile(pattern := pattern.lower())  # llama-quantize lowers its patterns too.
    except (re.error, RecursionError, OverflowError) as error:
        raise QuantmillError(f'{where}: "{pattern[:80]}" is not a regular expression ({error}); correct it') from error
    return TypeRule(pattern=pattern, type=kind.upper())


def text_of(rules: Iterable[TypeRule]) -> str:
    rules = list(rules)
    return _COPIED * any(rule.is_copied for rule in rules) + "".join(f"{rule}\n" for rule in rules)


def matches(rules: Sequence[TypeRule], names: Sequence[str]) -> list[list[str]]:
    """Return the names that each rule matches."""
    return [list(filter(re.compile(rule.pattern).search, names)) for rule in rules]


def apply(rules: Sequence[TypeRule], names: Sequence[str]) -> dict[str, str]:
    """Give each tensor the type of the first rule that matches it, if any does."""
    found = list(zip(rules, matches(rules, names), strict=True))
    return {name: rule.type for rule, some in reversed(found) for name in some}
