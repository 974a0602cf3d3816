"""This benchmark compares the decode speed of the engine that quantmill builds with that of a plain CMake build.

python -m benchmarks.builds GGUF LLAMA_CPP_SOURCE PLAIN_BUILD [--rounds 7]

The two take turns, so that a change in the machine's speed falls on both. The source is built first if need be.
"""

import argparse
import contextlib
import io
from pathlib import Path
from statistics import median

from quantmill.config import models
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import bench, provision
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.system import devices


def engine_for(**settings: object) -> Engine:
    config = models.Engine.model_validate(settings)
    return Engine(EngineRequest(config=config, identity=provision.local_identity(config)), devices.cores())


def speeds(engine: Engine, model: Path) -> list[float]:
    """Return the tokens per second of prefill and of decode."""
    with contextlib.redirect_stdout(io.StringIO()):
        tests = bench.run(engine, model, None, prompt=64, generate=64, depth=0, repetitions=2).tests
    return [test["avg_ts"] for test in tests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("source")
    parser.add_argument("plain")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    own, plain = engine_for(source=arguments.source, cuda=False), engine_for(path=arguments.plain)
    rounds = []
    for index in range(arguments.rounds):
        found = {engine: speeds(engine, arguments.gguf) for engine in ((own, plain), (plain, own))[index % 2]}
        rounds.append((found[own], found[plain]))
    for column, name in enumerate(("prefill", "decode")):
        ours, theirs = (median(pair[side][column] for pair in rounds) for side in (0, 1))
        ratios = sorted(first[column] / second[column] for first, second in rounds)
        print(
            f"{name}: {ours:.1f} t/s against the plain build's {theirs:.1f}; "
            f"the median ratio is {median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}"
        )


if __name__ == "__main__":
    main()
