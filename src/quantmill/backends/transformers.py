"""This backend runs safetensors variants in transformers, which it imports only when a job runs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from quantmill.backends import placement
from quantmill.config.methods import SAFETENSORS
from quantmill.errors import QuantmillError, one_line
from quantmill.jobs.backend import TORCH, Backend
from quantmill.jobs.costs import TORCH_BYTES, Workload
from quantmill.jobs.harness import Job
from quantmill.model.tokenizer import Tokenizer
from quantmill.records.jobs import Spec
from quantmill.records.results import EngineInfo, FileResult, WeightsResult
from quantmill.runtimes.runtime import Opener, Runtime


def measuring_dtype(job: Job, role: str = "file") -> str | None:
    """Return the dtype in which the job loads the model of this parent, or None if it is too large and is walked."""
    from quantmill.runtimes.transformers import whole_model

    parameters, machine = job.result(role, FileResult).parameters, whole_model.free_machine()
    if placement.is_walked(parameters, machine, generating=placement.generates(job.spec)):
        return None
    return "float32" if placement.runs_in_float32(parameters, machine) else "auto"


def _runtime(source: str, *, dtype: str | None, trust_remote_code: bool) -> Runtime:
    from quantmill.runtimes.transformers import whole_model
    from quantmill.runtimes.transformers.runtime import TransformersRuntime
    from quantmill.runtimes.transformers.walked import WalkedRuntime

    if dtype:
        return TransformersRuntime(whole_model.load(source, dtype=dtype, trust_remote_code=trust_remote_code))
    walked = WalkedRuntime(Path(source), trust_remote_code=trust_remote_code)
    walked.quantize_activations()
    return walked


def is_unconverted(spec: Spec) -> bool:
    """Say whether the job has a reference that is the source's own safetensors."""
    return "reference" in spec.parents and spec.parents["reference"].kind.format == SAFETENSORS


def reference_runtime(job: Job) -> Runtime:
    trusted = job.result("weights", WeightsResult).trust_remote_code
    return _runtime(str(job.file("reference")), dtype=measuring_dtype(job, "reference"), trust_remote_code=trusted)


def _options(job: Job) -> dict[str, Any]:
    return {"dtype": measuring_dtype(job), "trust_remote_code": job.result("weights", WeightsResult).trust_remote_code}


def _is_walked(work: Workload) -> bool:
    return placement.is_walked(work.counts.parameters, work.machine, generating=placement.generates(work.spec))


def read_tokenizer(source: str, *, trust_remote_code: bool) -> tuple[Tokenizer, int]:
    """Return a transformers model's tokenizer, and the length of its context."""
    from lm_eval.models.utils import resolve_max_length
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise QuantmillError(f"cannot load {source} ({one_line(error)}); name a GGUF, a folder or a Hub id") from error
    return Tokenizer(tokenizer), resolve_max_length(config, tokenizer)


@contextmanager
def open_folder(source: str, *, dtype: str | None, trust_remote_code: bool) -> Iterator[tuple[Opener, Tokenizer, int]]:
    """Open any transformers model as `Backend.open` opens a job's file. Without a dtype it is walked."""
    tokenizer, context = read_tokenizer(source, trust_remote_code=trust_remote_code)
    loaded = _runtime(source, dtype=dtype, trust_remote_code=trust_remote_code)
    yield lambda _size: nullcontext(loaded), tokenizer, context


class Transformers(Backend):
    format, capabilities, inputs = SAFETENSORS, frozenset([TORCH]), ("weights", "file", "reload")

    def info(self, job: Job) -> EngineInfo:
        from quantmill.runtimes.transformers import whole_model

        return whole_model.engine_info(measuring_dtype(job))

    def identity(self, job: Job) -> object:
        return self.info(job).model_dump() | ({"header": job.spec.header} if job.spec.header else {})

    def scorers(self, job: Job, length: int) -> AbstractContextManager[Sequence[Runtime]]:
        return nullcontext([_runtime(str(job.file("file")), **_options(job))])

    def open(self, job: Job) -> AbstractContextManager[tuple[Opener, Tokenizer, int]]:
        return open_folder(str(job.file("file")), **_options(job))

    def memory_bytes(self, work: Workload) -> int:
        """What the GPUs hold passes through the host a tensor at a time."""
        if _is_walked(work):
            return placement.walk_bytes(work)
        weight_bytes = 4 if placement.runs_in_float32(work.counts.parameters, work.machine) else 2
        held_bytes = max(weight_bytes * work.counts.parameters - int(work.machine.gpu_room_bytes), 0)
        return work.file_bytes + TORCH_BYTES + max(held_bytes, 8 * work.counts.largest * work.gpu)

    def mapped_bytes(self, work: Workload) -> int:
        return 0 if _is_walked(work) else work.file_bytes

    def gpu_bytes(self, work: Workload) -> int:
        return placement.walk_bytes(work) if _is_walked(work) else 2 * work.counts.parameters

    def reading_seconds(self, work: Workload, tokens: float, passes: float) -> float:
        if _is_walked(work):
            return placement.walk_seconds(work, tokens)
        return work.fetching_seconds(2 * work.counts.parameters, tokens, passes)


REGISTERED = (Transformers(),)
