"""This benchmark times each way for OpenMP's idle threads to wait, on a quiet machine and beside a busy process.

python -m benchmarks.waiting torch
python -m benchmarks.waiting llama.cpp --gguf FILE [--source LLAMA_CPP_SOURCE]

The torch work is a transformer block's forward and backward pass, and the many small operations of rounding. The
llama.cpp work is reading a prompt and generating, on the packaged engine unless a source is named.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.builds import engine_for
from quantmill import text
from quantmill.jobs.harness import SHORT_SPIN
from quantmill.system import devices

_POLICIES = {"default": {}, "passive": {"OMP_WAIT_POLICY": "passive"}, "short spin (quantmill's)": SHORT_SPIN}
_ROUNDS, _LIMIT_SECONDS = 3, 30
_TORCH_WORK = """
import time, torch
block = torch.nn.TransformerEncoderLayer(576, 9, 1536, dropout=0, batch_first=True)
inputs, weights, factor = torch.randn(8, 128, 576), torch.randn(1536, 576), torch.randn(576, 576) / 576

def passes():
    block(inputs).square().sum().backward()

def rounding():
    for column in range(0, 576, 8):
        part = weights[:, column : column + 64]
        part -= (part - part.round())[:, :1] * factor[column, column : column + 64]

for work, times in ((passes, 5), (rounding, 60)):
    work()
    start = time.perf_counter()
    for _ in range(times):
        work()
    print(time.perf_counter() - start, flush=True)
"""


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds(command: list[str], environment: dict[str, str]) -> list[float]:
    """Return the time of each of the command's two parts, or infinity for both if it passes the limit."""
    try:
        said = subprocess.run(command, env=environment, capture_output=True, check=True, timeout=_LIMIT_SECONDS).stdout
    except subprocess.TimeoutExpired:
        return [float("inf")] * 2
    return [json.loads(line)["avg_ns"] / 1e9 if line[:1] == b"{" else float(line) for line in said.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["torch", "llama.cpp"])
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--source")
    arguments, cores = parser.parse_args(), devices.cores()
    if arguments.work == "torch":
        parts, command, base = ("Passes", "Rounding"), [sys.executable, "-c", _TORCH_WORK], dict(os.environ)
    else:
        layout = engine_for(source=arguments.source, cuda=False).layout
        words = [layout.tools / "llama-bench", "-m", arguments.gguf, "-p", 128, "-n", 32, "-r", 1, "-t", cores]
        parts, command, base = ("Prompt", "Generation"), [*map(str, words), "-o", "jsonl"], layout.environment(cores)
    base = {name: value for name, value in base.items() if name not in ("OMP_WAIT_POLICY", *SHORT_SPIN)}

    def each_policy() -> list[list[float]]:
        return [seconds(command, base | variables) for variables in _POLICIES.values()]

    quiet = [each_policy() for _ in range(_ROUNDS)]
    with contextlib.ExitStack() as others:
        for _ in range(max(cores // 2, 1)):
            others.enter_context(busy_process())
        busy = [each_policy() for _ in range(_ROUNDS)]
    rows = [["Waiting", *(f"{part}, {state}" for part in parts for state in ("quiet", "busy"))]]
    for index, name in enumerate(_POLICIES):
        rows.append([name])
        for part in range(2):
            usual = median(found[0][part] for found in quiet)
            times = (median(found[index][part] for found in rounds) for rounds in (quiet, busy))
            rows[-1] += [f"{taken:.2f} s ({taken / usual:.2f})" for taken in times]
    print(text.table(rows))
    print(f"In brackets is the time over the default's when quiet. inf is more than {_LIMIT_SECONDS} s.")


if __name__ == "__main__":
    main()
