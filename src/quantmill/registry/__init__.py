"""This package lists the job kinds, methods, measurements and backends that quantmill has.

Each module in `MODULES` offers its entries in a tuple named `REGISTERED`. The modules are imported on first use, and
none of them may import torch or transformers at its top, because planning a run reads them all.
"""

from functools import cache
from importlib import import_module
from typing import Any

from quantmill.registry.backend import Backend, Runner
from quantmill.registry.job_kind import JobKind
from quantmill.registry.measurement import Measurement
from quantmill.registry.method import Method

__all__ = ["Backend", "JobKind", "Measurement", "Method", "Runner"]

MODULES = [
    "quantmill.steps.engines",
    "quantmill.steps.sources",
    "quantmill.steps.adapters",
    "quantmill.steps.unconverted",
    "quantmill.steps.corpora",
    "quantmill.steps.experts",
    "quantmill.steps.padding",
    "quantmill.runtimes.llamacpp.backend",
    "quantmill.runtimes.transformers.backend",
    "quantmill.runtimes.vllm.backend",
    "quantmill.runtimes.mlx.backend",
    "quantmill.methods.stock",
    "quantmill.methods.custom",
    "quantmill.methods.tuned.method",
    "quantmill.methods.tuned.importance",
    "quantmill.methods.safetensors.method",
    "quantmill.methods.eight_bit",
    "quantmill.methods.rtn",
    "quantmill.methods.gptq",
    "quantmill.methods.awq",
    "quantmill.methods.four_bit",
    "quantmill.methods.adaptive",
    "quantmill.methods.sinq",
    "quantmill.methods.folded",
    "quantmill.methods.existing",
    "quantmill.methods.mlx.method",
    "quantmill.evaluate.divergence",
    "quantmill.evaluate.speed",
    "quantmill.evaluate.long_context",
    "quantmill.evaluate.chat",
    "quantmill.evaluate.tasks.measurement",
    "quantmill.evaluate.against_stock",
    "quantmill.evaluate.assistant.measurement",
    "quantmill.evaluate.vision.measurement",
    "quantmill.evaluate.vision.calibration",
    "quantmill.steps.headers",
    "quantmill.steps.uploads",
    "quantmill.evaluate.speculative.measurement",
    "quantmill.evaluate.vllm.measurement",
    "quantmill.evaluate.mlx_check",
    "quantmill.steps.outputs",
]


@cache
def _registered(base: type) -> list[Any]:
    return [entry for name in MODULES for entry in import_module(name).REGISTERED if isinstance(entry, base)]


@cache
def job_kinds() -> dict[str, JobKind]:
    return {kind.name: kind for kind in _registered(JobKind)}


@cache
def methods() -> dict[str, dict[str, Method]]:
    """Return the methods by name, and then by the format that they write. A method's first format is its default."""
    found: dict[str, dict[str, Method]] = {}
    for method in _registered(Method):
        found.setdefault(method.name, {})[method.format] = method
    return found


def measurements() -> list[Measurement]:
    """Return the measurements in the order in which their jobs are planned."""
    return _registered(Measurement)


def shown_measurements() -> list[Measurement]:
    """Return the measurements in the order in which the catalog shows them."""
    return sorted(measurements(), key=lambda measurement: measurement.position)


def backend_for(file_format: str | None) -> Backend:
    """Return the backend that runs files of this format."""
    return next(backend for backend in list[Backend](_registered(Backend)) if backend.format == file_format)


def runner_for(name: str) -> Runner:
    """Return the backend of this format, or the server of this name."""
    return next(runner for runner in list[Runner](_registered(Runner)) if runner.format == name)
