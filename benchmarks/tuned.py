"""Tuned files against stock files of the same size: divergence, time to make, and decode speed.

python -m benchmarks.tuned MODEL --source LLAMA_CPP_TREE --data DIR --work DIR [--timed] [--embeddings] [--rival GGUF]

Both methods use the default calibration set. What is already in the work folder is used again, unless `--timed`.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.perplexity import Scorer
from quantmill import files, paths
from quantmill.corpus import windows
from quantmill.methods import stock
from quantmill.records.jobs import Link, Manifest
from quantmill.records.results import CorpusResult, EngineResult
from quantmill.runtimes.llamacpp import bench
from quantmill.runtimes.llamacpp.core import Engine

SCORED = ("Q4_K_M", "Q3_K_M", "Q2_K")
TIMED = ("Q6_K", "Q5_K_M", "IQ4_XS", *SCORED)
# A stock type and a type for its embeddings. For granite-4.0-350m these lie on both sides of each scored size.
EMBEDDINGS = (
    *(("Q5_K_S", "Q5_K"), ("Q5_K_S", "Q4_K"), ("Q4_K_M", "Q5_K"), ("Q4_K_M", "Q4_K")),
    *(("IQ4_XS", "Q5_K"), ("IQ4_XS", "Q4_K"), ("Q3_K_M", "Q4_K"), ("IQ3_S", "Q4_K")),
)
_SPEED_ROUNDS = 5

Point = tuple[int, float]  # bytes and mean KLD


class Bench:
    def __init__(self, model: str, source: Path) -> None:
        self._config = {"models": [model], "evaluate": {"divergence": [], "speed": False}}
        self._config["engine"] = {"source": str(source)}
        self.make([{"match": SCORED[0]}], "--until", "corpus")
        self._jobs = {spec.step: spec.link for spec in Manifest.load().jobs}
        self.engine = Engine(self._jobs["engine"].load(EngineResult).request, os.cpu_count() or 1)
        self.name, self.reference = self._jobs["convert"].key["model"], self._jobs["convert"].artifact
        self.folder = Path("baselines", self.name)
        self.folder.mkdir(parents=True, exist_ok=True)

    def make(self, targets: Sequence[Mapping[str, object]], *flags: str) -> None:
        variants = [{"method": "tuned", **target} for target in targets]
        Path("config.yaml").write_text(json.dumps({**self._config, "variants": variants}))
        command = [Path(sys.executable).with_name("quantmill"), "run", "--configfile", "config.yaml", *flags]
        with Path("run.log").open("a") as log:
            subprocess.run(command, stdout=log, stderr=log, check=True)

    def forget(self) -> None:
        for path in [*self.folder.glob("*.gguf"), self._jobs["calibrate"].artifact, self.tuned("").parent]:
            files.remove(path)

    def tuned(self, name: str) -> Path:
        return Path(paths.TUNED_GGUF.format(model=self.name, variant=f"tuned-{name}"))

    def stock(self, kind: str, embeddings: str | None = None) -> Path:
        matrix, path = self.folder / "imatrix.gguf", self.folder / f"{kind}-{embeddings or 'default'}.gguf"
        corpus: Link = self._jobs["corpus"]
        with contextlib.redirect_stdout(io.StringIO()):
            if not matrix.exists():
                bos = corpus.load(CorpusResult).bos
                stock.importance_matrix(self.engine, self.reference, windows.load(corpus.artifact), bos, matrix)
            if not path.exists():
                options = ["--imatrix", matrix, *(["--token-embedding-type", embeddings] if embeddings else [])]
                with files.staged(path) as part:
                    self.engine.run("llama-quantize", *options, self.reference, part, kind, self.engine.threads)
        return path

    def decode_ratio(self, ours: Path, theirs: Path) -> float:
        """The files take turns, so that a busy spell of the machine slows both."""

        def decode_tps(path: Path) -> float:
            offload = self.engine.offload(path, 256)
            with contextlib.redirect_stdout(io.StringIO()):
                runs = bench.run(self.engine, path, offload, prompt=0, generate=32, depth=0, repetitions=2).tests
            return float(runs[0]["avg_ts"])

        return median(decode_tps(ours) / decode_tps(theirs) for _ in range(_SPEED_ROUNDS))


def best_at(size_bytes: int, points: Iterable[Point]) -> float:
    """The lowest KLD on a line, in log KLD, between a file below this size and one above it."""
    below = [point for point in points if point[0] <= size_bytes]
    return min(
        [kld for _, kld in below]
        + [
            low_kld * (high_kld / low_kld) ** ((size_bytes - low) / (high - low))
            for low, low_kld in below
            for high, high_kld in points
            if high > size_bytes
        ]
    )


def compare(label: str, scorer: Scorer, ours: Path, theirs: Path) -> float:
    tuned, other = scorer.klds(ours), scorer.klds(theirs)
    cells = "  ".join(
        f"{domain} {tuned[domain]:.4f}/{kld:.4f}={tuned[domain] / kld:.2f}" for domain, kld in other.items()
    )
    ratio = geometric_mean(tuned[domain] / kld for domain, kld in other.items())
    print(f"{label}: size {ours.stat().st_size / theirs.stat().st_size:.4f}  {cells}  mean {ratio:.3f}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for folder in ("source", "data", "work"):
        parser.add_argument(f"--{folder}", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--chunks", type=int, default=5, help="of 512 tokens, for each kind of text")
    parser.add_argument("--timed", action="store_true", help="make six sizes afresh with each method")
    parser.add_argument("--embeddings", action="store_true", help="compare with other --token-embedding-type too")
    parser.add_argument("--rival", nargs="*", default=[], type=lambda text: Path(text).absolute(), help="other files")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.work)
    bench = Bench(arguments.model, arguments.source)
    kinds = TIMED if arguments.timed else SCORED
    if arguments.timed:
        bench.forget()
    start = time.perf_counter()
    bench.make([{"match": kinds}])
    middle = time.perf_counter()
    stocks = {kind: bench.stock(kind) for kind in kinds}
    if arguments.timed:
        ours, theirs = middle - start, time.perf_counter() - middle
        print(f"six sizes: tuned {ours:.0f} s, stock {theirs:.0f} s, ratio {ours / theirs:.2f}", flush=True)

    scorer = Scorer(bench.engine, bench.reference, arguments.data, bench.folder, arguments.chunks)
    print(f"mean ratio {geometric_mean(compare(kind, scorer, bench.tuned(kind), stocks[kind]) for kind in SCORED):.3f}")
    for kind in SCORED:
        print(
            f"{kind}: decode speed, tuned over stock, {bench.decode_ratio(bench.tuned(kind), stocks[kind]):.2f}",
            flush=True,
        )

    def point(path: Path) -> Point:
        return path.stat().st_size, geometric_mean(scorer.klds(path).values())

    if arguments.embeddings:
        points = [point(path) for path in [*map(stocks.get, SCORED), *(bench.stock(*pair) for pair in EMBEDDINGS)]]
        ratios = [point(bench.tuned(kind))[1] / best_at(stocks[kind].stat().st_size, points) for kind in SCORED]
        print(
            "against the best embedding type:",
            *(f"{ratio:.3f}" for ratio in ratios),
            f"mean {geometric_mean(ratios):.3f}",
        )
    for rival in arguments.rival:
        bench.make([{"size": rival.stat().st_size}])
        compare(rival.name, scorer, bench.tuned(str(rival.stat().st_size)), rival)


if __name__ == "__main__":
    main()
