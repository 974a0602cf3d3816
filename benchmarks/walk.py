"""This measures the time and peak memory of calibrating and rounding a random model, by its depth and device.

python -m benchmarks.walk [--device cuda cpu] [--hidden 4096] [--layers 32] [--windows 128] [--max-memory BYTES]

It needs only torch and transformers. The default shape is that of an 8B Llama. Each of six files has one type
throughout.
"""

import argparse
import json
import multiprocessing
import re
import struct
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.streaming import peak_bytes, write_model
from quantmill.calibration.stages import prepare
from quantmill.calibration.store import Statistics
from quantmill.methods.gguf_layout import GgufLayout
from quantmill.methods.tuned.rounding import TensorRounder
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import StreamedModel
from quantmill.quant.codebooks import GGUF_GRIDS

_BITS = {"IQ2_XS": 2.3125, "IQ3_XXS": 3.0625, "IQ4_XS": 4.25, "Q4_K": 4.5, "Q5_K": 5.5, "Q6_K": 6.5625}
_NAMES = {
    r"model\.layers": "blk",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"model\.embed_tokens": "token_embd",
    "lm_head": "output",
}


class Figures(NamedTuple):
    walk_seconds: float
    rounding_seconds: float
    walk_peak_bytes: int
    peak_bytes: int
    predicted_kld: float  # This is for a file with Q4_K throughout.


def matrices(folder: Path) -> list[StoredTensor]:
    """Describe the matrices in the model's shards under GGUF names, so that they stand in for a reference GGUF."""
    found = []
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:  # model.folder reads these too, but needs more than torch.
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
        for name, entry in header.items():
            if len(entry.get("shape", ())) == 2:
                for pattern, replacement in _NAMES.items():
                    name = re.sub(pattern, replacement, name)
                start, stop = entry["data_offsets"]
                found.append(StoredTensor(path, name, "BF16", 1, *entry["shape"], 8 + length + start, stop - start))
    return found


def measure(folder: Path, device: str, arguments: argparse.Namespace) -> Figures:
    """Calibrate and round the model. Call this in a fresh process, whose peak memory it reports."""
    tensors, work = matrices(folder), folder / device
    names = {tensor.name for tensor in tensors}
    shape, generator = (arguments.windows, arguments.length), torch.Generator().manual_seed(0)
    windows = torch.randint(arguments.vocabulary, shape, generator=generator).tolist()
    start = time.perf_counter()
    model = StreamedModel(folder, device=device, exact=False)
    prepare(GgufLayout(model, tensors, names), None, windows, work, arguments.max_memory).run()
    middle, walk_bytes, statistics = time.perf_counter(), peak_bytes(device), Statistics.load(work)
    for kind, bits in _BITS.items():
        (output := folder / "tuned").write_bytes(b"")
        targets, offset = [], 0
        for tensor in tensors:
            size_bytes = int(tensor.elements * bits / 8)
            targets.append(replace(tensor, path=output, kind=kind, offset=offset, size_bytes=size_bytes))
            offset += size_bytes
        TensorRounder(statistics, GGUF_GRIDS, names, {}, device, arguments.max_memory).write(tensors, targets)
    predicted = sum(min(found.losses["Q4_K"]) for found in statistics.tensors.values())
    return Figures(middle - start, time.perf_counter() - middle, walk_bytes, peak_bytes(device), predicted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", default=["cpu"], choices=["cpu", "cuda"])
    parser.add_argument("--layers", type=int, nargs="+", default=[32])
    for name, default in {
        "hidden": 4096,
        "vocabulary": 128256,
        "windows": 128,
        "length": 512,
        "max-memory": None,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    first = None
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as scratch:
            write_model(Path(scratch), arguments.hidden, layers, arguments.vocabulary)
            for device in arguments.device:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    found = pool.submit(measure, Path(scratch), device, arguments).result()
                first = first or found
                ratios = [ours / theirs for ours, theirs in zip(found, first, strict=True)]
                print(
                    f"{device:4} {layers:3} layers: walk {found.walk_seconds:.1f} s ({ratios[0]:.2f} times the first), "
                    f"six sizes {found.rounding_seconds:.1f} s ({ratios[1]:.2f}), "
                    f"peak of the walk {found.walk_peak_bytes / 1e9:.2f} GB ({ratios[2]:.2f}), "
                    f"of both {found.peak_bytes / 1e9:.2f} GB ({ratios[3]:.2f}), "
                    f"predicted KLD {found.predicted_kld:.4g} ({ratios[4]:.3f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
