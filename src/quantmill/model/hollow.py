"""A hollow reference is a sparse GGUF, with holes for the experts of all blocks but the first that has any.

Those experts are read from the source, so a large model needs no second copy on disk. The block that is whole shows
what the converter makes of them.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from quantmill.errors import QuantmillError
from quantmill.formats.gguf_header import Header
from quantmill.model import folder
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.stored import StoredTensor
from quantmill.model.values import FLOATS

_KEY = re.compile(r"(?!(?:model\.)?mtp\.)(.*\blayers\.)(\d+)(\..*\bexperts\.)(\d+)(\.\w+\.weight)")
_TENSOR = re.compile(r"blk\.(\d+)\.(ffn_\w+_exps\.weight)")
_FIX = "set `hollow: false` on the model"


class _Key(NamedTuple):
    """These are the parts of the name under which a checkpoint stores one expert's matrix."""

    prefix: str
    block: int
    path: str
    expert: int
    matrix: str

    def __str__(self) -> str:
        return "".join(map(str, self))


@dataclass(frozen=True)
class SourceTensor(StoredTensor):
    """This tensor lies in a hole, and reads its matrices from the source."""

    read_matrix: Callable[[int], bytes]

    def read_bytes(self, first_row: int, rows: int) -> bytearray:
        data, matrix_bytes = bytearray(), self.rows * self.row_bytes
        start, stop = first_row * self.row_bytes, (first_row + rows) * self.row_bytes
        for matrix in range(start // matrix_bytes, -(-stop // matrix_bytes)):
            own_start = matrix * matrix_bytes
            data += memoryview(self.read_matrix(matrix))[max(start - own_start, 0) : stop - own_start]
        return data


class Holes:
    """This knows which of a checkpoint's tensors a hollow reference lacks."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        depth = folder.text_config(folder.read_json(checkpoint.folder / "config.json"))["num_hidden_layers"]
        matches = filter(None, map(_KEY.fullmatch, checkpoint.keys))
        keys = [_Key(found[1], int(found[2]), found[3], int(found[4]), found[5]) for found in matches]
        if not keys:
            raise QuantmillError(f"hollow: the source does not store each expert's matrices on their own; {_FIX}")
        self._checkpoint, self._whole = checkpoint, min(key.block for key in keys)
        self._first_keys = [key for key in keys if key.block == self._whole and key.expert == 0]
        self._keys = [key for key in keys if self._whole < key.block < depth]  # A prediction layer stays whole.
        self._blocks = sorted({key.block for key in self._keys})
        self._read = lru_cache(1)(self._bytes)  # Rows are often asked for a few at a time.

    def without(self) -> Checkpoint:
        """Return the checkpoint that the converter is given."""
        missing = set(map(str, self._keys))
        return self._checkpoint.renamed({key: key for key in self._checkpoint.keys if key not in missing})

    def as_zeros(self) -> Checkpoint:
        """Return the checkpoint with the values that llama.cpp finds in the hollow file."""
        zeros = {key.matrix: torch.zeros_like(self._checkpoint.read(str(key))) for key in self._first_keys}
        return self._checkpoint.replaced({str(key): zeros[key.matrix] for key in self._keys})

    def added_to(self, header: Header, tensors: Sequence[StoredTensor]) -> tuple[Header, int]:
        """Add the missing tensors after those that the converter wrote. Return the header and the size of all data."""
        entries, offset = list(header.tensors), sum(header.padded(tensor.size_bytes) for tensor in tensors)
        twins = self._twins(tensors)
        for block in self._blocks:
            for entry, tensor in zip(header.tensors, tensors, strict=True):
                if tensor.name in twins:
                    entries.append(entry._replace(name=f"blk.{block}.{entry.name.split('.', 2)[2]}", offset=offset))
                    offset += header.padded(tensor.size_bytes)
        # The converter has counted the weights for this label without the missing ones.
        return replace(header, tensors=entries).with_values({"general.size_label": None}), offset

    def filled(self, tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
        """Return the tensors of the hollow file, with those in its holes reading from the source."""
        twins = self._twins(tensors)

        def fill(tensor: StoredTensor) -> StoredTensor:
            found = _TENSOR.fullmatch(tensor.name)
            if not found or int(found[1]) not in self._blocks:
                return tensor
            key = twins[f"blk.{self._whole}.{found[2]}"]._replace(block=int(found[1]))
            return SourceTensor(**vars(tensor), read_matrix=partial(self._read, key, tensor.kind))

        return [fill(tensor) for tensor in tensors]

    def _twins(self, tensors: Sequence[StoredTensor]) -> dict[str, _Key]:
        """Find each tensor of the whole block's experts in the checkpoint, by its first and its last matrix."""

        def holds(key: _Key, tensor: StoredTensor) -> bool:
            ends = ((at, tensor.read_bytes(at * tensor.rows, tensor.rows)) for at in (0, tensor.matrices - 1))
            return tensor.kind in FLOATS and all(self._bytes(key, tensor.kind, at) == data for at, data in ends)

        own = [t for t in tensors if (found := _TENSOR.fullmatch(t.name)) and int(found[1]) == self._whole]
        twins = {tensor.name: key for tensor in own for key in self._first_keys if holds(key, tensor)}
        if len(twins) != len(own) or sorted(twins.values()) != sorted(self._first_keys):
            raise QuantmillError(f"hollow: the converter does not copy this model's experts as they are; {_FIX}")
        return twins

    def _bytes(self, key: _Key, kind: str, expert: int) -> bytes:
        name = str(key._replace(expert=expert))
        try:
            values = self._checkpoint.read(name)
        except KeyError as error:
            raise QuantmillError(f"the weights lack {name}; download them again") from error
        if not values.sum(dtype=torch.float32).isfinite():
            raise QuantmillError(f"{name} holds NaN or infinite values; check the weights, or name a sound copy")
        return values.to(FLOATS[kind]).contiguous().view(torch.uint8).numpy().tobytes()
