"""This module finds where an engine puts a model, how much each device then holds, and whether that fits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

from quantmill.config.hardware import Device
from quantmill.fit import constants, host
from quantmill.fit.anatomy import Anatomy, Layer, Sizes
from quantmill.fit.servers import VLLM
from quantmill.fit.setup import Setup
from quantmill.records.fit import Verdict

Range = tuple[int, int]


@dataclass(frozen=True)
class DeviceShare:
    """This is the part of a running model that one device holds."""

    device: Device
    capacity_bytes: int | None  # This is None for a host whose RAM is not known.
    layers: range
    weight_bytes: int
    cache_bytes: int  # This includes the recurrent state.
    working_bytes: Range
    on_host: bool = False

    @property
    def total_bytes(self) -> Range:
        fixed_bytes = self.weight_bytes + self.cache_bytes
        return fixed_bytes + self.working_bytes[0], fixed_bytes + self.working_bytes[1]


def cells(layer: Layer, setup: Setup) -> int:
    """Return the tokens of one sequence that a layer has room for. A window also holds the batch that is being read."""
    step, batch = constants.CONTEXT_STEP, setup.micro_batch
    if setup.engine == VLLM:  # Its sequences share the room for one batch.
        shared = (
            constants.VLLM_LARGE_BATCH
            if setup.devices[0].memory_gib >= constants.VLLM_LARGE_GIB
            else constants.VLLM_BATCH
        )
        step, batch = constants.VLLM_BLOCK, -(-shared // setup.sequences)
    tokens = min(setup.context, layer.window + batch) if layer.window else setup.context
    return -(-tokens // step) * step


@lru_cache(maxsize=1024)
def kv_bytes(model: Anatomy, setup: Setup) -> tuple[int, ...]:
    """Return the bytes of each layer's KV cache, for all sequences together."""
    bits = setup.cache_bits * setup.sequences
    return tuple(int(layer.cached * layer.kv_width * cells(layer, setup) * bits / 8) for layer in model.layers)


def recurrent_bytes(model: Anatomy, setup: Setup) -> int:
    return setup.sequences * sum(layer.state_bytes for layer in model.layers)


def checkpoint_bytes(model: Anatomy, setup: Setup) -> int:
    """Return the bytes of one copy of all that llama-server cannot roll back: sliding windows and recurrent state."""
    windows = (kv for kv, layer in zip(kv_bytes(model, setup), model.layers, strict=True) if layer.window)
    return sum(windows) + recurrent_bytes(model, setup)


def _cache_bytes(model: Anatomy, setup: Setup) -> list[int]:
    """Return the bytes of each layer's KV cache and recurrent state."""
    pairs = zip(kv_bytes(model, setup), model.layers, strict=True)
    return [kv + setup.sequences * layer.state_bytes for kv, layer in pairs]


@lru_cache(maxsize=1024)
def _compute_bytes(model: Anatomy, setup: Setup, *, head: bool) -> Range:
    """Return the range of a device's compute buffer. Builds differ most in the room that they keep for logits."""
    batch, full = setup.micro_batch, cells(Layer(), setup)
    mask_bytes, attention_bytes = batch * full * 2, 0
    for layer in set(model.layers):
        tokens = cells(layer, setup)
        unpacked_bytes = 2 * layer.kv_width * tokens * setup.sequences * (setup.cache_bits != 16)
        attention_bytes = max(
            attention_bytes, unpacked_bytes + 4 * batch * layer.heads * tokens * (not setup.flash_attention)
        )
    layer_bytes = 4 * batch * (8 * model.hidden + 4 * model.widest) + attention_bytes
    logit_bytes = 4 * batch * (model.vocabulary + 2 * model.hidden) * head
    copies = constants.PIPELINE_COPIES if len(setup.devices) > 1 else 1
    return 4 * batch * model.widest + mask_bytes, layer_bytes + logit_bytes + (1 + 2 * copies) * mask_bytes


def working_bytes(model: Anatomy, setup: Setup, *, head: bool, staged_bytes: int = 0) -> Range:
    low, high = _compute_bytes(model, setup, head=head)
    return low, high + staged_bytes + constants.POOL_BYTES


def place(model: Anatomy, sizes: Sizes, setup: Setup) -> list[DeviceShare]:
    """Return one share for each device, and last the host's unless memory is unified."""
    if setup.engine == VLLM:
        return _tensor_parallel(model, sizes, setup)
    count, devices = len(model.layers), setup.devices
    first = 0 if setup.gpu_layers is None else max(0, count - setup.gpu_layers)
    caches = _cache_bytes(model, setup)
    weights = [
        dense + experts * (index >= setup.cpu_experts or index < first)
        for index, (dense, experts) in enumerate(zip(sizes.layer_bytes, sizes.expert_bytes, strict=True))
    ]
    # To read a prompt, the first GPU borrows the weights that the CPU keeps, a layer at a time.
    staged_bytes = max([0, *weights[: min(first, count - 1)], *sizes.expert_bytes[: setup.cpu_experts]])
    working = [
        working_bytes(model, setup, head=index == len(devices) - 1, staged_bytes=staged_bytes * (index == 0))
        for index in range(len(devices))
    ]
    staging_bytes = working[0][1]
    working[0] = (working[0][0] + sizes.companion_bytes[0], working[0][1] + sizes.companion_bytes[1])
    totals = [weight + cache for weight, cache in zip(weights, caches, strict=True)]
    spans = _split(totals, first, [device.capacity_bytes for device in devices], [high for _, high in working])

    def share(device: Device, capacity_bytes: int | None, span: range, own_working: Range) -> DeviceShare:
        held = slice(span.start, span.stop)
        return DeviceShare(device, capacity_bytes, span, sum(weights[held]), sum(caches[held]), own_working)

    shares = [share(d, d.capacity_bytes, span, w) for d, span, w in zip(devices, spans, working, strict=True)]
    if devices[0].unified:
        return [replace(shares[0], weight_bytes=shares[0].weight_bytes + sizes.lookup_bytes - sizes.shared_bytes)]
    inputs_bytes = setup.micro_batch * (2 * cells(Layer(), setup) + 4 * model.hidden)
    high = 3 * inputs_bytes * (constants.PIPELINE_COPIES if len(devices) > 1 else 1)
    high = staging_bytes if first else high + (constants.POOL_BYTES if setup.cpu_experts else 0)
    ram_bytes = host.capacity_bytes(setup.ram_gib) if setup.ram_gib else None
    rest = share(host.device(setup.ram_bandwidth_gbs), ram_bytes, range(first), (inputs_bytes, high))
    kept_bytes = sizes.lookup_bytes + sum(sizes.expert_bytes[first : setup.cpu_experts])
    kept_bytes -= sizes.shared_bytes * (first == count)
    return [*shares, replace(rest, weight_bytes=rest.weight_bytes + kept_bytes, on_host=True)]


