"""This module gives a file its verdict, speeds and launch command."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from quantmill.config import hardware
from quantmill.config.hardware import Device
from quantmill.errors import QuantmillError
from quantmill.fit import constants, memory, offload, speed
from quantmill.fit.anatomy import Anatomy, Sizes
from quantmill.fit.servers import LLAMA_CPP, MLX_LM, VLLM
from quantmill.fit.setup import Setup
from quantmill.records.fit import DeviceUse, Fit
from quantmill.records.outline import Outline
from quantmill.records.results import Speed
from quantmill.records.vllm import Serving


class Timing(NamedTuple):
    """This is a measured speed, with the whole model on devices that the hardware table has."""

    devices: tuple[str, ...]
    cache_type: str
    depth: int
    decode_tps: float
    prefill_tps: float
    sequences: int = 1


class Companion(NamedTuple):
    """This is a second file that llama.cpp loads beside the model."""

    memory_bytes: tuple[int, int]  # These are the low and the high estimate.
    flags: tuple[str, ...]


@dataclass(frozen=True)
class CandidateFile:
    name: str
    path: str  # A launch command names the file by this.
    sizes: Sizes
    timings: Sequence[Timing] = ()
    flags: tuple[str, ...] = ()  # These name its companions in a launch command.
    near_lossless: bool = False  # It is hard to tell from the original.

    def beside(self, companion: Companion | None) -> "CandidateFile":
        if companion is None:
            return self
        low, high = map(sum, zip(self.sizes.companion_bytes, companion.memory_bytes, strict=True))
        return replace(self, sizes=replace(self.sizes, companion_bytes=(low, high)), flags=self.flags + companion.flags)


def device_names(run: Speed, table: Sequence[Device]) -> tuple[str, ...] | None:
    """Name a run's devices as the hardware table does. An unknown one has no estimate for the run to replace."""
    try:
        return tuple(hardware.find(name, table).name for name in run.hardware.gpus or [run.hardware.cpu])
    except QuantmillError:
        return None


def served_timings(runs: Sequence[Serving], table: Sequence[Device]) -> list[Timing]:
    """The fit model's prefill is that of a prompt which is read alone, so it comes from the least busy run."""
    found = []
    for run in runs:
        if not run.hardware.offload and run.pipeline_stages == 1 and (names := device_names(run, table)):
            alike = (other for other in runs if (other.hardware, other.depth) == (run.hardware, run.depth))
            prefill_tps = min(alike, key=lambda other: other.concurrency).prefill_tps
            found.append(Timing(names, run.cache_type, run.depth, run.decode_tps, prefill_tps, run.concurrency))
    return found


def timings(runs: Iterable[Speed], table: Sequence[Device]) -> list[Timing]:
    found = []
    for run in runs:
        is_whole = not run.hardware.offload and run.settings.gpu_layers is None and not run.settings.cpu_experts
        if is_whole and (names := device_names(run, table)):
            found.append(Timing(names, run.settings.cache_type or "f16", run.depth, run.decode_tps, run.prefill_tps))
    return found


