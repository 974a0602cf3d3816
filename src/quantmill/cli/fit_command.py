"""This module defines the flags of `quantmill fit`, and runs it."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantmill import paths
from quantmill.cli import fit_answers, fit_report
from quantmill.config import config_file, hardware
from quantmill.config.fields import hub_id
from quantmill.config.sizes import parse_bytes, parse_gib, parse_tokens
from quantmill.errors import QuantmillError
from quantmill.fit import constants, host
from quantmill.fit.servers import LLAMA_CPP, SERVERS
from quantmill.fit.setup import Setup
from quantmill.plan import engine_pins
from quantmill.records import lock
from quantmill.workflow import lifecycle


def run(arguments: argparse.Namespace) -> None:
    """Answer the question on the command line. A config, if there is one, gives its devices and its engine."""
    config = request = None
    if arguments.configfile or Path(paths.DEFAULT_CONFIG).exists():
        configfiles = lifecycle.configfiles(arguments.configfile)
        config = config_file.load(configfiles)
        pins = lock.read(paths.lock_for(configfiles[-1]))
        request = engine_pins.request(config.engine, engine_pins.locked(config.engine, pins) or "", pins)
    table = hardware.table(config.devices if config else ())
    names = {key: " + ".join(getattr(arguments, key)) for key in ("gpu", "prefill_gpu")}
    devices, readers = (hardware.resolve(name, table, arguments.reserve) if name else () for name in names.values())
    if not devices:
        raise QuantmillError('--gpu is empty; name a device, such as "RTX 4090"')
    keys = ("sequences", "cache_type", "engine", "gpu_layers", "cpu_experts", "min_tps")
    options = {key: getattr(arguments, key) for key in keys}
    quants = [kind for word in arguments.quant for kind in word.replace(",", " ").split()]
    setup = _with_ram(Setup(devices, arguments.context, **options), names["gpu"], table, arguments)
    kinds = {"imatrix": not arguments.no_imatrix, "text_only": arguments.text_only}
    question = fit_answers.Question(
        arguments.model, quants, setup, arguments.prompt, arguments.answer, readers, **kinds
    )
    report = fit_answers.answer(question, table, request)
    print(report.model_dump_json(indent=2) if arguments.json else fit_report.render(report))


def _with_ram(setup: Setup, name: str, table: Sequence[hardware.Device], arguments: argparse.Namespace) -> Setup:
    """Add the host's RAM and bandwidth to a setup. On a device with unified memory, they are the device's own."""
    ram_gib, bandwidth_gbs, device = arguments.ram, arguments.ram_bandwidth, setup.devices[0]
    if not device.unified:
        return replace(setup, ram_gib=ram_gib, ram_bandwidth_gbs=bandwidth_gbs or setup.ram_bandwidth_gbs)
    if ram_gib:
        (device,) = hardware.resolve(f"{name} {ram_gib:g}GB", table, arguments.reserve)
        if device.memory_gib != ram_gib:
            raise QuantmillError(f"{device.name} has unified memory, and --ram gives it another size; leave one out")
    return replace(setup, devices=(replace(device, bandwidth_gbs=bandwidth_gbs or device.bandwidth_gbs),))


def checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return a parser for argparse that shows the message of a ValueError, which argparse itself would hide."""

    def parsed(word: str) -> Any:
        try:
            return parse(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parsed


def _parse_tps(word: str) -> float:
    found = re.fullmatch(r"(\d{1,5}(?:\.\d+)?)\s*(?:t(?:okens)?/s|tps)?", word.strip().lower())
    if not found:
        raise ValueError(f'"{word}" is not a speed; write tokens per second, such as 10 or 2.5')
    return float(found[1])


def at_least(least: int) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not word.isdecimal() or not least <= int(word) <= 4096:
            raise argparse.ArgumentTypeError(f'"{word}" is not a whole number from {least} to 4096')
        return int(word)

    return parse


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    tokens: dict[str, Any] = {"type": checked(parse_tokens), "metavar": "TOKENS"}
    several: dict[str, Any] = {"action": "append", "default": []}
    add("model", type=hub_id, metavar="MODEL", help="a Hub id or URL, a folder, a config.json or a GGUF")
    add("--quant", **several, metavar="TYPE", help="such as Q4_K_M or Q8_0,Q6_K; default: the GGUF, or the usual types")
    add("--gpu", **several, required=True, help='such as "RTX 4090", "2x 3090", "5090 + 4090" or "M4 Max 64GB"')
    add(
        "--ram",
        type=checked(parse_gib),
        metavar="SIZE",
        help="of the host, such as 64GB, for what the GPUs do not hold",
    )
    usual = f"of the host's RAM, in GB/s; default: {hardware.HOST.bandwidth_gbs:g}"
    add("--ram-bandwidth", type=checked(host.parse_bandwidth), metavar="RATE", help=usual)
    slowest = f"the least tokens/s for which a larger file goes partly into RAM; default: {constants.USABLE_TPS}"
    add(
        "--min-speed",
        dest="min_tps",
        type=checked(_parse_tps),
        default=constants.USABLE_TPS,
        metavar="TPS",
        help=slowest,
    )
    add("--context", **tokens, default=8192, help="of each sequence, such as 32k; default: 8192")
    add("--sequences", type=at_least(1), default=1, metavar="N", help="users served at once; default: 1")
    add("--cache-type", type=str.lower, default="f16", metavar="TYPE", help="such as q8_0; default: f16")
    add("--engine", type=str.lower, choices=list(SERVERS), default=LLAMA_CPP, help=f"default: {LLAMA_CPP}")
    add("--gpu-layers", type=at_least(0), metavar="N", help="as llama.cpp's -ngl; default: all")
    add("--cpu-experts", type=at_least(0), default=0, metavar="N", help="as llama.cpp's --n-cpu-moe")
    reserve = checked(lambda word: 0 if word == "0" else parse_bytes(word))
    add("--reserve", type=reserve, metavar="SIZE", help="memory on each device that is not the model's, such as 2GiB")
    add("--prompt", **tokens, default=512, help="of the request to time; default: 512")
    add("--answer", **tokens, default=128, help="of its answer; default: 128")
    add("--prefill-gpu", **several, metavar="GPU", help="other devices, which read the request's prompt")
    add("--no-imatrix", action="store_true", help="size files that are made without an importance matrix")
    add("--text-only", action="store_true", help="leave out the projector of a multimodal model")
    add("--json", action="store_true", help="print JSON")
