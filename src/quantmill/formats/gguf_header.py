"""A GGUF's header is read and written here. What is not edited keeps its bytes, so an edit can be undone exactly."""

import math
import mmap
import shutil
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from quantmill.config.metadata import Value
from quantmill.errors import QuantmillError

_UINT32, _INT64, _FLOAT32, _BOOL, _STRING, _ARRAY = 4, 11, 6, 7, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_START = struct.Struct("<4sIQQ")
_LENGTH = struct.Struct("<Q")
_VERSIONS = (2, 3)
_LONGEST_NAME_BYTES, _MOST_DIMENSIONS = 65535, 4
ALIGNMENT_KEY, _USUAL_ALIGNMENT = "general.alignment", 32
_CHUNK_BYTES = 1 << 24
_ORDINARY_TOKEN = 1


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # The length of a row comes first.
    type_number: int
    offset: int  # It counts from the end of the header.

    def to_bytes(self) -> bytes:
        fields = struct.pack(f"<I{len(self.shape)}QIQ", len(self.shape), *self.shape, self.type_number, self.offset)
        return _text(self.name) + fields


@dataclass(frozen=True)
class Header:
    """This is all that comes before a GGUF's tensor data."""

    version: int
    entries: dict[str, bytes]  # Each key has the bytes of its type and its value.
    tensors: list[TensorEntry]

    @property
    def alignment(self) -> int:
        stated = self.entries.get(ALIGNMENT_KEY)
        return int.from_bytes(stated[4:], "little") if stated else _USUAL_ALIGNMENT

    def padded(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % self.alignment

    def to_bytes(self) -> bytes:
        start = _START.pack(b"GGUF", self.version, len(self.tensors), len(self.entries))
        entries = (_text(key) + entry for key, entry in self.entries.items())
        whole = b"".join([start, *entries, *(tensor.to_bytes() for tensor in self.tensors)])
        return whole.ljust(self.padded(len(whole)), b"\0")

    def metadata(self) -> dict[str, Any]:
        """Return the values, without the tokenizer's, lists of strings, and numbers that JSON cannot hold."""
        values = {key: _value(entry) for key, entry in self.entries.items() if not key.startswith("tokenizer.")}
        return {key: value for key, value in values.items() if value is not None}

    def ordinary_tokens(self) -> dict[int, str]:
        """Return the text of each token that is neither special nor added nor a byte."""
        entry, words, position = self.entries.get("tokenizer.ggml.tokens", b""), [], 16
        while position < len(entry):
            start = position + _LENGTH.size
            position = start + int.from_bytes(entry[position:start], "little")
            words.append(entry[start:position].decode(errors="replace"))
        stated = self.entries.get("tokenizer.ggml.token_type")
        kinds = (stated and _value(stated)) or [_ORDINARY_TOKEN] * len(words)
        pairs = enumerate(zip(words, kinds, strict=False))
        return {token: word for token, (word, kind) in pairs if kind == _ORDINARY_TOKEN}

    def with_values(self, values: Mapping[str, Value]) -> "Header":
        """Set these keys, or remove those whose value is None. A key that is there already keeps its type."""
        kept = {key: entry for key, entry in self.entries.items() if key not in values}
        added = {key: _entry(key, new, self.entries.get(key)) for key, new in sorted(values.items()) if new is not None}
        return replace(self, entries=kept | added)


def read(path: Path) -> Header:
    """Read the header of a file, whose tensor data need not be there."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(data).header()
    except (ValueError, EOFError, OverflowError, struct.error) as error:
        raise QuantmillError(f"{path} is not a GGUF, or its header is damaged; download it again") from error


def is_decided(start: bytes) -> bool:
    """Say whether the first bytes of a file hold all of its header, or show that it has none."""
    try:
        _Parser(start).header()
    except (EOFError, struct.error):
        return False
    except (ValueError, OverflowError):
        pass
    return True


def append_data(source: Path, target: BinaryIO) -> None:
    """Copy the tensor data of a GGUF, or of one of its shards, to the end of a file."""
    with source.open("rb") as file:
        file.seek(len(read(source).to_bytes()))
        shutil.copyfileobj(file, target, _CHUNK_BYTES)


class _Parser:
    """Whatever is not a header raises an error at once, since no count in it can be trusted."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data, self._position = data, 0

    def header(self) -> Header:
        magic, version, tensor_count, entry_count = self._take(_START.format)
        if magic != b"GGUF" or version not in _VERSIONS:
            raise ValueError("The file does not start as a GGUF does.")
        entries = {}
        for _ in range(entry_count):
            key, start = self._name(), self._position
            self._skip_value()
            entries[key] = self._data[start : self._position]
        header = Header(version, entries, [self._tensor() for _ in range(tensor_count)])
        names = {tensor.name for tensor in header.tensors}
        if (len(entries), len(names)) != (entry_count, tensor_count) or header.alignment.bit_count() != 1:
            raise ValueError("A name comes twice, or the alignment is no power of two.")
        return header

    def _take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self._data, self._skip(struct.calcsize(layout)))

    def _skip(self, size_bytes: int) -> int:
        """Pass over these bytes, and return where they start."""
        start = self._position
        self._position += size_bytes
        if self._position > len(self._data):
            raise EOFError("The file ends inside its header.")
        return start

    def _name(self) -> str:
        (length,) = self._take("<Q")
        if not 0 < length <= _LONGEST_NAME_BYTES:
            raise ValueError("A name is empty or too long.")
        start = self._skip(length)
        return self._data[start : self._position].decode()

    def _skip_value(self) -> None:
        (kind,) = self._take("<I")
        kind, count = self._take("<IQ") if kind == _ARRAY else (kind, 1)
        if kind in _NUMBERS:
            self._skip(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        elif kind != _STRING:
            raise ValueError("A value has no known type.")
        elif count * _LENGTH.size > len(self._data):
            raise EOFError("A value has more strings than the file could hold.")
        else:
            for _ in range(count):
                self._skip(_LENGTH.size + _LENGTH.unpack_from(self._data, self._position)[0])

    def _tensor(self) -> TensorEntry:
        name, (dimensions,) = self._name(), self._take("<I")
        if dimensions > _MOST_DIMENSIONS:
            raise ValueError("A tensor has too many dimensions.")
        return TensorEntry(name, self._take(f"<{dimensions}Q"), *self._take("<IQ"))


def _value(entry: bytes) -> Any:
    """Return the text, the finite number or the list of such numbers in an entry, or else None."""
    (kind,) = struct.unpack_from("<I", entry)
    if kind == _STRING:
        return entry[12:].decode(errors="replace")
    is_list = kind == _ARRAY
    kind, count = struct.unpack_from("<IQ", entry, 4) if is_list else (kind, 1)
    if kind not in _NUMBERS or not count:
        return None
    numbers = list(struct.unpack_from(f"<{count}{_NUMBERS[kind]}", entry, 16 if is_list else 4))
    if not all(map(math.isfinite, numbers)):
        return None
    return numbers if is_list else numbers[0]


def _text(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def _entry(key: str, value: Value, old: bytes | None) -> bytes:
    is_unsigned = type(value) is int and 0 <= value < 2**32
    usual = {str: _STRING, list: _ARRAY, bool: _BOOL, float: _FLOAT32, int: _UINT32 if is_unsigned else _INT64}
    kind = int.from_bytes(old[:4], "little") if old else usual[type(value)]
    start = struct.pack("<I", kind)
    if kind == _STRING and isinstance(value, str):
        return start + _text(value)
    if kind == _ARRAY and isinstance(value, list):
        return start + struct.pack("<IQ", _STRING, len(value)) + b"".join(map(_text, value))
    try:
        if kind in _NUMBERS and isinstance(value, bool) == (kind == _BOOL):
            return start + struct.pack(f"<{_NUMBERS[kind]}", value)
    except (struct.error, OverflowError):
        pass
    names = {_STRING: "text (put it in quotes)", _ARRAY: "a list", _BOOL: "true or false", _FLOAT32: "a number"}
    wanted = names.get(kind, "a whole number within its range")
    raise QuantmillError(f"metadata: {key} holds {wanted}, which {value!r} is not; correct it")