def assess(model: Anatomy, candidate: CandidateFile, setup: Setup) -> Fit:
    setup.check(model, candidate.sizes)
    setup = offload.settle(model, candidate.sizes, setup)
    sizes, shares = candidate.sizes, memory.place(model, candidate.sizes, setup)
    kv_bytes, recurrent_bytes = sum(memory.kv_bytes(model, setup)), memory.recurrent_bytes(model, setup)
    estimator = speed.Estimator(model, sizes, setup, shares)
    decode_scale, prefill_scale, source = _anchor(estimator, candidate, setup, setup.context)
    empty_scale, _, empty_source = _anchor(estimator, candidate, setup, 0)
    verdict = memory.verdict(shares)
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
        verdict=verdict,
        ram_needed_bytes=shares[-1].total_bytes[1] if setup.offloads else None,
        longest_context=memory.longest_context(model, sizes, setup),
        devices=[
            DeviceUse(
                name="host" if share.on_host else share.device.name,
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
        empty_decode_tps=None if verdict == "does not fit" else empty_scale * estimator.decode_tps(0),
        empty_speed_source=None if verdict == "does not fit" else empty_source,
        ram_gib=setup.ram_gib if setup.can_offload else None,
        offload=offload.describe(model, setup) or None,
        command=command(model, candidate, setup, shares),
    )


def _anchor(estimator: speed.Estimator, candidate: CandidateFile, setup: Setup, depth: int) -> tuple[float, float, Any]:
    """Return the factors that turn the estimates into the measurement on these devices that is nearest to the setup."""
    wanted = (tuple(device.name for device in setup.devices), setup.cache_type)
    plain = (setup.engine == VLLM or setup.sequences == 1) and not setup.offloads
    if not (found := [timing for timing in candidate.timings if plain and timing[:2] == wanted]):
        return 1, 1, "estimated"
    best = min(found, key=lambda t: (abs(t.sequences - setup.sequences), abs(t.depth - depth), -t.decode_tps))
    return (
        best.decode_tps / estimator.with_sequences(best.sequences).decode_tps(best.depth),
        best.prefill_tps / estimator.prefill_tps(best.depth),
        "measured" if (best.depth, best.sequences) == (depth, setup.sequences) else "scaled",
    )


def latency(
    model: Anatomy, candidate: CandidateFile, setup: Setup, prompt: int, answer: int, reader: Setup | None = None
) -> tuple[float, float]:
    """Return the seconds to the first token and to the last. A `reader` does the prefill and sends the cache over."""
    seconds = []
    for own in (reader or setup, setup):
        estimator = speed.Estimator(model, candidate.sizes, own, memory.place(model, candidate.sizes, own))
        decode_scale, prefill_scale, _ = _anchor(estimator, candidate, own, own.context)
        seconds.append(
            (estimator.prefill_seconds(prompt) / prefill_scale, estimator.decode_seconds(prompt, answer) / decode_scale)
        )
    sent = replace(setup, context=prompt, sequences=1)
    sent_bytes = (sum(memory.kv_bytes(model, sent)) + memory.recurrent_bytes(model, sent)) * bool(reader)
    first = seconds[0][0] + sent_bytes / constants.LINK_BYTES_PER_SECOND
    return first, first + seconds[1][1]


def command(model: Anatomy, candidate: CandidateFile, setup: Setup, shares: Sequence[memory.DeviceShare]) -> str:
    """Return the launch command. It sets all that the estimate assumes, as llama-server would choose some anew."""
    path, several, quantized = candidate.path, len(setup.devices) > 1, setup.cache_type != "f16"
    words: list[object]
    if setup.engine == VLLM:
        words = ["vllm", "serve", path, "--max-model-len", setup.context, "--max-num-seqs", setup.sequences]
        words += ["--tensor-parallel-size", len(setup.devices)] * several
        words += ["--kv-cache-dtype", "fp8"] * (setup.cache_type == "fp8")
    elif setup.engine == MLX_LM:
        words = ["mlx_lm.server", "--model", path, "--decode-concurrency", setup.sequences, "--prompt-concurrency", 1]
        spare_bytes = max(0, (shares[0].capacity_bytes or 0) - shares[0].total_bytes[1])
        words += ["--prefill-step-size", setup.micro_batch]
        words += ["--prompt-cache-bytes", f"{(shares[0].cache_bytes + spare_bytes) // 10**6}MB"]
    else:
        layers = 0 if setup.devices[0].backend == "CPU" else 999 if setup.gpu_layers is None else setup.gpu_layers
        context = -(-setup.context // constants.CONTEXT_STEP) * constants.CONTEXT_STEP * setup.sequences
        words = ["llama-server", "-m", path, *candidate.flags, "-c", context, "-np", setup.sequences]
        words += ["-ngl", layers, "-fa", "on"]
        words += ["-ts", ",".join(str(len(share.layers)) for share in shares[:-1])] * several
        words += ["-ctk", setup.cache_type, "-ctv", setup.cache_type] * quantized
        words += ["--n-cpu-moe", setup.cpu_experts] * bool(setup.cpu_experts)
        words += _spare_ram_flags(model, setup, shares[-1])
    return shlex.join(map(str, [*words, *setup.server.address]))


def _spare_ram_flags(model: Anatomy, setup: Setup, ram: memory.DeviceShare) -> list[object]:
    """Limit what llama-server keeps of earlier turns to the RAM that the model leaves. Checkpoints get up to half."""
    usual_bytes = constants.PROMPT_CACHE_MIB * constants.MIB
    spare_bytes = max(0, ram.capacity_bytes - ram.total_bytes[1]) if ram.capacity_bytes else 2 * usual_bytes
    words: list[object] = []
    if each_bytes := memory.checkpoint_bytes(model, setup):
        count = min(spare_bytes // 2 // each_bytes, constants.MOST_CHECKPOINTS)
        spare_bytes -= count * each_bytes
        words += ["--ctx-checkpoints", count]
    if ram.capacity_bytes:
        words += ["--cache-ram", min(spare_bytes, usual_bytes) // constants.MIB]
    return words


def warnings(model: Anatomy, setup: Setup) -> list[str]:
    """List what the answers for a setup leave open. It is the setup as asked, with a context that may be too long."""
    found = []
    if not model.vouched:
        found.append("quantmill cannot vouch for this architecture, so its memory and speed are guesses")
    if 0 < model.native_context < setup.context:
        found.append(
            f"{setup.context} tokens is beyond the model's native context of {model.native_context}, "
            "so the answers are for that limit"
        )
    if setup.engine == LLAMA_CPP and len(set(setup.devices)) > 1:
        found.append(
            f"-ts takes the GPUs in the order {', '.join(device.name for device in setup.devices)}; if "
            "`llama-server --list-devices` shows another, add --device with their ids in this order, as in CUDA1,CUDA0"
        )
    if setup.server.caveat:
        found.append(setup.server.caveat)
    return found


@dataclass(frozen=True)
class Offer:
    """These are the files of one model that can be run."""

    outline: Outline
    anatomy: Anatomy
    tensor_types: dict[str, dict[str, str]]
    files: dict[str, dict[str, CandidateFile]]  # Each server loads these rows.
    ranking: list[str]  # These are the rows that are ok and not rejected, best first.

    @property
    def candidates(self) -> dict[str, CandidateFile]:
        return self.files[LLAMA_CPP]

    def ranked(self, server: str) -> list[CandidateFile]:
        return [self.files[server][name] for name in self.ranking if name in self.files[server]]
