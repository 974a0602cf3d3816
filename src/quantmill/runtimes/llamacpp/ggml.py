"""The worker process answers these requests about tensors and GGUF files without loading a model."""

import ctypes
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from quantmill.runtimes.llamacpp.c_headers import Headers

_SHAPE_OFFSET = 16  # In a ggml_tensor, the shape comes after the type and the buffer.
_VALUE_TYPES: dict[str, Any] = {"BOOL": ctypes.c_bool, "FLOAT32": ctypes.c_float, "FLOAT64": ctypes.c_double}
_VALUE_TYPES |= {f"{u}INT{n}": getattr(ctypes, f"c_{u.lower()}int{n}") for u in ("", "U") for n in (8, 16, 32, 64)}


class Ggml:
    c: Any
    headers: Headers

    def types(self) -> dict[str, tuple[int, int, int]]:
        """Return each tensor type's number in ggml, and the weights and the bytes in one of its blocks."""
        numbers = [kind for kind in range(self.headers.constant("GGML_TYPE_COUNT")) if self.c.ggml_blck_size(kind)]
        return {self._name(kind): (kind, self.c.ggml_blck_size(kind), self.c.ggml_type_size(kind)) for kind in numbers}

    def tensors(self, path: str) -> list[tuple[str, str, int, int, int, int, int]]:
        """Return each tensor's name, type, matrices, rows, columns, offset in the file and size in bytes."""
        found = []
        with self._open(path) as (file, shapes):
            for index in range(self.c.gguf_get_n_tensors(file)):
                name = self.c.gguf_get_tensor_name(file, index)
                tensor = self.c.ggml_get_tensor(shapes, name)
                columns, rows, *more = shape = list((ctypes.c_int64 * 4).from_address(tensor + _SHAPE_OFFSET))
                if math.prod(shape) != self.c.ggml_nelements(tensor):
                    raise RuntimeError("lays its tensors out in an unknown way")
                kind = self._name(self.c.gguf_get_tensor_type(file, index))
                offset = self.c.gguf_get_data_offset(file) + self.c.gguf_get_tensor_offset(file, index)
                found.append((name.decode(), kind, math.prod(more), rows, columns, offset, self.c.ggml_nbytes(tensor)))
        return found

    def metadata(self, path: str) -> dict[str, Any]:
        """Return a GGUF's metadata, without the tokenizer, lists of strings, and numbers that JSON cannot hold."""
        found: dict[str, Any] = {}
        kinds = {self.headers.constant(f"GGUF_TYPE_{name}"): kind for name, kind in _VALUE_TYPES.items()}
        with self._open(path) as (file, _):
            for index in range(self.c.gguf_get_n_kv(file)):
                key, kind = self.c.gguf_get_key(file, index).decode(), self.c.gguf_get_kv_type(file, index)
                if key.startswith("tokenizer."):
                    continue
                if kind in kinds:
                    found[key] = kinds[kind].from_address(self.c.gguf_get_val_data(file, index)).value
                elif kind == self.headers.constant("GGUF_TYPE_STRING"):
                    found[key] = self.c.gguf_get_val_str(file, index).decode(errors="replace")
                elif (item := kinds.get(self.c.gguf_get_arr_type(file, index))) and (
                    count := self.c.gguf_get_arr_n(file, index)
                ):
                    found[key] = list((item * count).from_address(self.c.gguf_get_arr_data(file, index)))
        return {key: value for key, value in found.items() if _is_finite(value)}

    def write_header(self, source: str, target: str, kinds: dict[str, int], file_type: str, marks: list[str]) -> None:
        """Write the header of `source` with other tensor types, and with the keys in `marks` set to true."""
        with self._open(source) as (file, _):
            for name, kind in kinds.items():
                self.c.gguf_set_tensor_type(file, name.encode(), kind)
            for key in marks:
                self.c.gguf_set_val_bool(file, key.encode(), True)
            self.c.gguf_set_val_u32(file, b"general.file_type", self.headers.constant(f"LLAMA_FTYPE_{file_type}"))
            if not self.c.gguf_write_to_file(file, target.encode(), True):
                raise RuntimeError("cannot write the file")

    def keys(self, path: str) -> list[str]:
        with self._open(path) as (file, _):
            return [self.c.gguf_get_key(file, index).decode() for index in range(self.c.gguf_get_n_kv(file))]

    def write_joined_header(
        self, shards: list[str], target: str, values: Mapping[str, int | str], dropped: list[str]
    ) -> None:
        """Write one header with the first shard's metadata, changed as given, and the tensors of all the shards."""
        joined = self.c.gguf_init_empty()
        for shard in shards:
            with self._open(shard) as (file, shapes):
                if shard == shards[0]:
                    self.c.gguf_set_kv(joined, file)
                for index in range(self.c.gguf_get_n_tensors(file)):
                    self.c.gguf_add_tensor(
                        joined, self.c.ggml_get_tensor(shapes, self.c.gguf_get_tensor_name(file, index))
                    )
        for key in dropped:
            self.c.gguf_remove_key(joined, key.encode())
        for key, value in values.items():
            if isinstance(value, str):
                self.c.gguf_set_val_str(joined, key.encode(), value.encode())
            elif isinstance(value, bool):
                self.c.gguf_set_val_bool(joined, key.encode(), value)
            else:
                self.c.gguf_set_val_u32(joined, key.encode(), value)
        written = self.c.gguf_write_to_file(joined, target.encode(), True)
        self.c.gguf_free(joined)
        if not written:
            raise RuntimeError("cannot write the file")

    def _name(self, kind: int) -> str:
        return str(self.c.ggml_type_name(kind).decode().upper())

    @contextmanager
    def _open(self, path: str) -> Iterator[tuple[int, ctypes.c_void_p]]:
        shapes = ctypes.c_void_p()
        params = self.headers.struct("gguf_init_params")(no_alloc=True, ctx=ctypes.addressof(shapes))
        if not (file := self.c.gguf_init_from_file(path.encode(), params)):
            raise RuntimeError("cannot read the file")
        try:
            yield file, shapes
        finally:
            self.c.gguf_free(file)
            self.c.ggml_free(shapes)


def _is_finite(value: Any) -> bool:
    return isinstance(value, str) or all(map(math.isfinite, value if isinstance(value, list) else [value]))
