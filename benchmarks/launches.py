"""This counts the launches and the FLOPs of rounding a model on a GPU by the tuned method.

python -m benchmarks.launches [--types Q4_K IQ3_XXS]

It needs only torch, and runs on its meta device, which has shapes and no values. An operation that computes something
counts as one launch. The embeddings and the head are left out, and so is reading the weights.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from quantmill.methods.tuned.measuring import BANDS
from quantmill.methods.tuned.memory import BATCH_BYTES, compensates_rows, piece_bytes
from quantmill.quant import precision, solver
from quantmill.quant.codebooks import GGUF_GRIDS
from quantmill.quant.factor import Factor
from quantmill.quant.grids import STEP, Grid, Rounded
from quantmill.quant.replay import Replayer
from quantmill.quant.sensitivity import band_height
from quantmill.quant.wavefront import Wavefront

# Each model has a number of blocks, and in each block some matrices with these rows and columns.
MODELS = {
    "Llama-3.1-8B": (
        32,
        {
            "attn_q_o": (2, 4096, 4096),
            "attn_k_v": (2, 1024, 4096),
            "ffn_up_gate": (2, 14336, 4096),
            "ffn_down": (1, 4096, 14336),
        },
    ),
    "Qwen3-30B-A3B": (
        48,
        {
            "attn_q": (1, 4096, 2048),
            "attn_k_v": (2, 512, 2048),
            "attn_o": (1, 2048, 4096),
            "ffn_up_gate": (256, 768, 2048),
            "ffn_down": (128, 2048, 768),
        },
    ),
}
_META = torch.device("meta")
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "baddbmm_": 1}


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, operation: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        self.counts["launches"] += not (operation.is_view or "empty" in name or name == "_unsafe_view")
        if name in _PRODUCTS:
            left, right = arguments[_PRODUCTS[name] :][:2]
            self.counts[str(left.dtype)] += 2 * left.numel() * right.shape[-1]
        return operation(*arguments, **keywords or {})


@dataclass
class Remembered:
    """This stands for a grid, and rounds each shape only once, because operations on the meta device are slow."""

    grid: Grid
    counts: Counter[str]
    seen: dict[torch.Size, tuple[Rounded, Counter[str]]] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.grid, name)

    def round(self, weights: Tensor, importance: Tensor, units: Tensor) -> Rounded:
        if weights.shape in self.seen:
            self.counts += self.seen[weights.shape][1]
        else:
            before = self.counts.copy()
            self.seen[weights.shape] = self.grid.round(weights, importance, units), self.counts - before
        return self.seen[weights.shape][0]


class Graphs(Replayer):
    """This counts the launches that CUDA graphs save. A replay costs one, and one to copy each of its inputs."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts

    def run(self, name: Any, function: Any, inputs: Any) -> list[Tensor]:
        before, outputs = self._counts["launches"], function(*inputs)
        self._counts["in graphs"] += self._counts["launches"] - before - len(inputs) - 1
        return outputs


def factor(matrices: int, size: int, step: int) -> Factor:
    entries = sum(min(step, size - start) * min(start + step, size) for start in range(0, size, step))
    values, strips = torch.empty(matrices, size, device=_META), torch.empty(matrices, entries, device=_META).bfloat16()
    return Factor(step, values.long(), strips, values, values)


def count(model: str, grid: Grid) -> Counter[str]:
    (blocks, matrices), total = MODELS[model], Counter[str]()
    solver.plain(torch.empty(1, 1, 256, device=_META), grid, torch.empty(1, 256, device=_META))  # This builds tables.
    for name, (alike, rows, columns) in matrices.items():
        band = band_height(rows, BANDS) if compensates_rows(f"blk.0.{name}", rows, 16384) else None
        fitting = BATCH_BYTES["gpu"] // piece_bytes(rows, columns, banded=bool(band))
        batch = min(fitting, alike, 2 * solver.rows_at_once(_META) // (band or rows))
        inputs, outputs = factor(batch, columns, STEP), factor(batch, rows, band) if band else None
        with Counting() as counting:
            rounder = Wavefront(inputs, Graphs(counting.counts))
            rounder.solve(torch.empty(batch, rows, columns, device=_META), Remembered(grid, counting.counts), outputs)
        batches = blocks * -(-alike // batch)
        total += {
            key: value * (alike * blocks / batch if "torch" in key else batches)
            for key, value in counting.counts.items()
        }
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=["Q4_K", "IQ3_XXS"], choices=GGUF_GRIDS)
    kinds = parser.parse_args().types
    precision._has_bfloat16 = lambda device: True
    for model in MODELS:
        for kind in kinds:
            found = count(model, GGUF_GRIDS[kind])
            print(
                f"{model} at {kind}: {found['launches'] / 1e6:.2f}M kernels, "
                f"{(found['launches'] - found['in graphs']) / 1e6:.2f}M launches by the host, TFLOP: "
                f"{found['torch.float32'] / 1e12:.1f} in float32 and {found['torch.bfloat16'] / 1e12:.1f} in bfloat16",
                flush=True,
            )


if __name__ == "__main__":
    main()
