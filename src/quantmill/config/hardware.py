"""This module lists the devices that a file can be fitted to, and finds them by the names that people give them."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from quantmill.config import models
from quantmill.errors import QuantmillError, suggestion

_GIB = 2**30
_MOST_DEVICES = 16  # This is llama.cpp's limit.
_NOISE = (
    r"nvidia|geforce|amd|radeon|apple|tesla|instinct|generation|workstation|server|edition|graphics|rtx|\brx|\bgpu\b"
)
_SYNONYMS = {
    r"sxm\d|hbm3e?": "sxm",
    "gb10": "dgx spark",
    "strix halo|8060s": "ryzen ai max 395",
    r"^\s*cpu\s*$": "cpu ddr5",
}
_FORMS = ("pcie", "sxm", "nvl", "blackwell")
_MEMORY = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?) ?g(?:i?b)?\b", re.IGNORECASE)


class UsableMemory(NamedTuple):
    """A model gets these fractions of a device's memory, or on a discrete GPU all that the driver leaves."""

    small_mac_gib: int = 32
    small_mac: tuple[int, int] = (2, 3)
    large_mac: tuple[int, int] = (3, 4)
    unified: tuple[int, int] = (9, 10)
    driver_bytes: int = 3 * _GIB // 4


USABLE = UsableMemory()


@dataclass(frozen=True)
class Device:
    model: str
    backend: str
    memory_gib: float  # This is the advertised size.
    memory_bytes: int  # This is the size that its driver reports.
    bandwidth_gbs: float
    tflops: float  # This is the dense FP16 rate, on tensor cores where there are any.
    hbm: bool
    unified: bool
    source: str
    reserve_bytes: int | None = None

    @property
    def name(self) -> str:
        return self.model if _MEMORY.search(self.model) else f"{self.model} {self.memory_gib:g}GB"

    @property
    def capacity_bytes(self) -> int:
        """Return the memory that the driver, the runtime and the system leave. macOS lets a GPU use only a part."""
        if self.reserve_bytes is not None:
            return self.memory_bytes - self.reserve_bytes
        if self.backend == "Metal":
            return self._part(USABLE.large_mac if self.memory_gib > USABLE.small_mac_gib else USABLE.small_mac)
        return self._part(USABLE.unified) if self.unified else self.memory_bytes - USABLE.driver_bytes

    def _part(self, fraction: tuple[int, int]) -> int:
        return self.memory_bytes * fraction[0] // fraction[1]


@cache
def _shipped() -> tuple[Device, ...]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        return tuple(
            Device(
                model=row["name"],
                backend=row["backend"],
                memory_gib=float(row["memory_gib"]),
                memory_bytes=int(row["reported_mib"] or 1024 * int(row["memory_gib"])) * 2**20,
                bandwidth_gbs=float(row["bandwidth_gbs"]),
                tflops=float(row["tflops"]),
                hbm=bool(row["hbm"]),
                unified=bool(row["unified"]),
                source=row["source"],
            )
            for row in csv.DictReader(file)
        )


HOST = next(device for device in _shipped() if device.model == "CPU DDR5")


def table(own: Iterable[models.DeviceSettings] = ()) -> list[Device]:
    """Return the known devices. A config's own come first, and replace shipped ones of the same name and memory."""
    devices = [
        Device(
            model=entry.name,
            backend=entry.backend,
            memory_gib=entry.memory_gib,
            memory_bytes=int(entry.memory_gib * _GIB),
            bandwidth_gbs=entry.bandwidth_gbs,
            tflops=entry.tflops,
            hbm=entry.hbm,
            unified=entry.unified or entry.backend in ("Metal", "CPU"),
            source="config",
            reserve_bytes=None if entry.reserve_gib is None else int(entry.reserve_gib * _GIB),
        )
        for entry in own
    ]
    taken = {(_key(device.model), device.memory_gib) for device in devices}
    return devices + [device for device in _shipped() if (_key(device.model), device.memory_gib) not in taken]


@cache
def _key(name: str) -> str:
    words = re.sub(_NOISE, " ", _MEMORY.sub(" ", re.sub(r"[_()]|\((?:r|tm)\)", " ", name.casefold())))
    for pattern, replacement in _SYNONYMS.items():
        words = re.sub(pattern, replacement, words)
    return re.sub(r"[\W_]", "", words)


def find(name: str, devices: Sequence[Device]) -> Device:
    """Find a device by name. A size in the name chooses a version or else sets the memory, as in `M2 Max 32GB`."""
    key, size = _key(name), _MEMORY.search(name.casefold().replace("_", " "))
    found = [device for device in devices if _key(device.model) == key]
    found = found or [device for device in devices if _key(device.model) in [key + form for form in _FORMS]]
    if not key or not found:
        nearest = suggestion(name, dict.fromkeys(device.model for device in devices))
        raise QuantmillError(f'"{name}" is not a known device (a config can add it under `devices`); {nearest}')
    if not size:
        if len({device.memory_gib for device in found}) > 1:
            raise QuantmillError(f'"{name}" is ambiguous; choose from {", ".join(device.name for device in found)}')
        return min(found, key=lambda device: device.bandwidth_gbs)
    gib = float(size[1])
    best = min(found, key=lambda device: (abs(device.memory_gib - gib), device.bandwidth_gbs))
    if best.memory_gib == gib:
        return best
    return _usable(
        replace(best, model=_MEMORY.sub("", best.model).strip(), memory_gib=gib, memory_bytes=int(gib * _GIB))
    )


def resolve(names: str, devices: Sequence[Device], reserve_bytes: int | None = None) -> tuple[Device, ...]:
    """Return the devices of one machine, given a name such as `RTX 4090`, `2x RTX 3090` or `RTX 5090 + RTX 4090`."""
    found: list[Device] = []
    whole = any(names.casefold() == device.model.casefold() for device in devices)
    for part in [names] if whole else re.split(r",|(?<!max)\+", names, flags=re.IGNORECASE):
        times = (
            None if whole else re.search(r"^\s*(\d{1,2}) ?[x×*] ?|(?:\s+x|\s*[×*]) ?(\d{1,2})\s*$", part, re.IGNORECASE)
        )
        device = find((part.replace(times[0], " ", 1) if times else part).strip(), devices)
        found += [device] * (int(times[1] or times[2]) if times else 1)
    if not 1 <= len(found) <= _MOST_DEVICES:
        raise QuantmillError(f'"{names}" names {len(found)} devices; name 1 to {_MOST_DEVICES}')
    if len(found) > 1 and (shared := next((device for device in found if device.unified), None)):
        raise QuantmillError(f"{shared.name} has unified memory, and is not combined with other devices; name it alone")
    return tuple(_usable(d if reserve_bytes is None else replace(d, reserve_bytes=reserve_bytes)) for d in found)


def describe(devices: Sequence[Device]) -> str:
    """Return a name for these devices that `resolve` can read."""
    if len(devices) > 1 and len(set(devices)) == 1:
        return f"{len(devices)}x {devices[0].name}"
    return " + ".join(device.name for device in devices)


def _usable(device: Device) -> Device:
    if device.capacity_bytes <= 0:
        raise QuantmillError(f"the reserve leaves {device.name} no memory; lower it")
    return device
