"""A setup says how a model is to be run: on which devices and engine, and for how many tokens."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from quantmill.config.hardware import HOST, Device
from quantmill.config.variants import FitTarget
from quantmill.errors import QuantmillError
from quantmill.fit import constants
from quantmill.fit.anatomy import Anatomy, Sizes
from quantmill.fit.servers import LLAMA_CPP, MLX_LM, SERVERS, VLLM, Server

_BEFORE_TURING = re.compile(r"\b([KMP]\d{1,4}|G?V100S?|GP100|GTX ?(9|10)\d0|Titan (V|Xp?))\b", re.IGNORECASE)


def is_too_old_for_vllm(device: Device) -> bool:
    """Say whether a device's name is that of an NVIDIA card with a compute capability below 7.5."""
    return device.backend == "CUDA" and bool(_BEFORE_TURING.search(device.model))


@dataclass(frozen=True)
class Setup:
    devices: tuple[Device, ...]
    context: int  # Each sequence has this many tokens.
    sequences: int = 1
    cache_type: str = "f16"
    engine: str = LLAMA_CPP
    gpu_layers: int | None = None  # llama.cpp counts these from the last layer, and the head is one.
    cpu_experts: int = 0  # The experts of this many layers, from the first on, stay on the CPU.
    micro_batch: int = constants.MICRO_BATCH
    flash_attention: bool = True
    ram_gib: float | None = None  # This is the host's RAM. With None, the answer says how much is needed.
    ram_bandwidth_gbs: float = HOST.bandwidth_gbs
    min_tps: float = constants.USABLE_TPS  # A better file is kept partly in RAM only if it decodes this fast.

    @staticmethod
    def of(target: FitTarget, devices: Iterable[Device]) -> "Setup":
        setup = Setup(tuple(devices), target.context, target.sequences, target.cache_type, ram_gib=target.ram)
        return replace(setup, min_tps=target.min_tps or setup.min_tps)

    def within(self, model: Anatomy) -> "Setup":
        """Return the setup with no more context than the model's own, as llama-server and vLLM give it no more."""
        return replace(self, context=min(self.context, model.native_context or self.context))

    @property
    def server(self) -> Server:
        return SERVERS[self.engine]

    @property
    def cache_bits(self) -> float:
        return self.server.caches[self.cache_type]

    @property
    def offloads(self) -> bool:
        return self.gpu_layers is not None or self.cpu_experts > 0

    @property
    def can_offload(self) -> bool:
        return self.server.offloads and not self.devices[0].unified

    def check(self, model: Anatomy, sizes: Sizes | None = None) -> None:
        if problem := self.problem(model, sizes):
            raise QuantmillError(problem)

    def problem(self, model: Anatomy, sizes: Sizes | None = None) -> str | None:
        """Say why the engine would not run the model like this, or would not run its file with these `sizes`."""
        if self.cache_type not in self.server.caches:
            return f"{self.engine} has no {self.cache_type} cache; choose from {', '.join(self.server.caches)}"
        if self.cache_bits < 16 and self.engine == LLAMA_CPP and not model.quantizable_cache:
            return f"this model's heads do not divide into the blocks of a {self.cache_type} cache; use f16"
        if self.cache_type == "iq4_nl" and self.devices[0].backend != "CPU":
            return "with an iq4_nl cache, llama.cpp computes attention on the CPU; use q4_0, which has the same size"
        if self.cache_type in constants.SLOW_GPU_CACHES and self.devices[0].backend in ("CUDA", "ROCm"):
            return f"default builds of llama.cpp are slow with a {self.cache_type} cache on this GPU; use q8_0 or q4_0"
        if self.engine == LLAMA_CPP and self.sequences > constants.MOST_SEQUENCES:
            return f"llama.cpp serves at most {constants.MOST_SEQUENCES} sequences at once; choose fewer, or vLLM"
        if self.cpu_experts and not model.experts:
            return "this model has no experts to keep on the CPU; keep whole layers there"
        if self.offloads and not self.can_offload:
            return "only llama.cpp on a GPU with its own memory can keep a part on the CPU; put it all on the GPU"
        if self.engine == MLX_LM and self.devices[0].backend != "Metal":
            return f"mlx-lm is modelled only on Apple silicon, which {self.devices[0].name} is not; choose llama.cpp"
        return self._vllm_problem(model, sizes.group_size if sizes else 1) if self.engine == VLLM else None

    def _vllm_problem(self, model: Anatomy, group_size: int) -> str | None:
        count = len(self.devices)
        if self.devices[0].backend in ("Metal", "CPU"):
            return f"vLLM is not modelled on {self.devices[0].name}; choose llama.cpp"
        if old := next(filter(is_too_old_for_vllm, self.devices), None):
            return f"vLLM needs a compute capability of 7.5, which {old.name} lacks; choose llama.cpp"
        if len({device.backend for device in self.devices}) > 1:
            return "vLLM cannot use GPUs of different makers together; choose those of one"
        # The KV heads are either divided between the GPUs or copied to equally many.
        if any(each.heads % count or (each.kv_heads % count and count % each.kv_heads) for each in model.layers):
            return f"vLLM cannot share this model's heads between {count} GPUs; choose another number of them"
        if model.sliced_columns % count:
            return f"vLLM cannot share this model's matrices between {count} GPUs; choose another number of them"
        if count > 1 and model.sliced_columns % (count * group_size):
            smaller = math.gcd(model.sliced_columns // count, group_size)
            fix = f", or quantize with `group_size: {smaller}`" * (smaller >= 32)
            return f"vLLM cannot share groups of {group_size} between {count} GPUs; choose another number of them{fix}"
        return None
