"""This module reads ctypes declarations from an engine's C headers, because struct layouts differ between builds."""

import ctypes
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quantmill.errors import QuantmillError

_SCALARS: dict[str, Any] = {
    "void": None,
    "bool": ctypes.c_bool,
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    **{f"{u}int{bits}_t": getattr(ctypes, f"c_{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
}


def _unverifiable(what: str) -> QuantmillError:
    return QuantmillError(f"engine: cannot verify {what} from this llama.cpp's headers; use another version of it")


class Headers:
    def __init__(self, paths: Iterable[Path]) -> None:
        text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
        self._text = re.sub(r"//[^\n]*|/\*.*?\*/", " ", text, flags=re.DOTALL)
        self._structs: dict[str, Any] = {}

    def struct(self, name: str) -> Any:
        if name not in self._structs:
            body = re.search(rf"\bstruct\s+{name}\s*\{{([^{{}}#]*)\}}", self._text)
            if not body:
                raise _unverifiable(f"struct {name}")
            fields = [self._declaration(field) for field in body[1].split(";") if field.strip()]
            self._structs[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
        return self._structs[name]

    def declares(self, function: str) -> bool:
        return bool(re.search(rf"\b{function}\s*\(", self._text))

    def prototype(self, name: str) -> tuple[Any, list[Any]]:
        """Return the result type and the argument types of a C function."""
        found = re.search(rf"_API\s+([\w\s*]+?)\b{name}\s*\(([^()]*)\)", self._text)
        if not found:
            raise _unverifiable(f"the function {name}")
        arguments = [] if found[2].strip() in ("", "void") else found[2].split(",")
        return self._ctype(found[1]), [self._declaration(argument)[1] for argument in arguments]

    def constant(self, name: str) -> int:
        """Return the value of a member of a C enum."""
        found = re.search(rf"\benum\s+\w+\s*\{{([^{{}}#]*\b{name}\b[^,}}]*)", self._text)
        if not found:
            raise _unverifiable(f"the constant {name}")
        value = -1
        for member in found[1].split(","):
            value = int(member.partition("=")[2], 0) if "=" in member else value + 1
        return value

    def _declaration(self, text: str) -> tuple[str, Any]:
        found = re.fullmatch(r"([\w\s*]+?)\b([A-Za-z_]\w*)(?:\[(.+)\])?", text.strip())
        if not found:
            raise _unverifiable(f"`{text.strip()}`")
        kind = self._ctype(found[1])
        return found[2], kind * self._length(found[3]) if found[3] else kind

    def _length(self, text: str) -> int:
        """Return the length of an array. It is a number or a macro for one, perhaps over the size of a type."""
        if text.isdigit():
            return int(text)
        if quotient := re.fullmatch(r"(\w+) */ *sizeof\((\w+)\)", text):
            return self._length(quotient[1]) // ctypes.sizeof(self._ctype(quotient[2]))
        if macro := re.search(rf"#\s*define\s+{re.escape(text)}\s+(\d+)\s", self._text):
            return int(macro[1])
        raise _unverifiable(f"the length `{text}`")

    def _ctype(self, text: str) -> Any:
        words = [word for word in text.replace("*", " * ").split() if word != "const"]
        if "*" in words:
            return ctypes.c_char_p if words == ["char", "*"] else ctypes.c_void_p
        match words:
            case ["enum", _]:
                return ctypes.c_int
            case ["struct", name]:
                return self.struct(name)
            case [name] if name in _SCALARS:
                return _SCALARS[name]
            case [name] if re.search(rf"\btypedef\b[^;]*\(\s*\*\s*{name}\s*\)", self._text):
                return ctypes.c_void_p
            case [name] if alias := re.search(rf"\btypedef\s+([\w\s*]+?)\b{name}\s*;", self._text):
                return self._ctype(alias[1])
        raise _unverifiable(f"the type `{' '.join(words)}`")


class Functions:
    """This offers a library's functions as attributes, with the types that its headers declare."""

    def __init__(self, library: str, headers: Headers) -> None:
        try:
            self._library = ctypes.CDLL(library)
        except OSError as error:
            needs_driver = "libcuda.so" in str(error)
            fix = "install the NVIDIA driver, or use a CPU engine" if needs_driver else "rebuild llama.cpp here"
            raise QuantmillError(f"engine: cannot load {error}; {fix}") from error
        self._headers = headers

    def __getattr__(self, name: str) -> Any:
        try:
            function = getattr(self._library, name)
        except AttributeError as error:
            raise QuantmillError(f"engine: this libllama lacks {name}; use another version of llama.cpp") from error
        function.restype, function.argtypes = self._headers.prototype(name)
        setattr(self, name, function)
        return function