def _split(totals: Sequence[int], first: int, capacities: Sequence[int], working: Sequence[int]) -> list[range]:
    """Divide the layers from `first` on so that the fullest device is as empty as can be. The last gets the head."""
    before = [0, *accumulate(totals)]

    def spans(load: float) -> list[range]:
        found, stop = [], len(totals)
        for index in range(len(capacities) - 1, 0, -1):
            latest = max(first, stop - (index == len(capacities) - 1))
            room_bytes = int(load * capacities[index]) - working[index]
            start = bisect_left(before, before[stop] - room_bytes, first, latest)
            found.append(range(start, stop))
            stop = start
        return [range(first, stop), *reversed(found)]

    low, high = 0.0, (before[-1] + max(working)) / min(capacities)
    for _ in range(40 * (len(capacities) > 1)):
        middle = (low + high) / 2
        rest = before[spans(middle)[0].stop] - before[first]
        low, high = (low, middle) if rest + working[0] <= middle * capacities[0] else (middle, high)
    return spans(high)


def _tensor_parallel(model: Anatomy, sizes: Sizes, setup: Setup) -> list[DeviceShare]:
    """Give each GPU a slice of every layer. A layer with fewer KV heads than there are GPUs has its cache copied."""
    count = len(setup.devices)
    weight_bytes = sum(sizes.layer_bytes) + sum(sizes.expert_bytes) + sizes.lookup_bytes - sizes.shared_bytes
    caches = zip(kv_bytes(model, setup), model.layers, strict=True)
    cache_bytes = (
        sum(kv // min(count, layer.kv_heads) for kv, layer in caches if kv) + recurrent_bytes(model, setup) // count
    )
    batch_bytes = 2 * constants.VLLM_BATCH * (2 * model.hidden + 3 * model.widest // count)
    low, high = constants.VLLM_OVERHEAD_BYTES
    logit_bytes = 8 * model.vocabulary * setup.sequences
    # The peak is either in the layers or in the sampler, which copies the logits.
    peak_bytes = logit_bytes + max(4 * batch_bytes, logit_bytes)
    working = (low + batch_bytes, high + constants.VLLM_NCCL_BYTES * (count > 1) + peak_bytes)
    everything = range(len(model.layers))
    return [
        DeviceShare(
            device,
            min(device.capacity_bytes, int(constants.VLLM_SHARE * device.memory_bytes)),
            everything,
            weight_bytes // count,
            cache_bytes,
            working,
        )
        for device in setup.devices
    ]


def verdict(shares: Sequence[DeviceShare]) -> Verdict:
    """Return the verdict on the fullest device, which may be the host."""
    low, high = (max(s.total_bytes[end] / s.capacity_bytes for s in shares if s.capacity_bytes) for end in (0, 1))
    return (
        "headroom" if high <= constants.HEADROOM else "fits" if high <= 1 else "tight" if low <= 1 else "does not fit"
    )


def fits(model: Anatomy, sizes: Sizes, setup: Setup) -> bool:
    """Say whether the engine runs the file like this, and has room even at the high end of its working memory."""
    return setup.problem(model, sizes) is None and verdict(place(model, sizes, setup)) in ("headroom", "fits")


def most(limit: int, works: Callable[[int], bool]) -> int:
    """Return the highest number up to `limit` that works, or 0 if none does."""
    low, high = 0, limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if works(middle) else (low, middle - 1)
    return low


def longest_context(model: Anatomy, sizes: Sizes, setup: Setup) -> int:
    """Return the longest context that fits, up to the model's own, or if that is unknown the one asked for."""
    limit = model.native_context or setup.context
    steps = most(
        -(-limit // constants.CONTEXT_STEP),
        lambda n: fits(model, sizes, replace(setup, context=n * constants.CONTEXT_STEP)),
    )
    return min(limit, steps * constants.CONTEXT_STEP)


def room_for_weights(model: Anatomy, setup: Setup, largest: Sizes) -> int:
    """Return the bytes of weights that surely fit on the devices, if no layer is larger than in `largest`."""
    caches = _cache_bytes(model, setup)
    # A layer is not divided, so up to one layer's room goes unused on all devices but one.
    unused_bytes = max(map(sum, zip(caches[:-1], largest.layer_bytes, largest.expert_bytes, strict=False)))
    room_bytes = -sum(caches) - unused_bytes * (len(setup.devices) - 1)
    for index, device in enumerate(setup.devices):
        room_bytes += device.capacity_bytes - working_bytes(model, setup, head=index == len(setup.devices) - 1)[1]
    return room_bytes
