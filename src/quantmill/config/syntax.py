"""This module reads YAML, within limits that keep a file from using up the machine's memory or time."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from quantmill import files
from quantmill.errors import QuantmillError

MOST_CHARS, MOST_DEPTH, MOST_VALUES = 1_000_000, 32, 50_000


class _Loader(yaml.SafeLoader):
    """Unlike PyYAML's own loader, this refuses a repeated key, and reads 010 as 10, 1:30 as text and 1e-2 as 0.01."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        self._depth = self._deepest = self._values = 0
        self._extents: dict[Any, tuple[int, int]] = {}  # Each finished node has a count of values and a height.

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count a node against the limits. An alias counts as all that it stands for."""
        event, before, deepest = self.peek_event(), self._values, self._deepest  # type: ignore[no-untyped-call]
        self._deepest = self._depth = self._depth + 1
        self._check(self._depth, event.start_mark)
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent) and node not in self._extents:
            raise _problem("this alias stands for something that holds it", event.start_mark)
        values, height = self._extents.setdefault(node, (self._values - before + 1, self._deepest - self._depth))
        self._values, self._deepest = before + values, max(deepest, self._depth + height)
        self._check(self._deepest, event.start_mark)
        self._depth -= 1
        return node

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        """Check the depth early, because the scanner looks through a whole line of brackets in quadratic time."""
        self._check(self.flow_level, self.get_mark())
        super().fetch_flow_collection_start(token_class)

    def scan_to_next_token(self) -> None:
        """Pass over a tab wherever YAML allows one, which is anywhere but in a line's indentation."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            if self.allow_simple_key and not self.flow_level:
                raise _problem("a tab indents it, where YAML needs spaces", self.get_mark())
            self.forward()
            super().scan_to_next_token()

    def scan_plain(self) -> Any:
        """Refuse a no-break space outside quotes, where it looks like a space and is none. `24 GB` may have one."""
        token = super().scan_plain()
        if re.search(r"(?<!\d)\xa0|\xa0(?![A-Za-z])", token.value):
            raise _problem("it has a no-break space, which must be a plain one or stand in quotes", token.end_mark)
        return token

    def _check(self, depth: int, mark: Any) -> None:
        if depth > MOST_DEPTH:
            raise _problem(f"it is nested deeper than the limit of {MOST_DEPTH} levels", mark)
        if self._values > MOST_VALUES:
            raise _problem(f"with its aliases spelt out it has more than the limit of {MOST_VALUES} values", mark)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _problem(f'the key "{key.value}" is repeated', key.start_mark)
            seen.add(key.value)
        return node

    def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
        """Refuse `[4,096]` and `[32,768]`, which YAML takes for two numbers each. `[128,256]` is two."""
        node = super().compose_sequence_node(anchor)
        for first, second in itertools.pairwise(node.value):
            written = self._text[first.start_mark.index : second.end_mark.index]
            if re.fullmatch(r"[1-9]\d{0,2},\d{3}", written):
                number = int(written.replace(",", ""))
                if second.value.startswith("0") or number.bit_count() == 1:
                    fix = f"write {number}, or put a space after the comma"
                    raise _problem(f"{written} could be one number or two, so {fix}", first.start_mark)
        return node

    def _integer(self, node: Any) -> int | str:
        return int(node.value.replace("_", "")) if re.fullmatch(r"[-+]?[\d_]{1,30}", node.value) else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader._integer)
# JSON escapes an emoji as two UTF-16 code units, which PyYAML leaves apart.
_Loader.add_constructor(
    "tag:yaml.org,2002:str", lambda _loader, node: node.value.encode("utf-16", "surrogatepass").decode("utf-16")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), "0")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+[eE]-\d+$"), "123456789")


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def read(path: Path) -> dict[str, Any]:
    if not isinstance(raw := _parsed(path, lambda text: yaml.load(text, _Loader)), dict):
        raise QuantmillError(f"{path} holds no settings; the smallest config is `models: [org/name]`")
    return raw


def check(path: Path) -> None:
    """Check the syntax and the limits of a file that lm-eval will load. Its prompts may hold any kind of space."""
    _parsed(path, lambda text: yaml.compose(re.sub(r"(?<=\S)[ \t\xa0]+", " ", text), _Loader))


def _parsed(path: Path, parse: Callable[[str], Any]) -> Any:
    with files.open_text(path) as file:
        text = file.read(MOST_CHARS + 1)
    if len(text) > MOST_CHARS:
        raise QuantmillError(f"{path} is larger than the limit of {MOST_CHARS} characters; check that it is a config")
    try:
        return parse(text)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise QuantmillError(f"{where}: {problem or str(error).splitlines()[0]}; correct the YAML there") from error
