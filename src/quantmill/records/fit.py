"""These models define fit tables, in catalog.json and from `quantmill fit`. Fields are never renamed or removed."""

from typing import Literal

from quantmill.schema import Strict

Verdict = Literal["headroom", "fits", "tight", "does not fit"]
SpeedSource = Literal["measured", "scaled", "estimated"]


class DeviceUse(Strict):
    name: str
    capacity_bytes: int | None  # It is None for a host whose RAM was not given.
    layers: int
    weight_bytes: int
    cache_bytes: int
    working_bytes: list[int]  # These are the low and the high estimate.


class Fit(Strict):
    gpus: str
    context: int
    sequences: int
    cache_type: str
    engine: str
    gpu_layers: int | None
    cpu_experts: int
    kv_bytes: int
    recurrent_bytes: int
    total_bytes: list[int]  # These are the low and the high estimate.
    verdict: Verdict
    longest_context: int
    devices: list[DeviceUse]
    decode_tps: float
    prefill_tps: float
    ceiling_tps: float
    speed_source: SpeedSource
    command: str
    ram_needed_bytes: int | None = None  # The host needs this much if a part of the model is kept there.
    empty_decode_tps: float | None = None  # This is the speed with an empty context, if the file may fit.
    empty_speed_source: SpeedSource | None = None
    ram_gib: float | None = None  # This is the host's RAM, if it was given and can hold a part of the model.
    offload: str | None = None  # This says in words which part stays there.

    @property
    def offload_flags(self) -> str:
        words = [f"--n-cpu-moe {self.cpu_experts}"] if self.cpu_experts else []
        return " ".join(words if self.gpu_layers is None else [*words, f"-ngl {self.gpu_layers}"])


class Answer(Fit):
    name: str
    file_bytes: int
    file_source: Literal["measured", "estimated"]
    first_token_seconds: float
    latency_seconds: float
    suggestion: str | None  # This says how the answer differs from what was asked for.


class Report(Strict):
    model: str
    architecture: str
    vouched: bool
    parameters: int
    native_context: int | None
    sized_with: str  # The sizes come from the recipes of this version of llama.cpp.
    prompt: int
    answer: int
    prefill_gpus: str | None
    ram_gib: float | None
    ram_bandwidth_gbs: float
    min_decode_tps: float  # A larger variant is kept partly in RAM only if it is then this fast.
    best: str | None  # This is the largest variant that the machine surely holds, and runs at a usable speed.
    trades: list[str]  # These variants are larger and slower than that, or smaller and faster.
    variants: list[Answer]
    warnings: list[str]
