"""This times a calibration and its files on random blocks of a model's true width, and holds the plan against the peak.

python -m benchmarks.blocks EXAMPLE.yaml [--layers 2] [--experts N] [--windows 128] [--match TYPE...]

The shape is the `config` of the example's model, with a small vocabulary. Without a GPU, the stand-in counts the bytes
of the tensors that a GPU would hold, and the times mean nothing.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from quantmill.calibration import stages
from quantmill.calibration.memory import calibration_footprint
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.config import config_file
from quantmill.config.expansion import Target
from quantmill.corpus.windows import held_out
from quantmill.methods.gguf_layout import GgufLayout
from quantmill.methods.tuned import budget, costs
from quantmill.methods.tuned.allocation import allocate
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model import shapes
from quantmill.runtimes.llamacpp import converter
from support import convert_all, strict_device, tiny
from support.project import engine_for


@contextmanager
def measured(step: str, planned_bytes: int) -> Iterator[None]:
    """Print the time of a step, and the most memory that it took on the device."""
    if real := torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with nullcontext() if real else strict_device.attached() as usage:
        yield
    tensor_bytes = usage.peak_bytes if usage else torch.cuda.max_memory_allocated()
    reserved = f", reserved {torch.cuda.max_memory_reserved() / 1e9:.2f} GB" if real else ""
    sizes = f"tensors {tensor_bytes / 1e9:.2f} GB{reserved}, planned {planned_bytes / 1e9:.2f} GB"
    print(f"{step}: {time.perf_counter() - start:.1f} s, {sizes}", flush=True)


def write_blocks(arguments: argparse.Namespace, scratch: Path) -> Path:
    keys = dict(config_file.load([arguments.example]).models[0].config or {})
    keys |= {"num_hidden_layers": arguments.layers, "vocab_size": 1024, "first_k_dense_replace": 0}
    keys |= {key: arguments.experts for key in ("num_experts", "n_routed_experts") if arguments.experts and key in keys}
    keys.pop("quantization_config", None)
    (words := scratch / "words").mkdir()
    kind, tokenizer = keys.pop("model_type"), tiny.sentencepiece_tokenizer(words)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return tiny.model(scratch / "model", tokenizer, kind, initializer_range=0.02, **keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", type=Path)
    for name, default in {"layers": 2, "experts": None, "windows": 128, "length": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--match", nargs="+", default=[], help="stock types that tuned files match")
    parser.add_argument("--engine", help="a build of llama.cpp, in place of the default engine")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, engine = write_blocks(arguments, Path(scratch)), engine_for(path=arguments.engine)
        options = converter.prediction_options(engine, source)
        reference = convert_all.convert(str(engine.layout.converter), source, *options)
        folder = Path(scratch, "statistics")
        text = ModelAndText(source, torch.randint(1024, (arguments.windows, arguments.length)).tolist())
        known, length = shapes.from_config(source / "config.json"), arguments.length
        assert known
        print(f"A block has {known.blocks[0].parameters / 1e6:.0f}M weights.")
        held_out_tokens = len(held_out(arguments.windows, length)) * length
        footprint = calibration_footprint(known, held_out_tokens, length)
        walk_bytes = footprint.peak_bytes(min(footprint.arrange(10**12, None, gpu=True).windows, arguments.windows))
        with measured("Calibration", walk_bytes):
            found = stages.prepare(GgufLayout.read(engine, text.model(), reference), None, text.windows, folder)
            found.run()

        for kind in arguments.match:
            statistics, target = Statistics.load(folder), budget.resolve(engine, reference, Target(match=kind), ())
            writer = GgufWriter(engine, reference, statistics, allocate(target, statistics, fold=False))
            with measured(kind, costs.rounding_peak_bytes(known, None, gpu=True)):
                writer.write(Path(scratch, "tuned.gguf"))


if __name__ == "__main__":
    main()
