"""This measurement gives the prefill and decode speed of each file, on the backend that runs it."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from quantmill import paths
from quantmill.backends import placement
from quantmill.backends.transformers import measuring_dtype
from quantmill.config.methods import MLX, SAFETENSORS
from quantmill.config.models import SpeedSettings
from quantmill.evaluate import sweep
from quantmill.evaluate.vllm import prerequisites, throughput
from quantmill.jobs.backend import LLAMA_BENCH
from quantmill.jobs.costs import PYTHON_BYTES, TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, HeaderUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.model import folder
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Link, Row
from quantmill.records.results import Settings, Skipped, SpeedResult, WeightsResult

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedFile


_COLUMNS = ("prefill_tps", "prefill_stdev_tps", "decode_tps", "decode_stdev_tps")
_TOO_LARGE = "the unpacked model is too large for transformers to load on this hardware"


class SpeedMeasurement(Measurement):
    name, position = "speed", 4

    def add_jobs(self, file: "PlannedFile") -> dict[str, Any]:
        # vLLM times the files that it is given, and the speed of an MLX folder shows only on a Mac.
        if not (wanted := file.evaluate.speed) or prerequisites.inputs(file) or file.backend.format == MLX:
            return {}

        def timed(
            field: str, kind: str, name: str, settings: dict[str, Any], inputs: dict[str, Link]
        ) -> dict[str, Any]:
            names = [f"{name}@{gpu_type}" for gpu_type in file.evaluate.gpu_types] or [name]
            first, *others = (file.model.add(kind, [each], settings, **inputs) for each in names)
            return {field: first, f"other_{field}s": others}

        if LLAMA_BENCH in file.backend.capabilities:
            settings = {name: value for name, value in wanted if value != [] or name == "depths"}
            return timed("speed", "speed", file.name, settings, file.proven_inputs)
        # A speed in transformers means something only beside that of the source there.
        sizes = wanted.model_dump(include={"prompt", "generate", "depths", "repetitions"})
        source = {"weights": file.model.walkable(), "reference": file.model.proven["reference"]}
        if not file.variant:
            return timed("speed", "timing", file.name, sizes, source)
        own = timed("speed", "timing", file.name, sizes, file.inputs | source)
        return own | timed("source_speed", "timing", paths.REFERENCE_NAME, sizes, source)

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


def _fields(row: Row) -> dict[str, Any]:
    own, source = (
        [result for link in links if link and (result := link.find(SpeedResult))]
        for links in ([row.speed, *row.other_speeds], [row.source_speed, *row.other_source_speeds])
    )
    served = [run.alone() for run in throughput.runs_of(row) if run.concurrency == 1]
    return {
        "speed": [run for result in own for run in result.runs] + served,
        "skipped_speed": [skip for result in own for skip in result.skipped],
        "source_speed": [run for result in source for run in result.runs],
    }


def _bench(job: Job) -> SpeedResult:
    """Time a file with llama-bench."""
    return sweep.measure(job.engine, job.file("file"), SpeedSettings.model_validate(job.spec.settings))


def _time_in_transformers(job: Job) -> SpeedResult:
    """Time a safetensors variant, or its source, in transformers."""
    from quantmill.evaluate import timing
    from quantmill.runtimes.transformers import whole_model

    weights, is_variant = job.result("weights", WeightsResult), "file" in job.spec.parents
    wanted = SpeedSettings.model_validate(job.spec.settings)
    if (dtype := measuring_dtype(job, "reference")) is None:
        skipped = [
            Skipped(depth=depth, settings=Settings(), reason=_TOO_LARGE) for depth in dict.fromkeys(wanted.depths)
        ]
        return SpeedResult(runs=[], skipped=skipped)
    note = timing.UNPACKED if is_variant or weights.pin.shape.quantization else None
    with nullcontext(job.file("file")) if is_variant else folder.view(weights, "source", weights=True) as path:
        module = whole_model.load(path, dtype=dtype, trust_remote_code=weights.trust_remote_code)
        return timing.measure(module, wanted, whole_model.engine_info(dtype), note)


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


def _timing_cost(work: Workload) -> Cost:
    if placement.is_walked(work.counts.parameters, work.machine):  # The job then only records that it is skipped.
        return Cost(0, TORCH_BYTES, 5)
    return Cost(0, work.loaded_bytes, 5 + 2 * _seconds(work))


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
    JobKind(
        "timing",
        ("model", "variant"),
        _time_in_transformers,
        SpeedResult,
        _timing_cost,
        runs=SAFETENSORS,
        reads_header=lambda _: HeaderUse.ARCHITECTURE,
        gpu=GpuUse.WHOLE_MODEL,
        exclusive=True,
    ),
)
