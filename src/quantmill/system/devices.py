"""This module finds this machine's cores, memory, vector instructions and NVIDIA GPUs."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

MEMORY_VARIABLE = "_QUANTMILL_MEM_MB"  # A run on a workstation tells its jobs here how much memory it may use.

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


def _cpuinfo(*keys: str) -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return ""


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.machine()


def cpu_flags() -> list[str]:
    return sorted(_cpuinfo("flags", "Features").split())


def vector_features() -> list[str]:
    flags = cpu_flags()
    return [name for flag, name in _VECTOR_FLAGS.items() if flag in flags]


def _ask_gpus(field: str) -> list[str]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True)
    return listing.stdout.strip().splitlines() if listing.returncode == 0 else []


def visible_gpus() -> list[str]:
    """Return the names of this machine's kinds of NVIDIA GPU, or none if CUDA_VISIBLE_DEVICES hides them all."""
    return sorted(set(_ask_gpus("name")))


def gpu_ids() -> list[str]:
    """Return an id, as CUDA_VISIBLE_DEVICES takes it, for each GPU that this process may use."""
    found, chosen = _ask_gpus("uuid"), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in chosen.split(",")] if found and chosen else found


def gpu_bytes() -> int | None:
    """Return the memory of the smallest GPU. One that shares the machine's memory gives no figure."""
    figures = [line.removesuffix(" MiB") for line in _ask_gpus("memory.total")]
    return min((int(figure) * 2**20 for figure in figures if figure.isdecimal()), default=None)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def ram_bytes(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return the memory that this process may use: the machine's, or the limit of its run, container or SLURM job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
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
