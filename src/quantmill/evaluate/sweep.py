"""This module measures prefill and decode speed with llama-bench, for each combination of a sweep's settings."""

import itertools
import sys
from pathlib import Path
from typing import Any

from quantmill.config.evaluation import SpeedSettings
from quantmill.config.gguf_types import CACHE_BITS
from quantmill.errors import QuantmillError
from quantmill.fit.anatomy import Anatomy, anatomy
from quantmill.records.results import Hardware, Settings, Skipped, Speed, SpeedResult
from quantmill.runtimes.llamacpp import bench, gguf_files
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import devices

_DEFAULT_BATCH = 2048  # This is llama.cpp's default.


def measure(engine: Engine, model: Path, wanted: SpeedSettings) -> SpeedResult:
    """Time a file. A sweep skips the combinations that cannot run, and fails only if none can."""
    swept = {key: values for key in Settings.model_fields if (values := getattr(wanted, key))}
    if not swept:
        return SpeedResult(
            runs=[_time(engine, model, wanted, depth, Settings()) for depth in dict.fromkeys(wanted.depths)]
        )
    shape = anatomy(gguf_files.outline(engine, model)[0])
    combinations = [_settings(dict(zip(swept, values, strict=True))) for values in itertools.product(*swept.values())]
    runs, skipped = [], []
    for depth in dict.fromkeys(wanted.depths):
        timed = []
        for settings in {settings.describe(): settings for settings in combinations}.values():
            try:
                _check(settings, shape, len(engine.gpus))
                timed.append(_time(engine, model, wanted, depth, settings))
            except QuantmillError as error:
                print(f"Skipping {settings.describe()} at depth {depth}: {error}", file=sys.stderr)
                skipped.append(Skipped(depth=depth, settings=settings, reason=str(error)))
        for run in timed:
            best = [
                test for test in ("prefill", "decode") if run is max(timed, key=lambda r: getattr(r, f"{test}_tps"))
            ]
            runs.append(run.model_copy(update={"fastest": best}))
    if not runs:
        raise QuantmillError(f"no combination in evaluate.speed can run ({skipped[0].reason}); change its lists")
    return SpeedResult(runs=runs, skipped=skipped)


def _settings(values: dict[str, object]) -> Settings:
    """Return one combination's settings. A quantized KV cache turns flash attention on unless the sweep sets it."""
    quantized = CACHE_BITS[str(values.get("cache_type", "f16"))] < 16
    return Settings.model_validate(({"flash_attention": True} if quantized else {}) | values)


def _check(settings: Settings, model: Anatomy, gpus: int) -> None:
    quantized, split = CACHE_BITS[settings.cache_type or "f16"] < 16, settings.tensor_split
    problems = {
        "the micro-batch is larger than the batch": (settings.micro_batch or 0) > (settings.batch or _DEFAULT_BATCH),
        "a quantized cache needs flash attention": quantized and not settings.flash_attention,
        "the model's heads do not divide into the cache's blocks": quantized and not model.quantizable_cache,
        "the model has no experts": settings.cpu_experts and not model.experts,
        "there is no GPU": not gpus and (settings.gpu_layers or settings.cpu_experts or split),
        f"the split is not one for {gpus} GPUs": split and (len(split) != gpus or not any(split)),
    }
    if problem := next((problem for problem, found in problems.items() if found), None):
        raise QuantmillError(problem)


def _time(engine: Engine, model: Path, wanted: SpeedSettings, depth: int, settings: Settings) -> Speed:
    # A deeper context leaves less room for weights, so each depth gets its own placement, unless the sweep sets one.
    placed = (settings.gpu_layers, settings.tensor_split, settings.cpu_experts) != (None, None, None)
    offload = None if placed else engine.offload(model, depth + max(wanted.prompt, wanted.generate), settings=settings)
    sizes: dict[str, Any]
    sizes = {"prompt": wanted.prompt, "generate": wanted.generate, "depth": depth, "repetitions": wanted.repetitions}
    found = bench.run(engine, model, offload, settings, **sizes)
    if len(found.tests) != 2:
        raise QuantmillError(f"llama-bench gave {len(found.tests)} results at depth {depth}, not 2; see its log")
    prefill, decode = sorted(found.tests, key=lambda result: result["n_gen"])
    return Speed(
        **sizes,
        prefill_tps=prefill["avg_ts"],
        prefill_stdev_tps=prefill["stddev_ts"],
        decode_tps=decode["avg_ts"],
        decode_stdev_tps=decode["stddev_ts"],
        hardware=Hardware(
            cpu=devices.cpu_name(),
            threads=engine.threads,
            gpus=engine.gpus,
            offload=" ".join(offload.arguments()) if engine.gpus and offload and offload.partial else None,
        ),
        engine=engine.info,
        settings=settings,
        peak_ram_bytes=found.peak_ram_bytes,
        peak_gpu_bytes=found.peak_gpu_bytes,
    )
