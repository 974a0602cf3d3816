"""This compares safetensors variants with their source and with other tools, by KLD, size, time, memory and tasks.

python -m benchmarks.checkpoints MODEL --data DIR --work DIR [--llmcompressor PYTHON] [--sinq PYTHON] [--only NAME ...]

Each variant is made by a process of its own, whose time includes its imports. What `--work` holds is not made again.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks import texts
from quantmill import loader
from quantmill.config import config_file, expansion
from quantmill.config.accuracy import Task
from quantmill.methods.safetensors.quantizer import Quantizer
from quantmill.model.streamed import StreamedModel
from support.checkpoints import calibrate, quantize

ENTRIES = [
    {"method": ["int8", "fp8"], "activations": [False, True]},
    {"method": ["gptq", "awq"]},
    {"method": ["rtn", "sinq", "asinq"], "bits": [4, 3], "symmetric": False},
    {"method": "adaptive", "bpw": 8},
]
VARIANTS = {v.name: v for v in expansion.variants(config_file.parse({"models": ["a/b"], "variants": ENTRIES}))}
TASKS = {"arc_easy": ("test", "arc-easy-test.jsonl"), "piqa": ("validation", "piqa-dev.jsonl")}
PEERS = Path(__file__).with_name("peers.py")

# A child starts with its parent's peak, so a small process stands between the two.
_WATCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=2, check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
LENGTH = 512


def make(name: str, source: Path, target: Path, calibration: Path) -> None:
    variant, model, windows = VARIANTS[name], StreamedModel(source), json.loads(calibration.read_text())
    assert variant.scheme
    with tempfile.TemporaryDirectory() as scratch:
        statistics = calibrate(source, Path(scratch, "statistics"), windows, None) if variant.calibration else None
        _, made = quantize(Quantizer(model, variant.scheme, windows[0][:32], statistics, windows), target)
    if made.quantization.predicted_kld:
        print(f"predicted KLD {made.quantization.predicted_kld:.4f}")


def timed(command: list[Any], log: Path) -> dict[str, float]:
    start = time.perf_counter()
    with log.open("w") as errors:
        peak = subprocess.check_output([sys.executable, "-c", _WATCHER, *map(str, command)], stderr=errors)
    return {"seconds": round(time.perf_counter() - start), "peak_gb": round(1024 * int(peak) / 1e9, 2)}


def windows_of(tokenizer: Any, text: str, count: int) -> list[list[int]]:
    tokens = tokenizer(text[: 8 * count * LENGTH]).input_ids
    return [tokens[first : first + LENGTH] for first in range(0, count * LENGTH, LENGTH)]


@torch.no_grad()
def log_probs(module: Any, window: list[int]) -> torch.Tensor:
    return module(torch.tensor([window])).logits[0].float().log_softmax(-1)


def klds(folder: Path, expected: dict[str, list[tuple[list[int], torch.Tensor]]]) -> dict[str, float]:
    module, found = loader.load(folder, dtype="float32"), {}
    for domain, windows in expected.items():
        sums = [(p.exp() * (p - log_probs(module, window))).sum(1) for window, p in windows]
        found[domain] = round(float(torch.cat(sums).mean()), 5)
    return found | {"kld": round(sum(found.values()) / len(found), 5)}


def layer_bytes(folder: Path) -> int:
    """Return the bytes of all that the blocks' linear layers store."""
    tensors = (item for path in folder.glob("*.safetensors") for item in load_file(path).items())
    return sum(tensor.nbytes for key, tensor in tensors if ".layers." in key and "norm" not in key)


def scores(folder: Path, where: Path, limit: int) -> dict[str, float]:
    from quantmill.evaluate.tasks import data, index, task_loader, task_scores
    from quantmill.evaluate.tasks.standalone import Standalone

    model, found = Standalone(str(folder), dtype="float32"), {}
    for name, (split, file) in TASKS.items():
        task = Task(name=name, limit=limit, data={split: str(where / "tasks" / file)})
        definition = index.define(task)
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
            loaded = task_loader.load(task, definition, data.fetching(task, definition, {}, Path(scratch)))
            found[name] = task_scores.run(loaded, model)[0].score
    return found


def commands(args: argparse.Namespace, calibration: Path) -> dict[str, list[Any]]:
    work, shared = args.work, [args.model, "--data", args.data, "--work", args.work]
    found = {name: [sys.executable, "-m", "benchmarks.checkpoints", *shared, "--make", name] for name in VARIANTS}
    group = ["--group", args.group]
    for dtype in ("bfloat16", "float32") if args.llmcompressor else ():  # One is smaller, the other faster.
        made, options = f"llm-compressor-{dtype}", [*group, "--windows", calibration, "--dtype", dtype]
        found[made] = [args.llmcompressor, PEERS, "gptq", args.model, work / made, *options]
    for bits in (4, 3) if args.sinq else ():
        made, loaded = f"upstream-sinq-{bits}bit", f"sinq-{bits}bit-loaded-upstream"
        found[made] = [args.sinq, PEERS, "sinq", args.model, work / made, *group, "--bits", bits]
        found[loaded] = [args.sinq, PEERS, "load", work / f"sinq-{bits}bit", work / loaded]
    return {name: command for name, command in found.items() if not args.only or name in args.only}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "--data", "--work"):
        parser.add_argument(name, type=Path, **({"required": True} if name[0] == "-" else {}))
    parser.add_argument("--llmcompressor")
    parser.add_argument("--sinq")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--group", type=int, default=64, help="for the peers: the size that `auto` gives this model")
    parser.add_argument("--items", type=int, default=0, help="score this many of each task on the source and on int8")
    parser.add_argument("--make", help=argparse.SUPPRESS)
    args = parser.parse_args()
    calibration = args.work / "calibration.json"
    if args.make:
        return make(args.make, args.model, args.work / args.make, calibration)
    args.work.mkdir(parents=True, exist_ok=True)
    tokenizer, source = AutoTokenizer.from_pretrained(args.model), loader.load(args.model, dtype="float32")
    calibration.write_text(json.dumps(windows_of(tokenizer, (args.data / "text/calibration-c4.txt").read_text(), 32)))
    expected = {
        domain: [(window, log_probs(source, window)) for window in windows_of(tokenizer, text, 3)]
        for domain, text in texts.public(args.data).items()
    }
    for name, command in commands(args, calibration).items():
        if not (stored := args.work / f"{name}.json").exists():
            figures = timed(command, args.work / f"{name}.log") | klds(args.work / name, expected)
            figures["layers"] = round(layer_bytes(args.work / name) / layer_bytes(args.model), 4)
            stored.write_text(json.dumps(figures))
        print(name, stored.read_text(), flush=True)
    for folder in (args.model, args.work / "int8") if args.items else ():
        print(folder.name, scores(folder, args.data, args.items), flush=True)


if __name__ == "__main__":
    main()
