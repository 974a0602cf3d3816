"""This module estimates tokens per second from the bytes that must be read and the products that must be made.

Each kind of work is timed at the device's nominal rate, and multiplied by what its backend really takes.
`python -m benchmarks.speed_model` fits those costs to published measurements.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from quantmill.config.hardware import Device
from quantmill.fit import constants
from quantmill.fit.anatomy import Anatomy, Sizes
from quantmill.fit.memory import DeviceShare
from quantmill.fit.servers import VLLM
from quantmill.fit.setup import Setup


class Decode(NamedTuple):
    weights: float  # This is the time to read the weights.
    products: float  # This is the time to multiply with them.
    cache: float  # This is the time to read the cache.
    attention: float  # This is the time of attention's products.
    layers: float  # Each layer takes a fixed 10 microseconds.
    hbm: float  # The weights count again on HBM, since one sequence cannot keep such wide memory busy.
    unfused: float  # The cache is read again without flash attention.


class Prefill(NamedTuple):
    weights: float  # The weights are read once for each batch.
    products: float
    activations: float  # A token's widest activation is read once for each layer.
    attention: float
    unfused: float  # The attention scores are written out without flash attention.


class Costs(NamedTuple):
    decode: Decode
    prefill: Prefill


COSTS = {
    "CUDA": Costs(Decode(1.12, 1.23, 1.17, 11.6, 6.5, 0.814, 3.1), Prefill(1.27, 2.2, 8.68, 2.78, 6.35)),
    "Metal": Costs(Decode(1.05, 1.08, 1.0, 11.7, 14.7, 0.815, 5.88), Prefill(1.41, 1.36, 6.64, 2.09, 4.71)),
    "ROCm": Costs(Decode(1.13, 1.15, 1.05, 11.6, 8.8, 0.815, 3.77), Prefill(2.29, 2.5, 8.43, 2.36, 4.57)),
    # These are assumed, as none of the published measurements covers a CPU.
    "CPU": Costs(Decode(1.4, 1, 1.5, 4, 3, 0, 0), Prefill(1.4, 1.5, 4, 4, 4)),
}
OVERLAP = 0.83  # GPUs save this share of what they could by working on a prompt's batches at once.
_DEPTHS = 8  # A request's speed is sampled at this many depths.


class Load(NamedTuple):
    """This is what one device does for a step. Experts count as far as the step's tokens use them."""

    device: Device
    weight_bytes: float
    borrowed_bytes: float  # These are read from the host's memory.
    weights: float
    layers: float
    cache_bytes: float
    attention: float
    scores: float


def loads(
    model: Anatomy,
    sizes: Sizes,
    setup: Setup,
    shares: Sequence[DeviceShare],
    depth: float,
    tokens: int,
    *,
    borrow: bool,
) -> list[Load]:
    """Return each device's load for a step of `tokens`. With `borrow`, the first GPU does the host's work."""
    active = model.active_experts / model.experts if model.experts else 0
    touched = 1 - (1 - (model.active_experts / sizes.experts if sizes.experts else active)) ** tokens
    part = 1 / len(setup.devices) if setup.engine == VLLM else 1
    found = []
    for share in shares:
        on_host, sums = share.on_host, [0.0] * 6
        kept = range(share.layers.stop, min(setup.cpu_experts, len(model.layers)) * on_host)
        for index in [*share.layers, *kept]:
            layer = model.layers[index]
            if on_host or index >= setup.cpu_experts:
                sums[0] += sizes.expert_bytes[index] * touched
                sums[1] += layer.expert_weights * active
            if index in share.layers:
                seen = min(depth, layer.window) if layer.window else depth
                sums[0] += sizes.layer_bytes[index]
                sums[1] += layer.weights
                sums[2] += layer.weights > 0
                sums[3] += layer.kv_width * seen * setup.cache_bits / 8 + 2 * layer.state_bytes
                sums[4] += layer.attention_width * seen
                sums[5] += layer.heads * seen
        read_bytes, weights, layers, *attending = sums
        lent = on_host and borrow
        device = shares[0].device if lent else share.device
        found.append(
            Load(device, part * read_bytes, read_bytes * lent, part * weights, layers, *(part * x for x in attending))
        )
    return found


