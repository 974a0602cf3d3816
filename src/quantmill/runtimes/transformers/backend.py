"""This backend runs safetensors variants in transformers, which it imports only when a job runs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from quantmill.errors import QuantmillError, one_line
from quantmill.jobs.costs import TORCH_BYTES, Workload
from quantmill.jobs.harness import Job
from quantmill.model.tokenizer import Tokenizer
from quantmill.records.results import EngineInfo, FileResult, WeightsResult
from quantmill.registry.backend import TORCH, Backend
from quantmill.registry.method import SAFETENSORS
from quantmill.runtimes.runtime import Opener, Runtime
from quantmill.system import devices


def runs_in_float32(parameters: int, *, gpu: bool) -> bool:
    """Say whether the job's memory has ample room for float32, which most CPUs run far faster than 16 bits."""
    return not gpu and 8 * parameters < devices.ram_bytes()


def loading_options(job: Job) -> dict[str, Any]:
    """Return the arguments with which `loading.load` loads the job's file."""
    from quantmill.runtimes.transformers import loading

    dtype = loading.measuring_dtype(job.result("file", FileResult).parameters)
    return {"dtype": dtype, "trust_remote_code": job.result("weights", WeightsResult).trust_remote_code}


@contextmanager
def open_folder(source: str, *, dtype: str, trust_remote_code: bool) -> Iterator[tuple[Opener, Tokenizer, int]]:
    """Open any transformers model as `Backend.open` opens a job's file."""
    from lm_eval.models.utils import resolve_max_length
    from transformers import AutoConfig, AutoTokenizer

    from quantmill.runtimes.transformers import loading
    from quantmill.runtimes.transformers.runtime import TransformersRuntime

    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise QuantmillError(f"cannot load {source} ({one_line(error)}); name a GGUF, a folder or a Hub id") from error
    loaded = TransformersRuntime(loading.load(source, dtype=dtype, trust_remote_code=trust_remote_code))
    yield lambda _size: nullcontext(loaded), Tokenizer(tokenizer), resolve_max_length(config, tokenizer)


class Transformers(Backend):
    format, capabilities, inputs = SAFETENSORS, frozenset([TORCH]), ("weights", "file", "reload")

    def info(self, job: Job) -> EngineInfo:
        from quantmill.runtimes.transformers import loading

        return loading.engine_info(loading_options(job)["dtype"])

    def identity(self, job: Job) -> object:
        return self.info(job).model_dump()

    def scorers(self, job: Job, length: int) -> AbstractContextManager[Sequence[Runtime]]:
        from quantmill.runtimes.transformers import loading
        from quantmill.runtimes.transformers.runtime import TransformersRuntime

        return nullcontext([TransformersRuntime(loading.load(job.file("file"), **loading_options(job)))])

    def open(self, job: Job) -> AbstractContextManager[tuple[Opener, Tokenizer, int]]:
        return open_folder(str(job.file("file")), **loading_options(job))

    def memory_bytes(self, work: Workload) -> int:
        weight_bytes = 4 if runs_in_float32(work.counts.parameters, gpu=work.gpu) else 2
        return work.file_bytes + TORCH_BYTES + weight_bytes * work.counts.parameters

    def gpu_bytes(self, work: Workload) -> int:
        return 2 * work.counts.parameters


REGISTERED = (Transformers(),)
