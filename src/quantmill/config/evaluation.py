"""These are the keys of `evaluate`, which says what to measure."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from quantmill.config.accuracy import Assistant, Draft, LongContext, NamedTask
from quantmill.config.corpora import DEFAULT_EVALUATION
from quantmill.config.fields import (
    CacheType,
    Depth,
    Texts,
    TokenDepth,
    Tokens,
    listed,
    switched,
)
from quantmill.schema import Strict

_MOST_TIMINGS = 1000


def _as_splits(value: Any) -> Any:
    """A list of numbers is one split."""
    return [value] if isinstance(value, list) and value and not isinstance(value[0], list) else value


def _check_gpu_types(kinds: list[str]) -> list[str]:
    for kind in kinds:
        if not re.fullmatch(r"[A-Za-z0-9_.][A-Za-z0-9_.-]*", kind):
            raise ValueError(f'"{kind}" is not a GPU type of SLURM\'s; `sinfo -o %G` lists them, such as a100')
    return list(dict.fromkeys(kinds))


Split = Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=2)]


class SpeedSettings(Strict):
    prompt: Tokens = Field(512, description="Tokens of the prefill test.")
    generate: Tokens = Field(128, description="Tokens of the decode test.")
    depths: Annotated[list[TokenDepth], listed(TokenDepth)] = Field(
        [0], description="Tokens already in the context when a test starts."
    )
    repetitions: int = Field(5, ge=2, description="Runs of each test, which give the spread.")
    flash_attention: Annotated[list[bool], listed(bool)] = Field([], description="To sweep: `true` and `false`.")
    batch: Annotated[list[Tokens], listed(Tokens)] = Field([], description="To sweep: batch sizes.")
    micro_batch: Annotated[list[Tokens], listed(Tokens)] = Field([], description="To sweep: micro-batch sizes.")
    cache_type: Annotated[list[CacheType], listed(CacheType)] = Field(
        [], description="To sweep: KV cache types. Default: `f16`."
    )
    gpu_layers: Annotated[list[Depth], listed(Depth)] = Field(
        [], description="To sweep: layers on the GPUs. Default: as many as fit."
    )
    tensor_split: Annotated[list[Split], BeforeValidator(_as_splits, json_schema_input_type=Split | list[Split])] = (
        Field(
            [],
            description="To sweep: each GPU's share of the layers, as in `[[1, 1], [4, 3]]`. Default: by free memory.",
        )
    )
    cpu_experts: Annotated[list[Depth], listed(Depth)] = Field(
        [], description="To sweep: layers whose experts stay on the CPU. Default: as few as need to."
    )

    @model_validator(mode="after")
    def _not_endless(self) -> Self:
        if (count := math.prod(len(values) or 1 for _, values in self if isinstance(values, list))) > _MOST_TIMINGS:
            raise ValueError(f"its lists give {count} combinations for each file; keep to {_MOST_TIMINGS}")
        return self


class Evaluate(Strict):
    divergence: Texts = Field(DEFAULT_EVALUATION, description="The corpora to measure divergence on; `[]` for none.")
    speed: Annotated[SpeedSettings | None, switched(SpeedSettings)] = Field(
        default_factory=lambda: SpeedSettings.model_validate({}),
        description="Settings for llama-bench, or `false`. Default: on.",
    )
    tasks: Annotated[list[NamedTask], listed(NamedTask)] = Field([], description="lm-eval tasks to run on every file.")
    execute_code: bool = Field(False, description="Allow code that a model wrote to run, in a sandbox.")
    long_context: Annotated[LongContext | None, switched(LongContext)] = Field(
        None, description="Measure what a long context and a quantized cache cost: `true`, or settings."
    )
    assistant: Annotated[Assistant | None, switched(Assistant)] = Field(
        None, description="Compare answers to chat and tool prompts with the reference's: `true`, or settings."
    )
    images: int = Field(
        0, ge=0, le=256, description="For a model with projectors: the number of images to measure divergence on."
    )
    speculative: Annotated[list[Draft], listed(Draft)] = Field(
        [], description="Drafts to pair each GGUF with, to measure what speculative decoding gains."
    )
    gpu_types: Annotated[Texts, AfterValidator(_check_gpu_types)] = Field(
        [], description="On SLURM: time each file on each of these types of GPU, named as in `sinfo -o %G`."
    )