def decode_work(load: Load, setup: Setup) -> Decode:
    """Return the seconds at nominal rates for one token of every sequence."""
    bandwidth, rate, count = load.device.bandwidth_gbs * 1e9, load.device.tflops * 1e12, setup.sequences
    cache = count * load.cache_bytes / bandwidth
    return Decode(
        load.weight_bytes / bandwidth,
        2 * load.weights * count / rate,
        cache,
        2 * load.attention * count / rate,
        load.layers * constants.LAYER_SECONDS,
        load.weight_bytes / bandwidth * load.device.hbm,
        cache * (not setup.flash_attention),
    )


def prefill_work(load: Load, model: Anatomy, setup: Setup, batch: int) -> Prefill:
    """Return the seconds at nominal rates for one token of a batch."""
    bandwidth, rate = load.device.bandwidth_gbs * 1e9, load.device.tflops * 1e12
    return Prefill(
        load.weight_bytes / bandwidth / batch,
        2 * load.weights / rate,
        4 * model.widest * load.layers / bandwidth,
        2 * load.attention / rate,
        4 * load.scores / bandwidth * (not setup.flash_attention),
    )


def pipelined(seconds: Sequence[float], batches: float, overlap: float) -> float:
    """Return the time of GPUs that take turns with one batch, and work at once on several."""
    return sum(seconds) - overlap * (1 - 1 / batches) * (sum(seconds) - max(seconds))


class Estimator:
    def __init__(
        self,
        model: Anatomy,
        sizes: Sizes,
        setup: Setup,
        shares: Sequence[DeviceShare],
        costs: Mapping[str, Costs] = COSTS,
    ) -> None:
        self._model, self._sizes, self._setup, self._shares, self._costs = model, sizes, setup, shares, costs

    def with_sequences(self, count: int) -> "Estimator":
        return Estimator(self._model, self._sizes, replace(self._setup, sequences=count), self._shares, self._costs)

    def decode_tps(self, depth: float) -> float:
        """Return the speed of each sequence, while all of them generate."""
        seconds = [
            _dot(decode_work(load, self._setup), self._costs[load.device.backend].decode)
            for load in self._loads(depth, self._setup.sequences, borrow=False)
        ]
        shared = len(self._model.layers) * constants.ALL_REDUCE_SECONDS * (len(seconds) > 1)
        return 1 / (max(seconds) + shared if self._setup.engine == VLLM else sum(seconds))

    def ceiling_tps(self, depth: float) -> float:
        """Return the speed if decoding took only the time to read weights and cache at the full bandwidth."""
        works = [decode_work(load, self._setup) for load in self._loads(depth, self._setup.sequences, borrow=False)]
        seconds = [work.weights + work.cache for work in works]
        return 1 / (max(seconds) if self._setup.engine == VLLM else sum(seconds))

    def prefill_tps(self, depth: float, prompt: int = 512) -> float:
        """Return the speed of reading a prompt whose tokens lie at this depth."""
        batch = min(prompt, self._setup.micro_batch)
        seconds = [
            _dot(prefill_work(load, self._model, self._setup, batch), self._costs[load.device.backend].prefill)
            + load.borrowed_bytes / constants.LINK_BYTES_PER_SECOND / batch
            for load in self._loads(depth, batch, borrow=True)
        ]
        if self._setup.engine == VLLM:
            exchanged_bytes = 8 * self._model.hidden * len(self._model.layers) * (1 - 1 / len(seconds))
            return 1 / (max(seconds) + exchanged_bytes / constants.LINK_BYTES_PER_SECOND)
        return 1 / pipelined(seconds, prompt / batch, OVERLAP * (not self._setup.offloads))

    def prefill_seconds(self, prompt: int) -> float:
        return sum(prompt / _DEPTHS / self.prefill_tps(prompt * (i + 0.5) / _DEPTHS, prompt) for i in range(_DEPTHS))

    def decode_seconds(self, prompt: int, answer: int) -> float:
        return sum(answer / _DEPTHS / self.decode_tps(prompt + answer * (i + 0.5) / _DEPTHS) for i in range(_DEPTHS))

    def _loads(self, depth: float, tokens: int, *, borrow: bool) -> list[Load]:
        return loads(self._model, self._sizes, self._setup, self._shares, depth, tokens, borrow=borrow)


def _dot(work: Sequence[float], costs: Sequence[float]) -> float:
    return sum(amount * cost for amount, cost in zip(work, costs, strict=True))
