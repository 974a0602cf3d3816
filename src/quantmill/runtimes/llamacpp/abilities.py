"""Whether a build's programs have the flags that quantmill gives them, as their own help says."""

import re
from collections.abc import Iterable

_NEEDED = {
    "imatrix": ("llama-imatrix", ("--chunks", "--output-frequency", "--parse-special", "--no-escape", "--no-ppl")),
    "stock": ("llama-quantize", ("--imatrix", "--tensor-type")),
    "speed": ("llama-bench", ("-d", "jsonl")),
}


def needed_by(steps: Iterable[str]) -> list[tuple[str, tuple[str, ...]]]:
    return [_NEEDED[step] for step in dict.fromkeys(steps) if step in _NEEDED]


def flags_in(arguments: Iterable[object]) -> list[str]:
    return [word for word in map(str, arguments) if re.fullmatch(r"--?[a-z][a-z-]*", word)]


def lacking(usage: str, words: Iterable[str]) -> list[str]:
    return [word for word in words if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", usage)]
