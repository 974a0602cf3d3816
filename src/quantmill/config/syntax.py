"""YAML as people write it, within limits that keep a file from taking the machine."""

import re
from pathlib import Path
from typing import Any

import yaml

from quantmill import files
from quantmill.errors import QuantmillError

MOST_CHARS, MOST_DEPTH, MOST_VALUES = 1_000_000, 32, 50_000


class _Loader(yaml.SafeLoader):
    """PyYAML lets a repeated key replace the first without a word, and reads 010 as 8, 1:30 as 90 and 1e-2 as text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._extents: dict[int, tuple[int, int]] = {}  # the values and the height of each finished node

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as all that it stands for."""
        event, before = self.peek_event(), self._values  # type: ignore[no-untyped-call]
        self._depth += 1
        self._check(0, event.start_mark)
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            if id(node) not in self._extents:
                raise _problem("this alias stands for something that holds it", event.start_mark)
            self._values += self._extents[id(node)][0]
        else:
            self._values += 1
            self._extents[id(node)] = self._values - before, self._height(node)
        self._check(self._extents[id(node)][1], event.start_mark)
        self._depth -= 1
        return node

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        """The scanner looks ahead through a whole line of brackets, in quadratic time."""
        self._check(self.flow_level - self._depth, self.get_mark())
        super().fetch_flow_collection_start(token_class)

    def _height(self, node: Any) -> int:
        inside = [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value
        if isinstance(inside, str):
            return 0
        return 1 + max((self._extents[id(child)][1] for child in inside), default=0)

    def _check(self, height: int, mark: Any) -> None:
        if self._depth + height > MOST_DEPTH:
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

    def _integer(self, node: Any) -> int | str:
        return int(node.value.replace("_", "")) if re.fullmatch(r"[-+]?[\d_]{1,30}", node.value) else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader._integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), "0")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+[eE]-\d+$"), "123456789")


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def read(path: Path) -> dict[str, Any]:
    with files.open_text(path) as file:
        text = file.read(MOST_CHARS + 1)
    if len(text) > MOST_CHARS:
        raise QuantmillError(f"{path} is larger than the limit of {MOST_CHARS} characters; check that it is a config")
    try:
        raw = yaml.load(_with_spaces(path, text), _Loader)
    except (yaml.YAMLError, ValueError, KeyError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise QuantmillError(f"{where}: {problem or str(error).splitlines()[0]}; correct the YAML there") from error
    if not isinstance(raw, dict):
        raise QuantmillError(f"{path} holds no settings; the smallest config is `models: [org/name]`")
    return raw


def checked_text(path: Path) -> str:
    """Of a file that another program's loader will read, with tags of its own. Its prompts stay as they are."""
    text = files.read_text(path)
    if not re.search(r"(?m)^ +[^\s#]|[:-]\s+[|>][-+\d]*\s*(#.*)?$", text):  # in a block of text a tab may be content
        text = _widened(text)
    try:
        yaml.compose(re.sub(r"(?<=\S)[ \t]+", " ", text), _Loader)  # libyaml takes tabs after a line's start
    except yaml.MarkedYAMLError as error:
        problem = "a tab indents it, where YAML needs spaces" if "\\t" in str(error.problem) else error.problem
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise QuantmillError(f"{path.name}, line {line}: {problem}") from error
    return text


def _widened(text: str) -> str:
    """A tab that indents is as wide as `- `."""
    return re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)


def _with_spaces(path: Path, text: str) -> str:
    """Beside lines that spaces indent, the width of a tab would be a guess."""
    starts: dict[str, int] = {}
    lines = text.replace("\xa0", " ").split("\n")
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.lstrip().startswith("#"):
            starts.setdefault(line[0], number)
    if "\t" in starts and " " in starts:
        raise QuantmillError(
            f"{path}, line {starts[chr(9)]}: a tab indents it, and spaces line {starts[' ']}; indent with spaces"
        )
    return _widened("\n".join(lines)).replace("\t", " ")
