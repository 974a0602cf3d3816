"""This sets variants with `fold: true` against the default ones, by their KLD from the source.

python -m benchmarks.folds MODEL --data DIR --work DIR [--sizes TYPE...] [--others NAME...]

All share one calibration. The GGUFs are scored in llama.cpp, and the others in transformers. What `--work`
holds is not made or scored again.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

from benchmarks.checkpoints import log_probs
from benchmarks.formats import windows_of
from benchmarks.texts import public
from quantmill import files, loader
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.config import expansion
from quantmill.methods.gguf_layout import prepare_calibration
from quantmill.methods.tuned import budget
from quantmill.methods.tuned.allocation import allocate
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.runtimes.llamacpp import converter
from quantmill.runtimes.llamacpp.runtime import open_runtime
from support.checkpoints import builder_for, quantize
from support.project import engine_for

OTHERS = {
    "nvfp4": {"method": "nvfp4"},
    "nvfp4-a4": {"method": "nvfp4", "activations": True},
    "int8-a8": {"method": "int8", "activations": True},
    "gptq": {"method": "gptq"},
    "mlx": {"method": "tuned", "format": "mlx", "bpw": 4.5},
}


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._engine, self._reference = args, engine_for(), args.work / "reference.gguf"
        self._windows = windows_of(args, (args.data / "text/calibration-c4.txt").read_text(), args.windows)
        self._texts = {name: windows_of(args, text, args.scored) for name, text in public(args.data).items()}
        self._expected = cache(self._log_probs)

    def _statistics(self) -> Statistics:
        folder = self._args.work / "statistics"
        if not folder.exists():
            converter.convert(self._engine, self._args.model, self._reference)
            with files.staged(folder) as part:
                prepare_calibration(
                    self._engine, ModelAndText(self._args.model, self._windows), self._reference, part
                ).run()
        return Statistics.load(folder)

    def gguf(self, size: str, fold: bool, target: Path) -> list[float]:
        engine, reference, statistics = self._engine, self._reference, self._statistics()
        bounds = budget.resolve(engine, reference, expansion.Target(match=size), [])
        GgufWriter(engine, reference, statistics, allocate(bounds, statistics, fold=fold)).write(target)
        return self._klds(reference, target)

    def other(self, name: str, fold: bool, target: Path) -> list[float]:
        entry, windows = OTHERS[name] | {"fold": fold}, self._windows
        quantize(builder_for(self._args.model, entry, None, windows, windows[0][:32], self._statistics()), target)
        return self._klds(self._args.model, target)

    def _klds(self, source: Path, variant: Path) -> list[float]:
        """Return the KLD of each window."""
        pairs = zip(self._expected(source), self._log_probs(variant), strict=True)
        return [float((wanted.exp() * (wanted - found)).sum(1).mean()) for wanted, found in pairs]

    def _log_probs(self, path: Path) -> list[torch.Tensor]:
        windows = [window for own in self._texts.values() for window in own]
        if path.is_dir():
            return list(map(partial(log_probs, loader.load(path, dtype="float32")), windows))
        with open_runtime(self._engine, path, length=self._args.length) as runtime:
            logits = (np.concatenate([np.array(part) for part in runtime.logits(window)]) for window in windows)
            return [torch.from_numpy(own).log_softmax(-1) for own in logits]


def report(name: str, measure: Callable[[str, bool, Path], list[float]], work: Path) -> None:
    for fold in (False, True):
        if not (stored := work / f"{name}-{fold}.json").exists():
            with tempfile.TemporaryDirectory(dir=work) as scratch:
                stored.write_text(json.dumps(measure(name, fold, Path(scratch, "variant"))))
    plain, folded = (np.array(json.loads((work / f"{name}-{fold}.json").read_text())) for fold in (False, True))
    error = np.log(plain / folded).std(ddof=1) / len(plain) ** 0.5
    print(
        f"{name}: KLD {plain.mean():.4f} by default and {folded.mean():.4f} folded; window by window, the default has "
        f"{geometric_mean(plain / folded):.2f} times the KLD, with a standard error of {error:.0%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--sizes", nargs="+", default=[], help="stock types that tuned GGUFs match")
    parser.add_argument("--others", nargs="+", default=[], choices=OTHERS)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--windows", type=int, default=48, help="to calibrate on")
    parser.add_argument("--scored", type=int, default=3, help="windows of each kind of text")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(args)
    for size in args.sizes:
        report(size, comparison.gguf, args.work)
    for name in args.others:
        report(name, comparison.other, args.work)


if __name__ == "__main__":
    main()
