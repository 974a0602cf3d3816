"""This job times vLLM while it answers several requests at once."""

import json
import time
from collections.abc import Iterable, Sequence
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import numpy as np

from quantmill.backends import vllm
from quantmill.backends.vllm import Loaded
from quantmill.config.evaluation import SpeedSettings
from quantmill.errors import QuantmillError
from quantmill.jobs.harness import Job
from quantmill.records.jobs import Row
from quantmill.records.results import FileResult, Hardware
from quantmill.records.vllm import LOAD, VLLM, Environment, LoadResult, Serving, ServingResult
from quantmill.runtimes.vllm import placement
from quantmill.runtimes.vllm.client import Client, Output, VllmRequest
from quantmill.system import devices
from quantmill.system.machine import this_machine


class Timed(NamedTuple):
    """These are the figures of one request. Its times count from when it was sent."""

    read_tokens: int
    written_tokens: int  # This many came after its first output.
    first_seconds: float
    last_seconds: float


def timed(outputs: Iterable[Output], prompt_tokens: int, start: float) -> list[Timed]:
    found: dict[int, Timed] = {}
    for output in outputs:
        seconds = output.time - start
        if known := found.get(output.request):
            written = known.written_tokens + len(output.tokens)
            found[output.request] = known._replace(written_tokens=written, last_seconds=seconds)
        else:
            found[output.request] = Timed(prompt_tokens - output.cached, 0, seconds, seconds)
    return list(found.values())


def figures(rounds: Sequence[Sequence[Timed]], generated: int) -> dict[str, float]:
    """Summarize rounds of simultaneous requests, each of which was answered with this many tokens."""
    rates = {
        "prefill": [fmean(each.read_tokens / each.first_seconds for each in own) for own in rounds],
        "decode": [
            sum(each.written_tokens for each in own) / sum(each.last_seconds - each.first_seconds for each in own)
            for own in rounds
        ],
        "throughput": [len(own) * generated / max(each.last_seconds for each in own) for own in rounds],
    }
    requests = [each for own in rounds for each in own]
    return {
        **{f"{name}_tps": fmean(values) for name, values in rates.items()},
        **{f"{name}_stdev_tps": stdev(values) for name, values in rates.items()},
        "first_token_seconds": median(each.first_seconds for each in requests),
        "latency_seconds": median(each.last_seconds for each in requests),
        "slowest_seconds": max(each.last_seconds for each in requests),
    }


def runs_of(row: Row) -> list[Serving]:
    results = (link.find(ServingResult) for link in getattr(row, "serving", ()))
    return [run for result in results if result for run in result.runs]


def measure(job: Job) -> ServingResult:
    """Time a file in vLLM, if it was loaded there."""
    if job.result(LOAD, LoadResult).status != "loaded":
        return ServingResult(runs=[])
    counts, wanted = job.spec.settings["concurrency"], SpeedSettings.model_validate(job.spec.settings["speed"])
    length, config = max(wanted.depths, default=0) + wanted.prompt + wanted.generate + 1, vllm.text_config(job)
    if length - 1 > (context := config.get("max_position_embeddings") or length):
        raise QuantmillError(f"evaluate.speed: its {length - 1} tokens exceed the model's {context}; lower them")
    gpus = placement.gpus_for(job.result("file", FileResult).bytes, this_machine())
    random = np.random.default_rng(0)
    with vllm.load(job, length, max(counts), scores=False, gpus=gpus) as loaded:
        facts = wanted.model_dump(include={"prompt", "generate", "repetitions"}) | _conditions(job, loaded)
        runs = []
        for depth in dict.fromkeys(wanted.depths):
            for count in counts:
                pasts = random.integers(config["vocab_size"], size=(count, depth))
                prompts = random.integers(config["vocab_size"], size=(1 + wanted.repetitions, count, wanted.prompt))
                # The first round warms up, and leaves each request's past in the cache.
                _, *rounds = (_round(loaded.client, np.hstack([pasts, own]).tolist(), wanted) for own in prompts)
                found = figures(rounds, wanted.generate + 1)
                runs.append(Serving.model_validate(facts | found | {"depth": depth, "concurrency": count}))
    return ServingResult(runs=runs)


def _round(client: Client, prompts: Sequence[Sequence[int]], wanted: SpeedSettings) -> list[Timed]:
    """Send all requests at once. The first token of an answer comes with the prefill, and `generate` more follow."""
    sampling = {"max_tokens": wanted.generate + 1, "temperature": 0, "ignore_eos": True}
    start = time.monotonic()
    return timed(
        client.run([VllmRequest(prompt, sampling) for prompt in prompts], len(prompts)), len(prompts[0]), start
    )


def _conditions(job: Job, loaded: Loaded) -> dict[str, Any]:
    """Describe the hardware and the settings that the file is timed with."""
    given, options = loaded.arguments, job.result(VLLM, Environment).options
    stages, spilled = given.get("pipeline_parallel_size", 1), given.get("cpu_offload_gb")
    names = [] if loaded.engine.backend == "CPU" else devices.visible_gpus() or [f"a {loaded.engine.backend} device"]
    hardware = Hardware(
        cpu=devices.cpu_name(),
        threads=job.threads,
        gpus=names * stages * given.get("tensor_parallel_size", 1) if len(names) == 1 else names,
        offload=f"cpu_offload_gb={spilled}" if spilled else None,
    )
    listed = ", ".join(f"{name}={json.dumps(value)}" for name, value in options.items())
    return {
        "hardware": hardware,
        "engine": loaded.engine,
        "pipeline_stages": stages,
        "cache_type": "fp8" if str(given.get("kv_cache_dtype")).startswith("fp8") else "f16",
        "note": f"Its engine had the options {listed}" if options else None,
    }
