"""The speed measurement times each GGUF with llama-bench, and shows vLLM's speed for the files that vLLM ran."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from quantmill.config.evaluation import SpeedSettings
from quantmill.evaluate import sweep
from quantmill.evaluate.vllm import throughput
from quantmill.jobs.backend import LLAMA_BENCH
from quantmill.jobs.costs import PYTHON_BYTES, Cost, Workload
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, HeaderUse, JobKind, retired
from quantmill.jobs.measurement import Measurement
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Link, Row
from quantmill.records.results import SpeedResult

_COLUMNS = ("prefill_tps", "prefill_stdev_tps", "decode_tps", "decode_stdev_tps")


class SpeedMeasurement(Measurement):
    name, position, requires = "speed", 4, frozenset([LLAMA_BENCH])
    new_keys = {"run_reference": (bool, Field(True, description="Time the reference too, and check its chat."))}

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        wanted = file.evaluate.speed
        if not wanted or not (file.variant or dict(file.evaluate)["run_reference"]):
            return {}
        settings = {name: value for name, value in wanted if value != [] or name == "depths"}
        names = [f"{file.name}@{gpu_type}" for gpu_type in file.evaluate.gpu_types] or [file.name]
        first, *others = (file.model.add("speed", [name], settings, **file.proven_inputs) for name in names)
        return {"speed": first, "other_speeds": others}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [*map(_fields, rows)]

    def columns(self, entry: Entry) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for speed in entry.headline_speeds():
            cells["speed_hardware"] = speed.hardware.describe()
            cells |= {"speed_runtime": speed.engine.runtime, "speed_note": speed.note}
            cells["speed_missing_cpu_features"] = " ".join(speed.engine.missing_cpu_features)
            cells |= {f"depth_{speed.depth}.{column}": getattr(speed, column) for column in _COLUMNS}
            if speed.hardware.offload:
                cells[f"depth_{speed.depth}.offload"] = f"partial: {speed.hardware.offload}"
            if speed.fastest:
                cells[f"depth_{speed.depth}.settings"] = f"fastest: {speed.settings.describe()}"
        for speed in entry.source_speed:
            cells |= {f"depth_{speed.depth}.source_{column}": getattr(speed, column) for column in _COLUMNS}
        return cells


def _results(links: Sequence[Link | None]) -> list[SpeedResult]:
    found = (link.find(SpeedResult) for link in links if link)
    return [result for result in found if result]


def _fields(row: Row) -> dict[str, Any]:
    own = _results([row.speed, *row.other_speeds])
    source = _results([row.source_speed, *row.other_source_speeds])
    served = [run.alone() for run in throughput.runs_of(row) if run.concurrency == 1]
    return {
        "speed": [run for result in own for run in result.runs] + served,
        "skipped_speed": [skip for result in own for skip in result.skipped],
        "source_speed": [run for result in source for run in result.runs],
    }


def _bench(job: Job) -> SpeedResult:
    """Time a file with llama-bench."""
    return sweep.measure(job.engine, job.file("file"), SpeedSettings.model_validate(job.spec.settings))


def _seconds(work: Workload) -> float:
    """Estimate the time of all the tests. A generated token takes as long as six that are read."""
    settings = work.spec.settings
    combinations = math.prod(
        len(values) for key, values in settings.items() if isinstance(values, list) and key != "depths"
    )
    tokens = settings["repetitions"] * (settings["prompt"] + 6 * settings["generate"])
    total = combinations * sum(tokens + 2 * depth for depth in settings["depths"])
    steps: int = combinations * len(settings["depths"]) * settings["repetitions"] * settings["generate"]
    prompts = total - 6 * steps
    return work.running_seconds(prompts) + work.running_seconds(steps, passes=steps) + 5 * steps * work.token_seconds


REGISTERED = (
    SpeedMeasurement(),
    JobKind(
        "speed",
        ("model", "variant"),
        _bench,
        SpeedResult,
        lambda work: Cost(0, work.file_bytes + PYTHON_BYTES, _seconds(work)),
        gpu=GpuUse.WHOLE_MODEL,
        exclusive=True,
        tool=("llama-bench", ("-d", "jsonl")),
        reads_header=lambda _: HeaderUse.ARCHITECTURE,
    ),
    retired("timing", ("model", "variant"), SpeedResult),  # It timed safetensors variants in transformers.
)
