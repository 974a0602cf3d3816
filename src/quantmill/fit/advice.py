"""This module gives a file its verdict, speeds and launch command, and finds what would fit if it does not."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from quantmill.config import hardware
from quantmill.config.hardware import Device
from quantmill.errors import QuantmillError
from quantmill.fit import memory, speed
from quantmill.fit.anatomy import Anatomy, Sizes
from quantmill.fit.setup import VLLM, Setup
from quantmill.records.fit import DeviceUse, Fit
from quantmill.records.results import Speed

_MOST_CARDS = 8
_PROMPT_CACHE_MIB = 8192  # llama-server keeps this much of earlier conversations in RAM, unless it is told otherwise.


class Timing(NamedTuple):
    """This is a measured speed, with the whole model on devices that the hardware table has."""

    devices: tuple[str, ...]
    cache_type: str
    depth: int
    decode_tps: float
    prefill_tps: float


@dataclass(frozen=True)
class Candidate:
    name: str
    path: str  # A launch command names the file by this.
    sizes: Sizes
    timings: Sequence[Timing] = ()


class Suggestion(NamedTuple):
    change: str
    candidate: Candidate
    setup: Setup


def timings(runs: Iterable[Speed], table: Sequence[Device]) -> list[Timing]:
    found = []
    for run in runs:
        if not run.hardware.offload and run.settings.gpu_layers is None and not run.settings.cpu_experts:
            try:
                names = tuple(hardware.find(name, table).name for name in run.hardware.gpus or [run.hardware.cpu])
            except QuantmillError:
                continue  # An unknown device has no estimate for the measurement to replace.
            found.append(Timing(names, run.settings.cache_type or "f16", run.depth, run.decode_tps, run.prefill_tps))
    return found


def assess(model: Anatomy, candidate: Candidate, setup: Setup) -> Fit:
    setup.check(model, candidate.sizes)
    sizes, shares = candidate.sizes, memory.place(model, candidate.sizes, setup)
    kv_bytes, recurrent_bytes = sum(memory.kv_bytes(model, setup)), memory.recurrent_bytes(model, setup)
    estimator = speed.Estimator(model, sizes, setup, shares)
    decode_scale, prefill_scale, source = _anchor(estimator, candidate, setup)
    return Fit(
        gpus=hardware.describe(setup.devices),
        **{
            key: getattr(setup, key)
            for key in ("context", "sequences", "cache_type", "engine", "gpu_layers", "cpu_experts")
        },
        kv_bytes=kv_bytes,
        recurrent_bytes=recurrent_bytes,
        total_bytes=[
            sizes.file_bytes + kv_bytes + recurrent_bytes + sum(share.working_bytes[end] for share in shares)
            for end in (0, 1)
        ],
        verdict=memory.verdict(shares),
        longest_context=memory.longest_context(model, sizes, setup),
        devices=[
            DeviceUse(
                name=share.device.name if share.capacity_bytes else "host",
                capacity_bytes=share.capacity_bytes,
                layers=len(share.layers),
                weight_bytes=share.weight_bytes,
                cache_bytes=share.cache_bytes,
                working_bytes=list(share.working_bytes),
            )
            for share in shares
        ],
        decode_tps=decode_scale * estimator.decode_tps(setup.context),
        prefill_tps=prefill_scale * estimator.prefill_tps(setup.context),
        ceiling_tps=estimator.ceiling_tps(setup.context),
        speed_source=source,
        command=command(candidate.path, setup, shares),
    )


def _anchor(estimator: speed.Estimator, candidate: Candidate, setup: Setup) -> tuple[float, float, Any]:
    """Return the factors that turn the estimates into the measurement on these devices that is nearest in depth."""
    wanted = (tuple(device.name for device in setup.devices), setup.cache_type)
    plain = setup == Setup(setup.devices, setup.context, cache_type=setup.cache_type)
    if not (found := [timing for timing in candidate.timings if plain and timing[:2] == wanted]):
        return 1, 1, "estimated"
    best = min(found, key=lambda timing: (abs(timing.depth - setup.context), -timing.decode_tps))
    return (
        best.decode_tps / estimator.decode_tps(best.depth),
        best.prefill_tps / estimator.prefill_tps(best.depth),
        "measured" if best.depth == setup.context else "scaled",
    )


def latency(
    model: Anatomy, candidate: Candidate, setup: Setup, prompt: int, answer: int, reader: Setup | None = None
) -> tuple[float, float]:
    """Return the seconds to the first token and to the last. A `reader` does the prefill and sends the cache over."""
    seconds = []
    for own in (reader or setup, setup):
        estimator = speed.Estimator(model, candidate.sizes, own, memory.place(model, candidate.sizes, own))
        decode_scale, prefill_scale, _ = _anchor(estimator, candidate, own)
        seconds.append(
            (estimator.prefill_seconds(prompt) / prefill_scale, estimator.decode_seconds(prompt, answer) / decode_scale)
        )
    sent = replace(setup, context=prompt, sequences=1)
    sent_bytes = (sum(memory.kv_bytes(model, sent)) + memory.recurrent_bytes(model, sent)) * bool(reader)
    first = seconds[0][0] + sent_bytes / speed.LINK_BYTES_PER_SECOND
    return first, first + seconds[1][1]


def command(path: str, setup: Setup, shares: Sequence[memory.Share]) -> str:
    """Return the launch command. It sets all that the estimate assumes, as llama-server would choose some anew."""
    several, quantized = len(setup.devices) > 1, setup.cache_type != "f16"
    words: list[object]
    if setup.engine == VLLM:
        words = ["vllm", "serve", path, "--max-model-len", setup.context, "--max-num-seqs", setup.sequences]
        words += ["--tensor-parallel-size", len(setup.devices)] * several
        words += ["--kv-cache-dtype", "fp8"] * (setup.cache_type == "fp8")
    else:
        layers = 0 if setup.devices[0].backend == "CPU" else 999 if setup.gpu_layers is None else setup.gpu_layers
        context = -(-setup.context // memory.CONTEXT_STEP) * memory.CONTEXT_STEP * setup.sequences
        words = ["llama-server", "-m", path, "-c", context, "-np", setup.sequences, "-ngl", layers, "-fa", "on"]
        words += ["-ts", ",".join(str(len(share.layers)) for share in shares[:-1])] * several
        words += ["-ctk", setup.cache_type, "-ctv", setup.cache_type] * quantized
        words += ["--n-cpu-moe", setup.cpu_experts] * bool(setup.cpu_experts)
        if setup.devices[0].unified:  # There the prompt cache shares the model's memory, so it gets what is left.
            spare_mib = (setup.devices[0].capacity_bytes - shares[0].total_bytes[1]) // 2**20
            words += ["--cache-ram", max(0, min(spare_mib, _PROMPT_CACHE_MIB))]
    return shlex.join(map(str, words))


def suggestions(
    model: Anatomy, candidate: Candidate, setup: Setup, smaller: Iterable[Candidate], table: Sequence[Device]
) -> Iterator[Suggestion]:
    """Yield, for each thing that can be changed, the least change that makes the model fit."""

    def fits(**changes: Any) -> bool:
        return memory.fits(model, candidate.sizes, replace(setup, **changes))

    def changed(change: str, **changes: Any) -> Suggestion:
        return Suggestion(change, candidate, replace(setup, **changes))

    if fitting := [other for other in smaller if memory.fits(model, other.sizes, setup)]:
        yield Suggestion("a smaller variant", max(fitting, key=lambda other: other.sizes.file_bytes), setup)
    if cache := next((kind for kind in ("q8_0", "q4_0", "fp8") if fits(cache_type=kind)), None):
        yield changed(f"a {cache} cache", cache_type=cache)
    if context := memory.longest_context(model, candidate.sizes, setup):
        yield changed(f"a context of {context} tokens", context=context)
    depth = len(model.layers) - 1
    if layers := next((count for count in range(1, depth + 1) if fits(cpu_experts=count)), None):
        yield changed(f"the experts of {layers} layers on the CPU", cpu_experts=layers)
    elif layers := memory.most(depth, lambda count: fits(gpu_layers=count)):
        yield changed(f"{layers} of {depth + 1} layers on the GPU", gpu_layers=layers)

    own = setup.devices[0]
    alike = [device for device in table if (device.backend, device.unified) == (own.backend, own.unified)]
    cards: list[tuple[Device, ...]]
    cards = [(device,) for device in sorted(alike, key=lambda device: (device.memory_gib, -device.bandwidth_gbs))]
    largest = [own, cards[-1][0]] if cards and not own.unified else []
    cards += [(device,) * count for device in largest for count in range(2, _MOST_CARDS + 1)]
    if devices := next((some for some in cards if fits(devices=some)), None):
        yield changed(hardware.describe(devices), devices=devices)


def warnings(model: Anatomy, setup: Setup) -> list[str]:
    found = []
    if not model.vouched:
        found.append("quantmill cannot vouch for this architecture, so its memory and speed are guesses")
    if 0 < model.native_context < setup.context:
        found.append(f"{setup.context} tokens is beyond the model's native context of {model.native_context}")
    if setup.engine == VLLM:
        found.append("the figures for vLLM follow its documented defaults, and were never checked against it")
    return found
