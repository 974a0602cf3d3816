"""This counts what a GPU must do to calibrate and round paged experts of a model's true width.

python -m benchmarks.experts CONFIG_JSON [--gpu "RTX 4090"] [--experts 8] [--type Q4_K]

A few random experts run on the strict device, each with as many tokens in a batch as in the whole model. The seconds
are no measurement. They add up the counts at assumed rates, as if nothing overlapped. It takes 8 GB for DeepSeek-V3.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from quantmill.calibration import block_statistics, memory, stages
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.calibration.walk import CalibrationWalk
from quantmill.config import hardware
from quantmill.methods.gguf_layout import GgufLayout
from quantmill.methods.tuned.rounding import TensorRounder
from quantmill.model import experts
from quantmill.quant.codebooks import GGUF_GRIDS
from quantmill.runtimes.llamacpp import gguf_files
from support import convert_all, strict_device, tiny
from support.project import engine_for

COUNTS = ("16-bit FLOPs", "32-bit FLOPs", "bytes touched", "bytes moved", "launches", "syncs")
BATCH_TOKENS = 4096  # A batch with gradients has this many in the whole model.


def counts(usage: strict_device.Usage) -> Any:
    halves = usage.products[torch.bfloat16]
    return np.array([halves, usage.flops - halves, usage.touched_bytes, usage.moved_bytes, usage.launches, usage.syncs])


def rates(gpu: hardware.Device) -> Any:
    """Return how many of each count the GPU is assumed to do in a second."""
    return np.array([gpu.tflops * 1e12 / 4, gpu.tflops * 1e12 / 8, 0.6e9 * gpu.bandwidth_gbs, 1e10, 1e5, 5e4])


def measure(source: Path, length: int, kind: str) -> dict[str, Any]:
    """Return the counts of each stage, for one batch with gradients and one without."""
    engine, found = engine_for(), {}
    reference = convert_all.convert(str(engine.layout.converter), source)
    windows = torch.randint(1024, (5, length)).tolist()

    def counted(stage: str, function: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: Any, **keywords: Any) -> None:
            before = counts(usage)
            function(*arguments, **keywords)
            found[stage] = counts(usage) - before

        return run

    with (
        strict_device.attached() as usage,
        mock.patch.object(memory.Footprint, "fit", lambda *_: 1),
        mock.patch.object(block_statistics, "compensates_rows", lambda name, *_: "down_exps" in name),
        mock.patch.object(CalibrationWalk, "forward", counted("both batches forwards", CalibrationWalk.forward)),
        mock.patch.object(CalibrationWalk, "backward", counted("one batch backwards", CalibrationWalk.backward)),
    ):
        model, folder = ModelAndText(source, windows).model(), source / "statistics"
        model.paged = True
        stages.prepare(GgufLayout.read(engine, model, reference), None, windows, folder).run()
        found["the rest of calibration"] = counts(usage) - sum(found.values())
        sources = [tensor for tensor in gguf_files.tensors(engine, reference) if "_exps" in tensor.name]
        (output := source / "rounded").touch()
        size_bytes = engine.tensor_types[kind].bytes_for(sources[0].elements)
        targets = [replace(tensor, path=output, kind=kind, offset=0, size_bytes=size_bytes) for tensor in sources]
        names, statistics = {tensor.name for tensor in sources}, Statistics.load(folder)
        name = next(name for name in names if "down" in name)
        print(f"The rows of {name} make up for each other: {bool(statistics.tensors[name].band)}")
        rounder = TensorRounder(statistics, GGUF_GRIDS, names, {}, strict_device.NAME)
        counted(f"rounding to {kind}", rounder.write)(sources, targets, quiet=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--gpu", default="RTX 4090")
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--type", default="Q4_K")
    arguments = parser.parse_args()
    config, gpu = json.loads(arguments.config.read_text()), hardware.find(arguments.gpu, hardware.table())
    keys = {key: config[key] for key in ("hidden_size", "moe_intermediate_size")}
    keys |= {"num_experts": arguments.experts, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    length = BATCH_TOKENS * config["num_experts_per_tok"] * arguments.experts // experts.count(config)
    with tempfile.TemporaryDirectory() as scratch:
        (words := Path(scratch, "words")).mkdir()
        tokenizer = tiny.sentencepiece_tokenizer(words)
        source = tiny.model(Path(scratch, "model"), tokenizer, "qwen3_moe", initializer_range=0.02, **keys)
        found = measure(source, length, arguments.type)
    weights = 3 * arguments.experts * config["hidden_size"] * config["moe_intermediate_size"]
    print(f"For each of {weights:,} weights, with the nanoseconds on an {gpu.name} in brackets:")
    for stage, own in found.items():
        times = 1e9 * own / weights / rates(gpu)
        parts = (
            f"{count / weights:.3g} {name} ({time:.3f})" for name, count, time in zip(COUNTS, own, times, strict=True)
        )
        print(f"{stage}: {times.sum():.2f} ns from {', '.join(parts)}")


if __name__ == "__main__":
    main()
