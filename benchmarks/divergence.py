"""quantmill's divergence against llama-perplexity's, on the same positions of the same text.

python -m benchmarks.divergence TEXT_FILE, in the folder of a finished run.
"""

import argparse
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantmill import paths
from quantmill.evaluate import scorer
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.runtime import open_runtime

Figures = dict[str, float]


@dataclass
class Comparison:
    engine: Engine
    text: Path
    scratch: Path
    length: int = 512
    chunks: int = 8

    def score_reference(self, reference: Path) -> float:
        """Returns the size of our reference over that of llama-perplexity's."""
        self._perplexity(reference)
        # Its file is "_logits_", three sizes, the tokens, then the table.
        tokens = np.fromfile(self.scratch / "theirs", np.int32, self.chunks * self.length, offset=20)
        self.tokens = tokens.reshape(self.chunks, self.length)
        self._ours(reference, scorer.score_reference)
        return (self.scratch / "ours").stat().st_size / (self.scratch / "theirs").stat().st_size

    def score(self, variant: Path) -> tuple[Figures, Figures]:
        """Returns our figures and llama-perplexity's."""
        # BLAS takes batches of 32 or more, and leaves out the rounding of activations that a file generates with.
        report = self._perplexity(variant, "--kl-divergence", *["-ub", "16"] * self.engine.uses_blas)
        labels = {"kld": r"Mean +KLD", "kld_p99": r"99\.0% +KLD", "top1": "Same top p", "perplexity": r"Mean PPL\(Q\)"}
        theirs = {name: float(re.search(rf"{label} *: *([\d.]+)", report)[1]) for name, label in labels.items()}
        return self._ours(variant, scorer.score_variant), theirs | {"top1": theirs["top1"] / 100}

    def _perplexity(self, model: Path, *flags: str) -> str:
        sizes = ["-c", self.length, "-b", self.length, "--chunks", self.chunks, "-t", self.engine.threads]
        files = ["-m", model, "-f", self.text, "--kl-divergence-base", self.scratch / "theirs"]
        return self.engine.run("llama-perplexity", *sizes, *files, *flags)

    def _ours(self, model: Path, score: Callable[..., Figures]) -> Figures:
        half = self.length // 2
        with open_runtime(self.engine, model, length=self.length) as runtime:
            if bos := runtime.tokenize("", add_special=True):
                self.tokens[:, 0] = bos[0]
            # llama-perplexity reads the first half of each chunk without scoring it.
            windows = [
                window.model_copy(update={"scored": [(half + 1, self.length)]})
                for window in scorer.whole(self.tokens.tolist())
            ]
            return score([runtime], windows, self.scratch / "ours", self.engine.threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text
    engine = Engine(Manifest.load().jobs[0].link.load(EngineResult).request, os.cpu_count())
    reference, *variants = json.loads(Path(paths.CATALOG_JSON).read_text())["variants"]
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(engine, text, Path(scratch))
        size = comparison.score_reference(Path(reference["path"]))
        print(f"reference size, ours over llama-perplexity's: {size:.4f}")
        for row in variants:
            if row["model"] == reference["model"]:
                ours, theirs = comparison.score(Path(row["path"]))
                ratios = "  ".join(f"{name} {ours[name] / theirs[name]:.4f}" for name in theirs)
                print(f"{row['name']:8} KLD {ours['kld']:.5f}   ours over theirs: {ratios}", flush=True)


if __name__ == "__main__":
    main()
