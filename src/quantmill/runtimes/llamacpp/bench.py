"""This module runs llama-bench, and reads its speeds and its peak memory."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from quantmill.errors import QuantmillError
from quantmill.records.results import Settings
from quantmill.runtimes.llamacpp.engine import ALL_LAYERS, Engine, Offload

_GPU_BUFFER = re.compile(r": +(?!CPU|AMX|\w+_Host)\w+ +(?:model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_FIELDS = ("avg_ts", "stddev_ts", "flash_attn")


class Bench(NamedTuple):
    tests: list[dict[str, Any]]  # There is one test for prefill and one for decode.
    peak_ram_bytes: int
    peak_gpu_bytes: int | None


def run(
    engine: Engine,
    model: Path,
    offload: Offload | None,
    settings: Settings = Settings(),  # noqa: B008
    *,
    prompt: int,
    generate: int,
    depth: int,
    repetitions: int,
) -> Bench:
    """Time a model. Without an `offload`, every layer goes to the GPUs unless the settings give a number."""
    if offload is None and settings.gpu_layers is None:
        offload = Offload(gpu_layers=ALL_LAYERS if engine.gpus else 0)
    command = ["-m", model.name, "-p", prompt, "-n", generate, "-d", depth]
    command += ["-r", repetitions, "-t", engine.threads, "-o", "jsonl", *settings.arguments(bench=True)]
    if offload:
        command += offload.arguments(bench=True)
    if engine.gpus:
        command.append("-v")
    # A comma in the path of a folder would be read as a list of models.
    output, peak_bytes = engine.measure("llama-bench", *command, cwd=model.parent, with_errors=True)
    tests = [json.loads(found) for found in re.findall(r'\{".*"n_gen".*\}', output)]
    for field in (field for field in _FIELDS if not (tests and all(field in test for test in tests))):
        raise QuantmillError(f"engine: the llama-bench of {engine.version} prints no JSON with {field}; use another")
    if settings.flash_attention is not None and any(test["flash_attn"] != settings.flash_attention for test in tests):
        raise QuantmillError("llama-bench ignored the setting for flash attention; use another version")
    # The weights are loaded once, and each test has a context of its own.
    loading, *contexts = (
        sum(map(float, _GPU_BUFFER.findall(part))) for part in output.split("constructing llama_context")
    )
    # A log in another format must give no figure rather than a wrong one.
    known = engine.gpus and contexts and "buffer size =" in output
    return Bench(tests, peak_bytes, int((loading + max(contexts)) * 2**20) if known else None)
