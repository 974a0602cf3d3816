"""Every job kind, method, measurement and backend is found through this list of modules.

Each module in `MODULES` offers its entries in a tuple named `REGISTERED`. The modules are imported on first use, and
none of them may import torch or transformers at its top, because planning a run reads them all.
"""

from functools import cache
from importlib import import_module
from typing import Any

MODULES = [
    "quantmill.sources.engines",
    "quantmill.sources.conversion",
    "quantmill.sources.adapters",
    "quantmill.sources.unconverted",
    "quantmill.sources.corpora",
    "quantmill.sources.experts",
    "quantmill.sources.derived",
    "quantmill.backends.llamacpp",
    "quantmill.backends.transformers",
    "quantmill.backends.vllm",
    "quantmill.backends.mlx",
    "quantmill.methods.stock",
    "quantmill.methods.custom",
    "quantmill.methods.statistics",
    "quantmill.methods.tuned.method",
    "quantmill.methods.tuned.importance",
    "quantmill.methods.safetensors.jobs",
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
    "quantmill.sources.headers",
    "quantmill.release.upload_jobs",
    "quantmill.evaluate.speculative.measurement",
    "quantmill.evaluate.vllm.measurement",
    "quantmill.evaluate.mlx_check",
    "quantmill.release.jobs",
]


@cache
def registered(base: type) -> list[Any]:
    """Return the entries that are instances of this class, in the order of their modules."""
    return [entry for name in MODULES for entry in import_module(name).REGISTERED if isinstance(entry, base)]
