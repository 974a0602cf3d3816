"""The rows of a JSON or JSONL file, of which one at a time is in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from quantmill import files
from quantmill.errors import QuantmillError

_CHUNK_CHARS, _MOST_ROW_CHARS = 2**16, 2**26
_CUT_CHARS = 16  # an error this near to the end of what has been read may be a value that is cut off
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark at each joint
_WRAPPER = re.compile(r'\{\s*"(data|rows|items|records|examples|train|test)"\s*:\s*\[')


class _Stream:
    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file, self._text, self._at = path, file, "", 0
        self.line = 1

    def _more(self) -> bool:
        added = self._file.read(max(_CHUNK_CHARS, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + added, 0
        return bool(added)

    def _move(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self.skip(_SPACE)
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if found := pattern.match(self._text, self._at):
            self._move(found.end())
        return bool(found)

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._text) - _CUT_CHARS or error.msg.startswith("Unterminated")
                lines = self._text[self._at : error.pos].rstrip().count("\n")
                if len(self._text) - self._at > _MOST_ROW_CHARS:
                    raise self.error(f"a row has more than the limit of {_MOST_ROW_CHARS} characters") from error
                if not (cut and self._more()):
                    raise self.error(error.msg, lines) from error
            except (RecursionError, ValueError) as error:
                raise self.error("it is nested too deeply, or has an endless number") from error
            else:
                self._move(end)
                return value

    def error(self, problem: str, lines_on: int = 0) -> QuantmillError:
        return QuantmillError(f"{self._path}, line {self.line + lines_on}: not valid JSON ({problem}); correct it")


def read(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row, with where it is. An array holds rows, unless it is a conversation."""
    with files.open_text(path) as file:
        stream = _Stream(path, file)
        wrapped = files.suffix(path) == ".json" and stream.peek() and stream.skip(_WRAPPER)
        while wrapped or stream.peek():
            where = f"{path}, line {stream.line}"
            if not (wrapped or stream.take("[")):
                yield where, stream.value()
                continue
            if stream.peek() == "]" and files.suffix(path) != ".json":
                yield where, []
            items = enumerate(_items(stream), 1)
            for number, item in items:
                if number == 1 and _is_turn(item):
                    yield where, [item, *(turn for _, turn in items)]
                else:
                    yield f"{path}, item {number}", item
            if wrapped:  # the other keys describe the rows
                return


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and bool(item.keys() & {"role", "from"}) and "text" not in item


def _items(stream: _Stream) -> Iterator[Any]:
    while not stream.take("]"):
        yield stream.value()
        if not (stream.take(",") or stream.peek() == "]"):
            raise stream.error("a comma or a closing bracket is missing")
