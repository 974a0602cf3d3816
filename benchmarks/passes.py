"""This compares the CPU time of tuned files with that of llama.cpp's own tools, on the same tokens.

python -m benchmarks.passes ENGINE_DIR [--layers 2] [--windows 128] [--types Q4_K_M ...]

The model is random, with blocks of SmolLM2-1.7B's width. Its vocabulary is small, so that the blocks take nearly all
the time, as they do at full depth. The start of each job's interpreter is left out for the same reason.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.config.expansion import Target
from quantmill.corpus.windows import Window
from quantmill.methods import stock
from quantmill.methods.gguf_layout import prepare_calibration
from quantmill.methods.tuned import budget
from quantmill.methods.tuned.allocation import allocate
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model import tokenizer
from quantmill.runtimes.llamacpp import tools
from quantmill.runtimes.llamacpp.engine import Engine
from support import tiny
from support.project import request_for

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 32}
TYPES, LENGTH = ["Q4_K_M", "Q6_K", "Q5_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"], 512


@contextmanager
def timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    """Note the CPU time of this process and its children."""
    start = sum(os.times()[:4])
    yield
    seconds[step] = sum(os.times()[:4]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--types", nargs="+", default=TYPES)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    engine, theirs, ours = Engine(request_for(path=arguments.engine), 1), {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        (words := Path(scratch, "words")).mkdir()
        keys = SHAPE | {"num_hidden_layers": arguments.layers, "initializer_range": 0.02}
        source = tiny.model(Path(scratch, "model"), tiny.sentencepiece_tokenizer(words), **keys)
        encoder, count = tokenizer.load(tiny.pinned(source), "random"), arguments.windows
        tokens = np.reshape(encoder.text(tiny.prose(1, 50 * count))[: count * LENGTH], (count, LENGTH)).tolist()
        windows = [Window(source=0, text=encoder.decode(own), tokens=own) for own in tokens]
        matrix, folder, output = (Path(scratch, name) for name in ("imatrix.gguf", "statistics", "made.gguf"))
        with timed(theirs, "convert"):
            reference = tiny.convert(engine, source)
        ours["convert"] = theirs["convert"]
        with timed(theirs, "llama-imatrix"):
            stock.importance_matrix(engine, reference, windows, encoder.bos, matrix)
        with timed(ours, "calibrate"):
            prepare_calibration(engine, ModelAndText(source, tokens), reference, folder).run()
        for number, kind in enumerate(arguments.types, 1):
            with timed(theirs, kind):
                tools.quantize(engine, reference, matrix, kind, output)
            with timed(ours, kind):
                statistics, bounds = Statistics.load(folder), budget.resolve(engine, reference, Target(match=kind), ())
                GgufWriter(engine, reference, statistics, allocate(bounds, statistics, fold=False)).write(output)
            print(f"With {number} sizes: {sum(ours.values()) / sum(theirs.values()):.2f} times llama.cpp's time")
    for name, seconds in {"llama.cpp": theirs, "quantmill": ours}.items():
        print(f"{name}: " + ", ".join(f"{step} {taken:.1f} s" for step, taken in seconds.items()))


if __name__ == "__main__":
    main()
