"""This sets tuned files against the best stock files of their size, in divergence, time to make and decode speed.

python -m benchmarks.tuned MODEL --engine DIR --prose FILE --work DIR [--sizes TYPE...] [--high TYPE...] [--timed]

Both methods get one calibration set, which is the default unless --samples is given. One run of quantmill makes and
scores all the files, and what is already in the work folder is used again.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks import texts
from quantmill import files, paths
from quantmill.evaluate.against_stock import compare
from quantmill.records.catalog import Catalog, Entry
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import bench
from quantmill.runtimes.llamacpp.engine import Engine

SIZES = ("Q4_K_M", "IQ3_XXS", "IQ2_XS")  # These have about 4.9, 3.2 and 2.4 bits per weight.
_SPEED_ROUNDS = 3


def write_config(arguments: argparse.Namespace) -> None:
    corpora: dict[str, Any] = {}
    for name, passages in texts.domains(arguments.prose).items():
        files.write_text(path := Path(f"texts/{name}.jsonl"), "".join(json.dumps({"text": p}) + "\n" for p in passages))
        corpora[name] = {"sources": [{"path": str(path)}], "samples": arguments.windows}
    variants = [
        {"method": "stock", "type": [*arguments.sizes, *arguments.others], "imatrix": arguments.imatrix},
        {"method": "tuned", "match": arguments.sizes},
        *([{"method": "tuned", "match": arguments.high, "effort": "high"}] if arguments.high else []),
    ]
    config = {"models": [arguments.model], "engine": {"path": str(arguments.engine)}, "variants": variants}
    config |= {"corpora": corpora, "evaluate": {"divergence": list(corpora), "speed": False, "chat": False}}
    if arguments.samples:
        sources = [*({"path": str(path)} for path in arguments.text), {"builtin": "code"}, {"builtin": "docs"}]
        corpora["short"], config["calibration"] = {"sources": sources, "samples": arguments.samples}, "short"
    files.write_text(Path("config.yaml"), json.dumps(config))


def run(cores: int, *flags: str) -> float:
    """Run quantmill, and return its seconds of CPU time, which other work on the machine hardly changes."""
    before, program = os.times(), Path(sys.executable).with_name("quantmill")
    subprocess.run([program, "run", "--configfile", "config.yaml", "--cores", str(cores), *flags], check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def time_both(cores: int) -> None:
    run(cores, "--until", "corpus", "budget")
    seconds = {}
    for step in ("calibrate", "imatrix", "tuned", "stock"):
        seconds[step] = run(cores, "--forcerun", step, "--until", step)
        print(f"{step} took {seconds[step]:.0f} s of CPU time", flush=True)
    whole = (seconds["calibrate"] + seconds["tuned"]) / (seconds["imatrix"] + seconds["stock"])
    print(f"Tuned over stock: calibration {seconds['calibrate'] / seconds['imatrix']:.2f}, all {whole:.2f}", flush=True)


def ratios(entry: Entry, stock: list[Entry]) -> dict[str, float]:
    """Return the file's KLD over that of the stock curve at its size, on each kind of text."""

    def point(row: Entry, name: str) -> tuple[float, float]:
        return row.bytes or 0, math.log(row.divergence[name].kld)

    found = {name: compare(point(entry, name), [point(row, name) for row in stock]) for name in entry.divergence}
    return {name: own.kld_ratio if own and own.kld_ratio else math.nan for name, own in found.items()}


def decode_ratio(ours: Path, theirs: Path, cores: int) -> float:
    """Return the ratio of two files' decode speeds. They take turns, so that a busy spell slows both."""
    engine = Engine(Manifest.load().jobs[0].link.load(EngineResult).request, cores)

    def decode_tps(path: Path) -> float:
        runs = bench.run(engine, path, engine.offload(path, 256), prompt=0, generate=32, depth=0, repetitions=2)
        return float(runs.tests[0]["avg_ts"])

    return median(decode_tps(ours) / decode_tps(theirs) for _ in range(_SPEED_ROUNDS))


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--engine", type=absolute, required=True, help="a build of llama.cpp")
    parser.add_argument("--prose", type=absolute, required=True, help="WikiText-2's test set")
    parser.add_argument("--work", type=absolute, required=True)
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="stock types that tuned files match")
    parser.add_argument("--others", nargs="+", default=[], help="more stock types for the curve")
    parser.add_argument("--high", nargs="+", default=[], help="stock types to match with `effort: high` too")
    parser.add_argument("--imatrix", default="own", choices=["own", "shared"])
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens, for each kind of text")
    parser.add_argument("--samples", type=int, help="calibrate on this many windows of code, docs and --text")
    parser.add_argument("--text", nargs="+", default=[], type=absolute)
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    parser.add_argument("--timed", action="store_true", help="make all files afresh, and time each step")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.work)
    write_config(arguments)
    if arguments.timed:
        time_both(arguments.cores)
    run(arguments.cores)

    rows = Catalog.load(Path(paths.CATALOG_JSON)).variants
    stock = [row for row in rows if row.method == "stock"]
    for row in (row for row in rows if row.method == "tuned"):
        found = ratios(row, stock)
        cells = [f"{name} {ratio:.2f}" for name, ratio in found.items()] + [
            f"mean {geometric_mean(found.values()):.3f}"
        ]
        for matched in (other for other in stock if row.name.split("-")[1:2] == [other.name]):
            cells.append(f"decode {decode_ratio(Path(str(row.path)), Path(str(matched.path)), arguments.cores):.2f}")
        print(f"{row.name} at {row.bpw:.2f} bpw:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
