"""This compares NVFP4 and MXFP4 variants with llm-compressor's, by their KLD from the source.

python -m benchmarks.formats MODEL --data DIR --work DIR [--llmcompressor PYTHON [--gptq]] [--only NAME ...]

Each file is made with quantized activations, and is scored with them and without, as its weights are the same either
way. What `--work` holds is not made or scored again.
"""

import argparse
import json
import subprocess
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.checkpoints import PEERS, log_probs
from benchmarks.texts import public
from quantmill import loader
from support.checkpoints import builder_for, calibrate, quantize

ENTRIES = {name: {"method": name, "activations": True} for name in ("nvfp4", "mxfp4")}


def windows_of(args: argparse.Namespace, text: str, count: int) -> list[list[int]]:
    tokens = AutoTokenizer.from_pretrained(args.model)(text[: 8 * count * args.length]).input_ids
    return [tokens[first : first + args.length] for first in range(0, count * args.length, args.length)]


def make(args: argparse.Namespace, name: str, windows: list[list[int]]) -> None:
    statistics = calibrate(args.model, args.work / "statistics", windows)
    quantize(builder_for(args.model, ENTRIES[name], None, windows, windows[0][:32], statistics), args.work / name)


def expected(args: argparse.Namespace) -> list[tuple[list[int], torch.Tensor]]:
    """Return the windows to score, each with the source's log-probabilities."""
    if not (stored := args.work / "expected.pt").exists():
        windows = [window for text in public(args.data).values() for window in windows_of(args, text, args.scored)]
        source = loader.load(args.model, dtype="float32")
        torch.save([(window, log_probs(source, window)) for window in windows], stored)
    return list(torch.load(stored))


def score(folder: Path, wanted: list[tuple[list[int], torch.Tensor]]) -> dict[str, Any]:
    module, found = loader.load(folder, dtype="float32"), {}
    for name, enabled in {"with activations": True, "weights only": False}.items():
        for layer in module.modules():
            layer.quantization_enabled = enabled
        klds = [(p.exp() * (p - log_probs(module, window))).sum(1) for window, p in wanted]
        found[name] = round(float(torch.cat(klds).mean()), 4)
    return found | {"bytes": sum(path.stat().st_size for path in folder.glob("*.safetensors"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "--data", "--work"):
        parser.add_argument(name, type=Path, **({"required": True} if name[0] == "-" else {}))
    parser.add_argument("--llmcompressor", metavar="PYTHON")
    parser.add_argument("--gptq", action="store_true", help="have llm-compressor round with its GPTQ")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--length", type=int, default=512, help="the tokens of a window")
    parser.add_argument("--windows", type=int, default=32, help="calibrate on this many")
    parser.add_argument("--scored", type=int, default=3, help="score this many windows of each text")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    windows = windows_of(args, (args.data / "text/calibration-c4.txt").read_text(), args.windows)
    (calibration := args.work / "calibration.json").write_text(json.dumps(windows))
    makers, wanted = {name: partial(make, args, name, windows) for name in ENTRIES}, cache(partial(expected, args))
    if args.llmcompressor:
        peer = args.work / ("llm-compressor" + "-gptq" * args.gptq)
        command = [args.llmcompressor, PEERS, "floats", args.model, peer, "--windows", calibration]
        run = partial(subprocess.run, command + ["--gptq"] * args.gptq, check=True)
        makers |= dict.fromkeys((f"{peer.name}-nvfp4", f"{peer.name}-mxfp4"), run)
    for name in args.only or makers:
        if not (args.work / name / "config.json").exists():
            makers[name]()
        if not (figures := args.work / f"{name}.json").exists():
            figures.write_text(json.dumps(score(args.work / name, wanted())))
        print(name, figures.read_text(), flush=True)


if __name__ == "__main__":
    main()
