"""This module checks a program's help text for the flags that quantmill passes to it."""

import re
from collections.abc import Iterable


def flags_in(arguments: Iterable[object]) -> list[str]:
    return [word for word in map(str, arguments) if re.fullmatch(r"--?[a-z][a-z-]*", word)]


def lacking(usage: str, words: Iterable[str]) -> list[str]:
    return [word for word in words if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", usage)]
