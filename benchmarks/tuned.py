"""This sets tuned files against the stock files of their size and against publishers' layouts, with intervals.

python -m benchmarks.tuned MODEL --engine DIR --prose FILE --work DIR [--sizes TYPE...] [--high TYPE...] [--layouts]

All files share one calibration, and are scored on the default evaluation and on four kinds of text from outside it.
One run of quantmill makes and scores them, and what is already in the work folder is used again.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import texts
from quantmill import files, paths
from quantmill.config.corpora import DEFAULT_EVALUATION
from quantmill.evaluate import comparison
from quantmill.records.catalog import Catalog, Entry
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import bench
from quantmill.runtimes.llamacpp.engine import Engine

SIZES = ("Q4_K_M", "IQ3_XXS")  # These have about 4.9 and 3.2 bits per weight.
# AesSedai's files give these types to the experts' gate and up projections, to their down projections, and to the rest.
LAYOUTS = {
    "Q4_K_M": ("Q4_K", "Q5_K", "Q8_0"),
    "IQ4_XS": ("IQ3_S", "IQ4_XS", "Q8_0"),
    "IQ3_S": ("IQ2_S", "IQ3_S", "Q6_K"),
}
_OUTSIDE_LENGTH, _SPEED_ROUNDS = 384, 3


def layouts() -> Iterator[dict[str, str]]:
    for name, (gate_and_up, down, rest) in LAYOUTS.items():
        rules = {"ffn_(gate|up)_exps": gate_and_up, "ffn_down_exps": down, "attn_(q|k|v|output)|token_embd": rest}
        files.write_text(path := Path(f"{name}.txt"), "".join(f"{pattern}={kind}\n" for pattern, kind in rules.items()))
        yield {"method": "stock", "type": name, "tensor_types": str(path)}


def write_config(arguments: argparse.Namespace) -> None:
    corpora: dict[str, Any] = {}
    for name, passages in texts.domains(arguments.prose).items():
        files.write_text(path := Path(f"texts/{name}.jsonl"), "".join(json.dumps({"text": p}) + "\n" for p in passages))
        sizes = {"samples": len(passages), "length": _OUTSIDE_LENGTH}
        corpora[name] = {"sources": [{"path": str(path)}], "score": "replies", **sizes}
    trained = {"method": "tuned", "match": arguments.high, "effort": "high", "tokens": arguments.tokens}
    variants = [
        {"method": "stock", "type": [*arguments.sizes, *arguments.others]},
        {"method": "tuned", "match": arguments.sizes},
        *([trained] if arguments.high else []),
        *(layouts() if arguments.layouts else []),
    ]
    evaluate = {"divergence": [*DEFAULT_EVALUATION, *corpora], "speed": False, "chat": False}
    config = {"models": [arguments.model], "engine": {"path": str(arguments.engine)}, "variants": variants}
    config |= {"corpora": corpora, "evaluate": evaluate}
    if arguments.samples:
        corpora["short"], config["calibration"] = (
            {"sources": [{"builtin": "mix"}], "samples": arguments.samples},
            "short",
        )
    files.write_text(Path("config.yaml"), json.dumps(config))


def against(row: Entry, stock: Entry) -> Iterator[str]:
    """Yield the ratios to a stock file: overall, on the default evaluation, on the other texts, and on each."""
    outside = [name for name in row.divergence if name not in DEFAULT_EVALUATION]
    groups = {"all": [*row.divergence], "default": [*DEFAULT_EVALUATION], "outside": outside}
    for name, corpora in (groups | {name: [name] for name in row.divergence}).items():
        yield f"{name}: {comparison.cell(comparison.ratio(row, [(stock, 1.0)], corpora))}"


def decode_ratio(ours: Path, theirs: Path, cores: int) -> float:
    """Return the ratio of two files' decode speeds. They take turns, so that a busy spell slows both."""
    engine = Engine(Manifest.load().jobs[0].link.load(EngineResult).request, cores)

    def decode_tps(path: Path) -> float:
        runs = bench.run(engine, path, engine.offload(path, 256), prompt=0, generate=32, depth=0, repetitions=2)
        return float(runs.tests[0]["avg_ts"])

    return median(decode_tps(ours) / decode_tps(theirs) for _ in range(_SPEED_ROUNDS))


def report(rows: Sequence[Entry], cores: int) -> None:
    by_name = {row.name: row for row in rows}
    print(f"Each file is scored on {sum(found.tokens for found in rows[0].divergence.values()):,} tokens.")
    for row in (row for row in rows if row.method == "tuned"):
        stock = by_name[row.name.split("-")[1]]
        lines = [*against(row, stock), f"decode: {decode_ratio(Path(str(row.path)), Path(str(stock.path)), cores):.2f}"]
        if best := row.against_stock:
            lines.append(f"against the baseline of {' and '.join(best.baseline)}: {comparison.cell(best)}")
        print(f"{row.name} at {row.bpw:.2f} bpw", *lines, sep="\n  ", flush=True)


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--engine", type=absolute, required=True, help="a build of llama.cpp")
    parser.add_argument("--prose", type=absolute, required=True, help="WikiText-2's test set")
    parser.add_argument("--work", type=absolute, required=True)
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="stock types that tuned files match")
    parser.add_argument("--others", nargs="+", default=[], help="more stock types for the baseline")
    parser.add_argument("--layouts", action="store_true", help="add publishers' layouts of experts to the baseline")
    parser.add_argument("--high", nargs="+", default=[], help="stock types to match with `effort: high` too")
    parser.add_argument("--tokens", nargs="+", default=[], help="the amounts of text that those are trained on")
    parser.add_argument("--samples", type=int, help="calibrate on this many windows, in place of the default")
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.work)
    write_config(arguments)
    program = Path(sys.executable).with_name("quantmill")
    subprocess.run([program, "run", "--configfile", "config.yaml", "--cores", str(arguments.cores)], check=True)
    report(Catalog.load(Path(paths.CATALOG_JSON)).variants, arguments.cores)


if __name__ == "__main__":
    main()
