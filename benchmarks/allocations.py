"""What llama.cpp itself would allocate for a model, from a GGUF with no data."""

import re
from typing import NamedTuple

from quantmill.errors import QuantmillError
from quantmill.fit.setup import Setup
from quantmill.records.outline import Outline
from quantmill.runtimes.llamacpp import sparse
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import process


class Allocation(NamedTuple):
    kv_bytes: float
    recurrent_bytes: float
    compute_bytes: float


def allocation(engine: Engine, outline: Outline, setup: Setup) -> Allocation:
    """On the CPU. The engine also checks that the outline has just the tensors that it expects, in their shapes."""
    options = ["-c", setup.context * setup.sequences, "-np", setup.sequences, "-ub", setup.micro_batch, "-v"]
    options += ["-fa", "on" if setup.flash_attention else "off", "-ctk", setup.cache_type, "-ctv", setup.cache_type]
    with sparse.stand_in(outline) as path:
        log = engine.run("llama-fit-params", "-m", path, *options, with_errors=True, check=False)
    if "compute buffer size" not in log:  # its exit status also says whether this machine has the memory
        raise QuantmillError(process.essence(log.splitlines()))
    first = log.split("constructing llama_context")[1]
    first = re.sub(r"(.*compute buffer size.*\n)\1", r"\1", first)  # BLAS shares the CPU's, and logs it again
    patterns = ("llama_kv_cache: size", "llama_memory_recurrent: size", "compute buffer size")
    return Allocation(*(2**20 * sum(map(float, re.findall(rf"{name} = +([\d.]+) MiB", first))) for name in patterns))
