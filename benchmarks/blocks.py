"""This holds the GPU memory that a plan gives a calibration against its peak, on random blocks of a model's true width.

python -m benchmarks.blocks EXAMPLE.yaml [--layers 2] [--experts N] [--windows 16] [--length 512] [--uncopied]

The shape is the `config` of the example's model, with a small vocabulary. Without a GPU, the stand-in counts the bytes
of the tensors that a GPU would hold.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch

from quantmill.config import reading
from quantmill.methods.tuned import making, memory
from quantmill.model import shapes
from support import convert_all, strict_device, tiny
from support.project import engine_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", type=Path)
    for name, default in {"layers": 2, "experts": None, "windows": 16, "length": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--uncopied", action="store_true", help="treat the experts as those of the largest blocks")
    arguments = parser.parse_args()
    if arguments.uncopied:
        shapes.MOST_COPIED = 0
    keys = dict(reading.load([arguments.example]).models[0].config or {})
    keys |= {"num_hidden_layers": arguments.layers, "vocab_size": 1024, "first_k_dense_replace": 0}
    keys |= {key: arguments.experts for key in ("num_experts", "n_routed_experts") if arguments.experts and key in keys}
    keys.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as scratch:
        (words := Path(scratch, "words")).mkdir()
        kind = keys.pop("model_type")
        source = tiny.model(
            Path(scratch, "model"), tiny.sentencepiece_tokenizer(words), kind, initializer_range=0.02, **keys
        )
        engine = engine_for()
        reference = convert_all.convert(str(engine.layout.converter), source)
        text = making.Source(source, torch.randint(keys["vocab_size"], (arguments.windows, arguments.length)).tolist())
        with (
            nullcontext() if torch.cuda.is_available() else strict_device.attached() as usage,
            making.calibration(engine, text, reference, Path(scratch, "statistics")) as found,
        ):
            found.run()
        known = shapes.from_config(source / "config.json")
    assert known
    footprint = memory.calibration_footprint(known, found.held_out_tokens, arguments.length, eager=known.eager)
    planned_bytes = footprint.peak_bytes(min(footprint.batch_windows("gpu", None), arguments.windows))
    peak_bytes = usage.peak_bytes if usage else torch.cuda.max_memory_allocated()
    print(
        f"blocks of {known.blocks[0].parameters / 1e6:.0f}M weights on {found.summary['device']}: "
        f"peak {peak_bytes / 1e9:.2f} GB, "
        f"planned {planned_bytes / 1e9:.2f} GB ({planned_bytes / peak_bytes:.2f} times that)"
    )


if __name__ == "__main__":
    main()
