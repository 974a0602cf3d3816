"""This module describes the host, whose RAM holds what the GPUs do not."""

import re
from dataclasses import replace

from quantmill.config.hardware import HOST, Device
from quantmill.fit import constants

USUAL_GIB = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
_MOST = 100_000
_NUMBER = r"(\d{1,6}(?:\.\d{1,6})?)\s*"


def capacity_bytes(ram_gib: float) -> int:
    """Return the RAM that is left for a model. The system is taken to keep a tenth, and at most 8 GiB."""
    ram_bytes = int(ram_gib * constants.GIB)
    return ram_bytes - min(ram_bytes // constants.SYSTEM_RAM_DIVISOR, constants.MOST_SYSTEM_BYTES)


def device(bandwidth_gbs: float) -> Device:
    """Return a CPU with this bandwidth. One with more memory channels has more cores, so its rate grows in step."""
    return replace(HOST, bandwidth_gbs=bandwidth_gbs, tflops=HOST.tflops * bandwidth_gbs / HOST.bandwidth_gbs)


def parse_bandwidth(word: str) -> float:
    found = re.fullmatch(_NUMBER + r"(?:gb(?:/s|ps)?)?", word.strip().lower())
    if not found or not 1 <= float(found[1]) <= _MOST:
        raise ValueError(f'"{word}" is not a bandwidth; write one from 1 to {_MOST} GB/s, such as 90 or 460GB/s')
    return float(found[1])
