"""This module measures prefill and decode speed in transformers, with the tests that llama-bench runs."""

import copy
import resource
import time
from statistics import fmean, stdev
from typing import Any

import torch

from quantmill.config import models
from quantmill.quant import precision
from quantmill.records.results import EngineInfo, Hardware, Speed, SpeedResult
from quantmill.system import devices

UNPACKED = "transformers unpacks these weights, so this speed tells nothing about a serving engine"

_DEPTH_STEP_TOKENS = 512


@torch.no_grad()
def measure(module: Any, wanted: models.SpeedSettings, engine: EngineInfo, note: str | None) -> SpeedResult:
    """Time a model at each depth. The settings that can be swept are llama.cpp's, and are ignored here."""
    random, vocabulary = torch.Generator().manual_seed(0), module.config.get_text_config().vocab_size

    def feed(cache: Any, count: int) -> Any:
        ids = torch.randint(vocabulary, (1, count), generator=random).to(module.device)
        output = module(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
        output.logits.cpu()  # This waits for the GPU.
        return output.cache

    def rate(filled: Any, steps: int, count: int) -> float:
        cache, start = copy.deepcopy(filled), time.perf_counter()
        for _ in range(steps):
            cache = feed(cache, count)
        return steps * count / (time.perf_counter() - start)

    feed(feed(None, wanted.prompt), 1)  # This unpacks the weights and warms up.
    device = precision.usual_device()
    gpus, runs = devices.visible_gpus() if device != "cpu" else [], []
    partial = "cpu" in getattr(module, "hf_device_map", {}).values()
    hardware = Hardware(
        cpu=devices.cpu_name(),
        threads=torch.get_num_threads(),
        gpus=gpus,
        offload="device_map=auto" if partial else None,
    )
    for depth in dict.fromkeys(wanted.depths):
        filled = None
        for start in range(0, depth, _DEPTH_STEP_TOKENS):
            filled = feed(filled, min(_DEPTH_STEP_TOKENS, depth - start))
        prefill = [rate(filled, 1, wanted.prompt) for _ in range(wanted.repetitions)]
        decode = [rate(filled, wanted.generate, 1) for _ in range(wanted.repetitions)]
        runs.append(
            Speed(
                **wanted.model_dump(include={"prompt", "generate", "repetitions"}),
                depth=depth,
                prefill_tps=fmean(prefill),
                prefill_stdev_tps=stdev(prefill),
                decode_tps=fmean(decode),
                decode_stdev_tps=stdev(decode),
                hardware=hardware,
                engine=engine,
                peak_ram_bytes=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
                peak_gpu_bytes=precision.peak_bytes(device) or None,
                note=note,
            )
        )
    return SpeedResult(runs=runs)
