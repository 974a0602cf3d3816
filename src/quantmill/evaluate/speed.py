"""Prefill and decode speed, from llama-bench."""

from pathlib import Path

from quantmill import devices
from quantmill.config import models
from quantmill.engine import tools
from quantmill.engine.core import Engine
from quantmill.errors import QuantmillError
from quantmill.records.results import Hardware, Speed


def measure(engine: Engine, model: Path, settings: models.Speed) -> list[Speed]:
    runs = []
    for depth in dict.fromkeys(settings.depths):
        # A deeper context leaves less room for weights, so each depth gets its own placement.
        offload = engine.offload(model, depth + max(settings.prompt, settings.generate))
        results = tools.bench(
            engine,
            model,
            offload,
            prompt=settings.prompt,
            generate=settings.generate,
            depth=depth,
            repetitions=settings.repetitions,
        )
        if len(results) != 2:
            raise QuantmillError(f"llama-bench gave {len(results)} results at depth {depth}, not 2; see its log")
        prefill, decode = sorted(results, key=lambda result: result["n_gen"])
        runs.append(
            Speed(
                depth=depth,
                prompt=settings.prompt,
                generate=settings.generate,
                prefill_tps=prefill["avg_ts"],
                prefill_stdev_tps=prefill["stddev_ts"],
                decode_tps=decode["avg_ts"],
                decode_stdev_tps=decode["stddev_ts"],
                repetitions=settings.repetitions,
                hardware=Hardware(
                    cpu=devices.cpu_name(),
                    threads=engine.threads,
                    gpus=engine.gpus,
                    offload=" ".join(offload.arguments()) if engine.gpus and offload.partial else None,
                ),
                engine=engine.info,
            )
        )
    return runs
