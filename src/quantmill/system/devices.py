"""This module finds this machine's cores, memory, vector instructions and GPUs."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

import psutil

Version = tuple[int, ...]

MEMORY_VARIABLE = "_QUANTMILL_MEM_MB"  # A run on a workstation tells its jobs here how much memory it may use.

_TURING = (7, 5)
_LEAST_CARD_BYTES = 4 * 10**9  # A GPU inside an AMD processor has less memory of its own, and is seldom the faster.

# This maps Linux's name to ggml's, for each vector extension that ggml has kernels for.
_VECTOR_FLAGS = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "amx_int8": "AMX_INT8",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
    "sve": "SVE",
}


def is_mac() -> bool:
    return platform.system() == "Darwin"


def version(text: str) -> Version:
    """Return the first version number in a text, as its major and minor parts, or nothing if it has none."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def dotted(number: Version) -> str:
    return ".".join(map(str, number))


def output_of(*command: str) -> str:
    """Return what a program prints, or nothing if it is missing or fails."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return done.stdout.strip() if done.returncode == 0 else ""


def _sysctl(name: str) -> str:
    return output_of("/usr/sbin/sysctl", "-n", name) if is_mac() else ""


def _cpuinfo(*keys: str) -> str:
    for line in [] if is_mac() else Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return ""


def cpu_name() -> str:
    return _cpuinfo("model name") or _sysctl("machdep.cpu.brand_string") or platform.machine()


def cpu_flags() -> list[str]:
    return sorted(_cpuinfo("flags", "Features").split())


def vector_features() -> list[str]:
    flags = cpu_flags()
    return [name for flag, name in _VECTOR_FLAGS.items() if flag in flags]


def _ask_gpus(field: str) -> list[str]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return []
    return output_of("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").splitlines()


def visible_gpus() -> list[str]:
    """Return the names of this machine's kinds of NVIDIA GPU, or none if CUDA_VISIBLE_DEVICES hides them all."""
    return sorted(set(_ask_gpus("name")))


def gpu_ids() -> list[str]:
    """Return an id, as CUDA_VISIBLE_DEVICES takes it, for each GPU that this process may use."""
    found, chosen = _ask_gpus("uuid"), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in chosen.split(",")] if found and chosen else found


def gpu_bytes() -> int | None:
    """Return the memory of the smallest GPU. One that shares the machine's, as the GB10 does, is given half."""
    figures = [line.removesuffix(" MiB") for line in _ask_gpus("memory.total")]
    shared = [ram_bytes() // 2] if "[N/A]" in figures else []
    return min([*shared, *(int(figure) * 2**20 for figure in figures if figure.isdecimal())], default=None)


def capabilities() -> set[Version]:
    """Return the compute capabilities of the NVIDIA GPUs, such as (8, 0) for an A100."""
    return set(filter(None, map(version, _ask_gpus("compute_cap"))))


def driver_cuda() -> Version:
    """Return the newest CUDA that the NVIDIA driver supports, or nothing without a driver."""
    stated = re.search(r"CUDA (?:UMD )?Version.*", output_of("nvidia-smi"))
    return version(stated[0]) if stated else ()


def drops_a_card(cuda: Version, cards: Collection[Version]) -> bool:
    """Say whether this CUDA is too new for one of these compute capabilities."""
    return cuda >= (13,) and any(card < _TURING for card in cards)


def other_gpu_makers(cards: Path = Path("/sys/class/drm")) -> set[str]:
    """Return which of AMD and Intel has a card here. The GPUs inside their processors do not count."""
    makers = set()
    for device in cards.glob("renderD*/device"):
        memory, vendor = device / "mem_info_vram_total", device / "vendor"
        if memory.is_file() and int(memory.read_text()) >= _LEAST_CARD_BYTES:
            makers.add("AMD")
        is_on_board = device.resolve().name.startswith("0000:00:")
        if vendor.is_file() and vendor.read_text().strip() == "0x8086" and not is_on_board:
            makers.add("Intel")
    return makers


def cores() -> int:
    """Return the cores that this process may use. A Mac's efficiency cores would hold the other threads up."""
    if is_mac():
        return int(_sysctl("hw.perflevel0.physicalcpu") or os.cpu_count() or 1)
    return len(os.sched_getaffinity(0))


def ram_bytes(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return the memory that this process may use: the machine's, or the limit of its run, container or SLURM job."""
    limits = [int(psutil.virtual_memory().total)]
    for name, unit_bytes in {MEMORY_VARIABLE: 10**6, "SLURM_MEM_PER_NODE": 2**20}.items():
        if (given := os.environ.get(name, "")).isdecimal() and int(given):
            limits.append(int(given) * unit_bytes)
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # The first is version 2 of cgroups, and the second is version 1.
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
            found = (cgroups / controllers / folder / name for folder in (own, *own.parents))
            limits += [int(text) for path in found if path.is_file() and (text := path.read_text().strip()).isdecimal()]
    return min(limits)
