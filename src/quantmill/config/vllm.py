"""These are the keys under `vllm`, which say where vLLM comes from and how files are measured in it."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, WithJsonSchema, model_validator

from quantmill.config.fields import Text, listed
from quantmill.schema import Strict

# quantmill sets these arguments of vLLM's engine itself.
_OWN_OPTIONS = {
    "model": "it is each file in turn",
    "tokenizer": "each file brings its own",
    "trust_remote_code": "set that key on the model",
    "max_model_len": "each measurement asks for the length that it needs",
    "max_logprobs": "set `logprobs`",
    "logprobs_mode": "divergence needs the model's own log-probabilities",
}
# These take only numbers, switches or the names of types, so `reproduce` needs no --trust for them.
HARMLESS_OPTIONS = {"enforce_eager", "gpu_memory_utilization", "cpu_offload_gb", "dtype", "kv_cache_dtype"}
HARMLESS_OPTIONS |= {"tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"}
HARMLESS_OPTIONS |= {"kv_cache_memory_bytes", "max_num_batched_tokens", "max_num_seqs", "enable_prefix_caching"}


def check_version(version: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+(\.post\d+|rc\d+)?", version, re.ASCII):
        raise ValueError(f'"{version}" is not a release of vLLM; write all three numbers, such as 0.32.0')
    return version


def _check_options(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    named = {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}
    for name in named:
        if name in _OWN_OPTIONS:
            raise ValueError(f"{name} cannot be set here, as {_OWN_OPTIONS[name]}; remove it")
        if name.endswith("_parallel_size") and not (type(size := named[name]) is int and size > 0):
            raise ValueError(f"{name} is a number of GPUs; give a whole number above 0")
    return named


Option = Annotated[JsonValue, WithJsonSchema({})]
Requests = Annotated[int, Field(ge=1, le=1024)]


class Vllm(Strict):
    path: Text | None = Field(None, description="The folder of a Python environment that has vLLM.")
    version: Annotated[Text, AfterValidator(check_version)] | None = Field(
        None, description="The official release to install, if there is no `path`. Default: the one in the lock."
    )
    concurrency: Annotated[list[Requests], listed(Requests)] = Field(
        [1, 8, 32], description="The numbers of simultaneous requests to time; `[]` for none."
    )
    logprobs: int = Field(
        512, ge=1, le=8192, description="The number of likeliest tokens that vLLM reports for divergence."
    )
    options: Annotated[dict[Text, Option], AfterValidator(_check_options)] = Field(
        {}, description="Arguments for vLLM's engine, such as `enforce_eager: true`. They replace quantmill's choices."
    )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and self.version:
            raise ValueError("version does not apply to path, which has its own vLLM; remove one of the two")
        return self
