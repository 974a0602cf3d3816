"""This backend loads a job's safetensors file in vLLM, with the settings that the job's purpose needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from quantmill.errors import QuantmillError, suggestion
from quantmill.jobs.backend import Runner
from quantmill.jobs.costs import Workload
from quantmill.jobs.harness import Job
from quantmill.model import folder
from quantmill.records.results import EngineInfo, FileResult, WeightsResult
from quantmill.records.vllm import LOAD, VLLM, Card, Environment, LoadResult
from quantmill.runtimes.vllm import client, environment, placement
from quantmill.runtimes.vllm.client import Client, VllmError
from quantmill.system import devices

CARDS = {"A100": 80, "H100": 90, "B200": 100}  # These are their compute capabilities.
PROCESS_BYTES = 2 * 10**9  # Each of vLLM's processes takes this much of the host's memory.

_STARTING_SECONDS = 40
_OTHER_VLLM = f"repair its environment, or use vLLM {environment.RELEASE}"
_CPU_CACHE_TOKENS = 8192  # Unless they are timed, requests on a CPU take turns with a cache of about this size.
_IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# vLLM sets no memory aside for a prompt's logits, so its batches are small and it leaves some of each GPU free.
_SCORING = {"max_num_batched_tokens": 1024, "gpu_memory_utilization": 0.85, "enable_prefix_caching": False}
_SCORING |= {"enforce_eager": True, "max_logprobs": -1}


@dataclass
class Loaded:
    client: Client
    engine: EngineInfo
    arguments: Mapping[str, Any]  # vLLM's engine was given these.


def text_config(job: Job) -> dict[str, Any]:
    return folder.text_config(folder.read_json(job.file("file") / "config.json"))


def _model(job: Job) -> dict[str, Any]:
    trusted = job.result("weights", WeightsResult).trust_remote_code
    return {"model": str(job.file("file").absolute()), "trust_remote_code": trusted, "language_model_only": True}


def _describe(worker: Client) -> tuple[str, list[str]]:
    try:
        device, arguments = worker.call("describe")
    except VllmError as error:
        raise QuantmillError(f"vLLM does not start ({error}); {_OTHER_VLLM}") from error
    return device, arguments


@contextmanager
def load(job: Job, length: int, sequences: int, *, scores: bool, gpus: int | None = None) -> Iterator[Loaded]:
    """Load the job's file for requests of up to `length` tokens, by default on all the GPUs that the job sees.

    An engine that `scores` prompts is not compiled, as that would take longer than it saves.
    """
    found, config = job.result(VLLM, Environment), text_config(job)
    options, is_timed = found.options, job.spec.kind.exclusive
    # The token that ends a request is never read, so it may lie beyond the model's context.
    variables = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"} | ({} if is_timed else _IN_ONE_PROCESS)
    with client.start(environment.provide(found), variables) as worker:
        device, known = _describe(worker)
        if unknown := next((name for name in options if name not in known), None):
            raise QuantmillError(f'vllm.options: this vLLM has no "{unknown}"; {suggestion(unknown, known)}')
        if not device:
            raise VllmError("this build of vLLM needs a GPU, and finds none")
        arguments = {"max_model_len": length, "max_num_seqs": sequences, "disable_log_stats": True} | _model(job)
        arguments |= _SCORING if scores else {}
        if device == "cpu":
            held = sequences if is_timed else min(sequences, 1 + _CPU_CACHE_TOKENS // length)
            arguments["kv_cache_memory_bytes"] = placement.cpu_cache_bytes(config, length, held)
        elif not any(name.endswith("_parallel_size") for name in options):
            made = job.result("file", FileResult).quantization
            count = gpus or len(devices.gpu_ids())
            arguments |= placement.divide(config, made.group_size if made else None, count)._asdict()
        try:
            worker.call("load", arguments | options)
            yield Loaded(worker, environment.info(found, device), arguments | options)
        except VllmError as error:
            error.on_gpu = device != "cpu"
            raise


@contextmanager
def selector(found: Environment) -> Iterator[Client]:
    """Yield a worker for `select`. Any build of vLLM can choose kernels with its platform set to the CPU."""
    with client.start(environment.provide(found), _IN_ONE_PROCESS | {"VLLM_TARGET_DEVICE": "cpu"}) as worker:
        _describe(worker)
        yield worker


def select(worker: Client, model: Mapping[str, Any]) -> dict[str, Card]:
    """Put a model through vLLM's selection of schemes and kernels for each of `CARDS`. Nothing is computed."""
    arguments = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64, "dtype": "bfloat16", **model}
    found = {}
    for name, capability in CARDS.items():
        try:
            found[name] = Card(kernels=worker.call("select", arguments, capability))
        except VllmError as error:
            _describe(worker)  # A worker that has died has not refused the model, and raises again here.
            if str(error).startswith(("ImportError", "ModuleNotFoundError")):
                raise QuantmillError(f"cannot ask this vLLM for its kernels ({error}); {_OTHER_VLLM}") from error
            found[name] = Card(error=str(error))
    return found


def select_file(job: Job) -> dict[str, Card]:
    with selector(job.result(VLLM, Environment)) as worker:
        return select(worker, _model(job))


class VllmRunner(Runner):
    format = VLLM

    def info(self, job: Job) -> EngineInfo:
        engine = job.result(LOAD, LoadResult).engine
        assert engine, "A file is given to vLLM only once it has been loaded there."
        return engine

    def identity(self, job: Job) -> object:
        return job.spec.parents[VLLM].fingerprint + (job.spec.header or "")

    def memory_bytes(self, work: Workload) -> int:
        """Each GPU has a process, through which the weights pass a tensor at a time."""
        if not work.gpu:
            return PROCESS_BYTES + work.file_bytes + work.counts.parameters // 2  # The last term guesses the cache.
        return PROCESS_BYTES * (1 + placement.gpus_for(work.file_bytes, work.machine)) + 4 * work.counts.largest

    def mapped_bytes(self, work: Workload) -> int:
        return 0

    def gpu_bytes(self, work: Workload) -> int:
        return work.file_bytes

    def gpu_count(self, work: Workload, growth: int) -> int:
        return placement.gpus_for(growth * work.file_bytes, work.machine)

    def reading_seconds(self, work: Workload, tokens: float, passes: float) -> float:
        return _STARTING_SECONDS + work.fetching_seconds(work.file_bytes, tokens, passes)


REGISTERED = (VllmRunner(),)
