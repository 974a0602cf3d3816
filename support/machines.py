"""These functions make this machine look like another, as far as quantmill asks."""

import os
import platform


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def nvidia_smi(folder, capability="8.0", driver="13.0", memory="81920 MiB"):
    """Write a stand-in for nvidia-smi with one GPU, and return the PATH that has it."""
    answers = {"name": "NVIDIA Test", "uuid": "GPU-a", "compute_cap": capability, "memory.total": memory}
    cases = "".join(f"--query-gpu={field}) echo '{answer}';; " for field, answer in answers.items())
    program(
        folder / "nvidia-smi", f"case $1 in {cases}*) echo '| Driver Version: 1.2  CUDA Version: {driver} |';; esac"
    )
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def with_gpu(monkeypatch, folder, *card, **facts):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", nvidia_smi(folder / "gpu", *card, **facts))


def linux(monkeypatch, processor="x86_64", glibc="2.39"):
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))


def mac(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.delattr(os, "sched_getaffinity")
