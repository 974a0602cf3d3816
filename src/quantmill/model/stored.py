"""These classes describe the tensors of a GGUF file: their types, and where they lie."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from quantmill.errors import QuantmillError

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"

_ALIGNMENT = 32  # This is GGUF's default, which converters keep.


def padded(size_bytes: int) -> int:
    """Return the bytes that a tensor of this size takes up in the file, with its padding."""
    return size_bytes + -size_bytes % _ALIGNMENT


class TensorType(NamedTuple):
    number: int
    block: int  # A block holds this many weights.
    block_bytes: int

    def bytes_for(self, elements: int) -> int:
        return elements // self.block * self.block_bytes


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    kind: str
    matrices: int  # A tensor of experts has one for each, and any other has one.
    rows: int
    columns: int
    offset: int
    size_bytes: int

    @property
    def elements(self) -> int:
        return self.matrices * self.rows * self.columns

    @property
    def row_bytes(self) -> int:
        return self.size_bytes // (self.matrices * self.rows)

    def read_bytes(self, first_row: int, rows: int) -> bytearray:
        """Return the stored bytes of some rows, which are counted through all of the tensor's matrices."""
        data = bytearray(rows * self.row_bytes)
        with self.path.open("rb") as file:
            file.seek(self.offset + first_row * self.row_bytes)
            if file.readinto(data) != len(data):
                raise QuantmillError(f"{self.path} is cut short in {self.name}; delete it and run again")
        return data
