"""Version 1 of `tuned` rounds to the IQ1, IQ2 and IQ3 types with ggml's own encoder, on the CPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.config.gguf_types import CODEBOOK_TYPES
from quantmill.quant.grids import Grid, Rounded
from quantmill.runtimes.llamacpp import tables
from quantmill.runtimes.llamacpp.library import Library


@dataclass(frozen=True)
class EncoderGrid:
    library: Library
    number: int
    step: int
    threads: int
    slow: bool = True

    def units(self, weights: Tensor) -> Tensor:
        matrices, columns, rows = weights.shape
        return weights.new_empty(matrices, columns // self.step, 0, rows)

    def round(self, weights: Tensor, importance: Tensor, units: Tensor) -> Rounded:
        matrices, _, rows = weights.shape
        values, costs = _bytes(weights.mT), _bytes(importance / importance.mean(1, keepdim=True))
        packed = self.library.call("encode_rows", self.number, values, costs, self.step, self.threads)
        decoded = self.library.call("decode_rows", self.number, packed)
        values_back, stored = (
            torch.frombuffer(bytearray(data), dtype=dtype).view(matrices, rows, -1).to(weights.device).mT
            for data, dtype in ((decoded, torch.float32), (packed, torch.uint8))
        )
        return Rounded(values_back, (stored,))

    def pack(self, parts: tuple[Tensor, ...]) -> Tensor:
        return parts[0].permute(0, 3, 1, 2).flatten(2)


def grids(library: Library, threads: int) -> dict[str, Grid]:
    types = tables.types(library)
    return {name: EncoderGrid(library, types[name].number, types[name].block, threads) for name in CODEBOOK_TYPES}


def _bytes(values: Tensor) -> bytes:
    return values.contiguous().cpu().numpy().tobytes()
