"""The question that the fit model answers: on what, and for how much."""

from collections.abc import Iterable
from dataclasses import dataclass

from quantmill.config.gguf_types import CACHE_BITS
from quantmill.config.hardware import Device
from quantmill.config.variants import FitTarget
from quantmill.errors import QuantmillError
from quantmill.fit.anatomy import Anatomy

LLAMA_CPP, VLLM = "llama.cpp", "vllm"
CACHES = {LLAMA_CPP: CACHE_BITS, VLLM: {"f16": 16.0, "bf16": 16.0, "fp8": 8.0}}


@dataclass(frozen=True)
class Setup:
    devices: tuple[Device, ...]
    context: int  # tokens of each sequence
    sequences: int = 1
    cache_type: str = "f16"
    engine: str = LLAMA_CPP
    gpu_layers: int | None = None  # as llama.cpp counts them: from the last, and the head is one
    cpu_experts: int = 0  # layers, from the first
    micro_batch: int = 512
    flash_attention: bool = True

    @staticmethod
    def of(target: FitTarget, devices: Iterable[Device]) -> "Setup":
        return Setup(tuple(devices), target.context, target.sequences, target.cache_type)

    @property
    def cache_bits(self) -> float:
        return CACHES[self.engine][self.cache_type]

    def check(self, model: Anatomy) -> None:
        if problem := self.problem(model):
            raise QuantmillError(problem)

    def problem(self, model: Anatomy) -> str | None:
        """Why the engine would not start like this."""
        offloads, count = self.gpu_layers is not None or self.cpu_experts, len(self.devices)
        if self.cache_type not in CACHES[self.engine]:
            return f"{self.engine} has no {self.cache_type} cache; choose from {', '.join(CACHES[self.engine])}"
        if self.cache_bits < 16 and self.engine == LLAMA_CPP and not model.quantizable_cache:
            return f"this model's heads do not divide into the blocks of a {self.cache_type} cache; use f16"
        if self.cpu_experts and not model.experts:
            return "this model has no experts to keep on the CPU; keep whole layers there"
        if offloads and (self.engine == VLLM or self.devices[0].unified):
            return "only llama.cpp on a GPU with its own memory can keep a part on the CPU; put it all on the GPU"
        if self.engine == VLLM and self.devices[0].backend in ("Metal", "CPU"):
            return f"vLLM is not modelled on {self.devices[0].name}; choose llama.cpp"
        if self.engine == VLLM and any(layer.heads % count for layer in model.layers):
            return f"vLLM cannot share this model's heads between {count} GPUs; choose another number of them"
        return None
