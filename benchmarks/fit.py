"""The fit model against published file sizes, published logs, and the engine's own allocation.

python -m benchmarks.fit DATA [--source LLAMA_CPP_TREE]

DATA holds configs/NAME.json, published/gguf_sizes.csv and published/kv_logs.csv.
"""

import argparse
import csv
import re
from dataclasses import replace
from pathlib import Path

from benchmarks.allocations import allocation
from quantmill.config import hardware
from quantmill.config.engine import EngineSettings
from quantmill.errors import QuantmillError
from quantmill.fit import memory
from quantmill.fit.anatomy import anatomy
from quantmill.fit.setup import Setup
from quantmill.jobs.sizes import Sizer
from quantmill.records.outline import Outline
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import provision

_UNITS = {"B": 1, "MiB": 2**20, "GiB": 2**30, "GB": 10**9}
_NOT_CURRENT = re.compile(r"2023 build|QAT release|before MLA|separate V cache|NOT mainline")
_CARD = hardware.resolve("RTX 4090", hardware.table())
_SETUPS = (
    Setup(_CARD, 8192),
    Setup(_CARD, 1000, sequences=3),
    Setup(_CARD, 32768, sequences=4, cache_type="q8_0"),
    Setup(_CARD, 131072, cache_type="q4_0"),
)


def rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return [row for row in csv.DictReader(file) if row["config"]]


def _error(sizer: Sizer, outline: Outline, kind: str, published_bytes: float, *, imatrix: bool) -> float:
    return sizer.stock(outline, [kind], imatrix=imatrix)[kind].file_bytes / published_bytes - 1


def file_sizes(sizer: Sizer, outlines: dict[str, Outline], data: Path) -> None:
    errors = []
    for row in rows(data / "published/gguf_sizes.csv"):
        outline = outlines[row["config"]]
        published_bytes = float(row["size"]) * _UNITS.get(row["unit"], outline.parameters / 8)
        published_bytes += outline.header_bytes * (row["measures"] == "tensors")
        error = _error(sizer, outline, row["quant"], published_bytes, imatrix=True)
        old = _NOT_CURRENT.search(row["note"])
        errors += [] if old else [abs(error)]
        if abs(error) > 0.005:
            plain = _error(sizer, outline, row["quant"], published_bytes, imatrix=False)
            print(f"  {row['model']} {row['quant']}: {error:+.2%}, and {plain:+.2%} with no imatrix. {row['note']}")
    print(
        f"file sizes: {sum(error <= 0.005 for error in errors)} of {len(errors)} within 0.5%, worst {max(errors):.2%}"
    )


def _summary(label: str, errors: list[float], inside: list[bool]) -> None:
    print(f"{label}: {len(errors)} caches, worst {max(map(abs, errors)):.3%}", end="; ")
    print(f"{sum(inside)} of {len(inside)} compute buffers in range")


def logs(sizer: Sizer, outlines: dict[str, Outline], data: Path) -> None:
    errors, inside = [], []
    for row in rows(data / "published/kv_logs.csv"):
        outline, sequences = outlines[row["config"]], int(row["n_seq_max"] or 1)
        buffers = dict(pair.split("=") for pair in row["compute_buffers_mib"].split(";") if pair)
        gpus = {
            name: mib for name, mib in buffers.items() if "Host" not in name and (name != "CPU" or len(buffers) == 1)
        }
        setup = Setup(_CARD * max(1, len(gpus)), int(row["n_ctx"]) // sequences, sequences, row["type_k"])
        setup = replace(setup, micro_batch=int(row["n_ubatch"] or 512), flash_attention=row["flash_attn"] != "0")
        model = anatomy(outline)
        found = {"kv_mib": sum(memory.kv_bytes(model, setup)), "recurrent_mib": memory.recurrent_bytes(model, setup)}
        own = [size_bytes / 2**20 / float(row[key]) - 1 for key, size_bytes in found.items() if row[key]]
        errors += [] if _NOT_CURRENT.search(row["note"]) else own
        if re.search("overrides|cpu-moe|experts partly", row["note"]):
            setup = replace(setup, cpu_experts=len(model.layers))
        kind = {"UD-Q2_K_XL": "Q2_K", "UD-Q5_K_XL": "Q5_K_M", "PQ2_0": "Q2_K", "": "Q8_0"}.get(
            row["quant"], row["quant"]
        )
        shares = memory.place(model, sizer.stock(outline, [kind])[kind], setup)
        ranges = [
            (float(mib), *(end / 2**20 for end in s.working_bytes))
            for mib, s in zip(gpus.values(), shares, strict=False)
        ]
        inside += [low <= mib <= high for mib, low, high in ranges]
        shown = ", ".join(
            f"{mib:.0f} in {low:.0f}-{high:.0f}" + "!" * (not low <= mib <= high) for mib, low, high in ranges
        )
        print(f"  {row['model']} {row['build']}: caches {max(own, key=abs):+.2%}; compute {shown}")
    _summary("logs", errors, inside)


def allocations(sizer: Sizer, outlines: dict[str, Outline]) -> None:
    errors, inside = [], []
    for name, outline in outlines.items():
        model = anatomy(outline)
        for setup in _SETUPS:
            try:
                theirs = allocation(sizer.engine, outline, setup)
            except QuantmillError as error:
                print(f"  {name}, {setup.cache_type}: the engine refuses it ({str(error)[:200]})")
                continue
            error_ = (sum(memory.kv_bytes(model, setup)) + memory.recurrent_bytes(model, setup)) / sum(theirs[:2]) - 1
            low, high = memory.working_bytes(model, setup, head=True)
            errors.append(abs(error_))
            inside.append(low <= theirs.compute_bytes <= high)
            if abs(error_) > 0.005 or not inside[-1]:
                mib = [round(size_bytes / 2**20) for size_bytes in (theirs.compute_bytes, low, high)]
                print(f"  {name}, {setup.context} tokens: caches {error_:+.2%}, compute {mib}")
    _summary("engine", errors, inside)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--source", help="a tree that a run has built")
    arguments = parser.parse_args()
    config = EngineSettings(source=arguments.source)
    sizer = Sizer(EngineRequest(config=config, identity=provision.local_identity(config)))
    outlines = {path.stem: sizer.from_config(path) for path in sorted((arguments.data / "configs").glob("*.json"))}
    file_sizes(sizer, outlines, arguments.data)
    logs(sizer, outlines, arguments.data)
    allocations(sizer, outlines)


if __name__ == "__main__":
    main()
