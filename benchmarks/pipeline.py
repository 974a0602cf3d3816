"""One ladder made twice with one engine: by a shell loop over llama.cpp's tools, and by quantmill.

python -m benchmarks.pipeline MODEL LLAMA_CPP_SOURCE CALIBRATION_TEXT EVALUATION_TEXT WORK_DIR

The sizes are quantmill's defaults, and its own checks stay on. The engine is built and the model fetched beforehand.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import huggingface_hub
import yaml

from quantmill import files
from quantmill.config.engine import EngineSettings
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.layout import BuildLayout
from quantmill.system import devices

TYPES = ["Q8_0", "Q6_K", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"]
LENGTH, CALIBRATION_WINDOWS, EVALUATION_WINDOWS = 512, 128, 32

# llama-perplexity scores the 255 last positions of a chunk and quantmill 511, so the loop reads twice the chunks.
LOOP = f"""
set -euo pipefail
timed() {{ start=$EPOCHREALTIME; "${{@:2}}"; echo "took $1 $start $EPOCHREALTIME"; }}
score() {{
    timed divergence llama-perplexity -m "$1" -f "$EVALUATION" -c {LENGTH} --chunks {2 * EVALUATION_WINDOWS} \\
        -t "$CORES" --kl-divergence-base logits "${{@:2}}"
    timed speed llama-bench -m "$1" -p 512 -n 128 -r 5 -t "$CORES"
}}
timed convert "$PYTHON" "$CONVERTER" "$MODEL" --outtype bf16 --outfile reference.gguf
timed imatrix llama-imatrix -m reference.gguf -f "$CALIBRATION" -o imatrix.gguf -c {LENGTH} \\
    --chunks {CALIBRATION_WINDOWS} -t "$CORES" --no-ppl
score reference.gguf
for type in {" ".join(TYPES)}; do
    timed stock llama-quantize --imatrix imatrix.gguf reference.gguf "$type.gguf" "$type" "$CORES"
    score "$type.gguf" --kl-divergence
done
"""


def watched(command: list[str], folder: Path, env: dict[str, str]) -> tuple[float, int, str]:
    """Its seconds, the most bytes in its folder, which takes its temporary files too, and its output."""
    (folder / "tmp").mkdir(parents=True)
    env = os.environ | env | {"TMPDIR": str(folder / "tmp")}
    start, peak_bytes, log = time.monotonic(), 0, folder.with_suffix(".log")
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file) as child:
        while child.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.5)
            with contextlib.suppress(FileNotFoundError):
                peak_bytes = max(peak_bytes, files.size_bytes(folder))
    if child.returncode:
        sys.exit(f"{command[0]} failed; see {log}")
    return time.monotonic() - start, peak_bytes, log.read_text(errors="replace")


def by_hand(arguments: argparse.Namespace, model: str, engine: BuildLayout) -> tuple[float, int]:
    env = {"PYTHON": sys.executable, "CONVERTER": engine.converter, "MODEL": model, "CORES": devices.cores()}
    env |= {"CALIBRATION": arguments.calibration, "EVALUATION": arguments.evaluation}
    env |= {"PATH": f"{engine.tools}:{os.environ['PATH']}"}
    env = {name: str(value) for name, value in env.items()}
    seconds, peak_bytes, output = watched(["bash", "-c", LOOP], arguments.work / "loop", env)
    steps = Counter[str]()
    for step, start, end in re.findall(r"took (\w+) ([\d.]+) ([\d.]+)", output):
        steps[step] += float(end) - float(start)
    chunks = int(re.findall(r"over (\d+) chunks", output)[-1])
    report("The loop", seconds, peak_bytes, chunks * (LENGTH // 2 - 1), steps)
    return seconds, peak_bytes


def by_quantmill(arguments: argparse.Namespace) -> tuple[float, int]:
    texts = {"calibration": CALIBRATION_WINDOWS, "evaluation": EVALUATION_WINDOWS}
    config = {
        "models": [arguments.model],
        "corpora": {
            name: {"sources": [{"path": str(getattr(arguments, name))}], "samples": count, "length": LENGTH}
            for name, count in texts.items()
        },
        "calibration": "calibration",
        "variants": [{"method": "stock", "type": TYPES}],
        "evaluate": {"divergence": ["evaluation"]},
        "engine": {"source": str(arguments.source), "cuda": False},
    }
    folder = arguments.work / "quantmill"
    files.write_text(folder / "config/config.yaml", yaml.safe_dump(config))
    seconds, peak_bytes, _ = watched([str(Path(sys.executable).with_name("quantmill")), "run"], folder, {})
    steps = Counter[str]()
    for job in (json.loads(path.read_text()) for path in (folder / ".snakemake/metadata").rglob("*") if path.is_file()):
        steps[job["rule"], job["shellcmd"]] = job["endtime"] - job["starttime"]  # a job has a file for each output
    by_rule = Counter[str]()
    for (rule, _), taken in steps.items():
        by_rule[rule] += taken
    row = json.loads((folder / "results/catalog/catalog.json").read_text())["variants"][-1]
    report("quantmill", seconds, peak_bytes, row["divergence"]["evaluation"]["tokens"], by_rule)
    return seconds, peak_bytes


def report(name: str, seconds: float, peak_bytes: int, tokens: int, steps: Counter[str]) -> None:
    print(f"{name}: {seconds:.0f} s, {peak_bytes / 1e9:.2f} GB, {tokens} tokens scored for each file")
    print("  " + ", ".join(f"{step} {taken:.0f} s" for step, taken in steps.most_common()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id")
    for name in ("source", "calibration", "evaluation", "work"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    arguments = parser.parse_args()
    config = EngineSettings.model_validate({"source": str(arguments.source), "cuda": False})
    request = EngineRequest(config=config, identity=provision.local_identity(config))
    engine = provision.provide(request, devices.cores())[0]
    model = huggingface_hub.snapshot_download(arguments.model)
    ours = by_quantmill(arguments)
    theirs = by_hand(arguments, model, engine)
    print(f"quantmill over the loop: time {ours[0] / theirs[0]:.2f}, disk {ours[1] / theirs[1]:.2f}")


if __name__ == "__main__":
    main()
