"""This compares tuned MLX variants with those of `mlx_lm.convert`, by their KLD from the source at the same size.

python -m benchmarks.mlx_convert MODEL --data DIR --work DIR [--recipes 4 3 mixed_4_6 ...]

Each tuned variant gets the bits per weight of one of mlx-lm's. Every file is scored unpacked in transformers, and 16
tokens also run in mlx-lm, to give the largest difference of a log-probability. What `--work` holds is not made again.
"""

import argparse
import json
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from mlx_lm import convert, utils

from benchmarks.checkpoints import log_probs
from benchmarks.formats import windows_of
from benchmarks.texts import public
from quantmill import loader
from quantmill.maths.divergence import log_softmax
from quantmill.runtimes import mlx_runner
from support.checkpoints import builder_for, calibrate, quantize


def tuned(args: argparse.Namespace, bpw: float, target: Path) -> None:
    entry = {"method": "tuned", "format": "mlx", "bpw": bpw}
    windows = windows_of(args, (args.data / "text/calibration-c4.txt").read_text(), args.windows)
    statistics = calibrate(args.model, args.work / "statistics", windows)
    _, made = quantize(builder_for(args.model, entry, None, windows, windows[0][:32], statistics), target)
    print(f"{target.name}: {made.type}, with a predicted KLD of {made.quantization.predicted_kld:.4f}")


def theirs(args: argparse.Namespace, recipe: str, target: Path) -> None:
    options = {"q_bits": int(recipe)} if recipe.isdigit() else {"quant_predicate": recipe}
    convert(str(args.model), str(target), quantize=True, q_group_size=64, **options)


def expected(args: argparse.Namespace) -> dict[str, list[tuple[list[int], torch.Tensor]]]:
    source = loader.load(args.model, dtype="float32")
    texts = {name: windows_of(args, text, args.scored) for name, text in public(args.data).items()}
    return {name: [(window, log_probs(source, window)) for window in windows] for name, windows in texts.items()}


def score(folder: Path, wanted: dict[str, list[tuple[list[int], torch.Tensor]]]) -> dict[str, float]:
    module, probe = loader.load(folder, dtype="float32"), wanted["prose"][0][0][:16]
    klds = {
        name: fmean(float((p.exp() * (p - log_probs(module, window))).sum(1).mean()) for window, p in pairs)
        for name, pairs in wanted.items()
    }
    difference = log_softmax(mlx_runner.logits(folder, probe)[0]) - log_probs(module, probe).numpy()
    bpw = utils.compute_bits_per_weight(utils.load_model(folder, lazy=True)[0])
    return {"bpw": bpw, "kld": fmean(klds.values()), **klds, "difference in mlx-lm": float(abs(difference).max())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", default=["4"], help="mlx-lm's bits, or its mixed recipes")
    parser.add_argument("--length", type=int, default=512, help="the tokens of a window")
    parser.add_argument("--windows", type=int, default=16, help="calibrate on this many")
    parser.add_argument("--scored", type=int, default=2, help="score this many windows of each text")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    wanted = cache(partial(expected, args))

    def figures(name: str, make: Any) -> dict[str, float]:
        if not (args.work / name / "config.json").exists():
            make(args.work / name)
        if not (stored := args.work / f"{name}.json").exists():
            stored.write_text(json.dumps(score(args.work / name, wanted())))
        found = json.loads(stored.read_text())
        print(name, {key: round(value, 4) for key, value in found.items()}, flush=True)
        return dict(found)

    for recipe in args.recipes:
        stock = figures(f"mlx-lm-{recipe}", partial(theirs, args, recipe))
        ours = figures(f"tuned-{recipe}", partial(tuned, args, stock["bpw"]))
        print(f"{recipe}: the tuned variant has {ours['kld'] / stock['kld']:.2f} of the KLD", flush=True)


if __name__ == "__main__":
    main()
