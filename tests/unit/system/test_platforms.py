"""The branches for Macs, ARM and each kind of GPU, on a faked platform."""

import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from quantmill.errors import QuantmillError
from quantmill.quant import precision
from quantmill.runtimes.llamacpp import cmake, conda, toolchain
from quantmill.runtimes.vllm import environment
from quantmill.system import devices, machine, process, sandbox
from support import machines


def test_a_mac_is_described_without_proc(monkeypatch):
    machines.mac(monkeypatch)
    answers = {"hw.perflevel0.physicalcpu": "10", "machdep.cpu.brand_string": "Apple M4 Pro"}
    monkeypatch.setattr(devices, "output_of", lambda *command: answers.get(command[-1], ""))
    assert (devices.cores(), devices.cpu_name(), devices.vector_features()) == (10, "Apple M4 Pro", [])
    assert machine.this_machine().ram_bytes > 0


def test_a_mac_counts_peak_memory_in_bytes(monkeypatch):
    on_linux = process.measure(["true"])[1]
    machines.mac(monkeypatch)
    assert on_linux > 100 * process.measure(["true"])[1]


def test_torch_leaves_a_macs_gpu_alone(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert precision.usual_device() == "cpu"


def test_arm_multiplies_in_bfloat16_but_keeps_float32_products_exact(monkeypatch):
    machines.linux(monkeypatch, "aarch64")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(_is_mkldnn_bf16_supported=lambda: True))
    assert precision._has_bfloat16.__wrapped__("cpu")
    with precision.wide_products():
        assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


def test_what_needs_linux_says_so_on_a_mac(monkeypatch, tmp_path):
    machines.mac(monkeypatch)
    monkeypatch.setenv("QUANTMILL_CACHE", str(tmp_path))
    with pytest.raises(QuantmillError, match="needs Linux"):
        sandbox.Sandbox()
    with pytest.raises(QuantmillError, match="for Linux only"):
        environment.provide(environment.official(environment.RELEASE))
    monkeypatch.setenv("CXX", shutil.which("false"))
    with pytest.raises(QuantmillError, match="xcode-select --install"):
        toolchain.provide(cuda=False)


def test_the_packaged_engine_is_each_platforms_own(monkeypatch):
    machines.linux(monkeypatch)
    assert "mkl" in conda.pins(False)["dependencies"][0]
    machines.linux(monkeypatch, "aarch64")
    assert conda.pins(False)["dependencies"] == ["llama.cpp ==8646 cpu*"]
    machines.mac(monkeypatch)
    assert conda.pins(False)["dependencies"] == ["llama.cpp ==8646"]


def test_a_gpu_that_shares_the_memory_is_given_half(monkeypatch, tmp_path):
    machines.with_gpu(monkeypatch, tmp_path, memory="[N/A]")
    assert machine.this_machine().gpu_bytes == (devices.ram_bytes() // 2,)


def test_only_cards_count_among_other_gpus(tmp_path):
    def makers(address, vendor, memory_bytes=None):
        (device := tmp_path / vendor / address).mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        if memory_bytes:
            (device / "mem_info_vram_total").write_text(f"{memory_bytes}\n")
        (device / "drm/renderD128").mkdir(parents=True)
        (device / "drm/renderD128/device").symlink_to(device)
        return devices.other_gpu_makers(device / "drm")

    assert makers("0000:03:00.0", "0x1002", 24 * 2**30) == {"AMD"} and makers("0000:03:00.0", "0x8086") == {"Intel"}
    assert not makers("0000:0c:00.0", "0x1002", 2**29) and not makers("0000:00:02.0", "0x8086")


@pytest.mark.parametrize(
    ("nvcc", "card", "driver", "complaint"),
    [
        ("12.4", "8.9", "12.4", None),
        ("11.5", "8.9", "12.4", "too old for the newest card, which needs 11.8"),
        ("12.4", "12.0", "13.0", "which needs 12.8"),
        ("13.0", "7.0", "13.0", "cards before Turing"),
        ("13.0", "8.0", "12.2", "too new for the driver"),
        ("12.0", "8.0", "13.0", "unsupported GNU version"),
    ],
)
def test_an_nvcc_that_does_not_suit_gives_way_to_the_packaged(
    monkeypatch, tmp_path, capsys, nvcc, card, driver, complaint
):
    machines.with_gpu(monkeypatch, tmp_path, card, driver)
    compiling = "echo 'error: unsupported GNU version' >&2; exit 1" if nvcc == "12.0" else "true"
    script = f"case $1 in --version) echo 'Copyright (c) 2005-2024\nrelease {nvcc}, V{nvcc}.1';; *) {compiling};; esac"
    monkeypatch.setenv("CUDACXX", str(machines.program(tmp_path / "nvcc", script)))
    assert ("nvcc" in toolchain.lacking(cuda=True)) == bool(complaint)
    assert (complaint or "") in capsys.readouterr().err


def test_a_driver_that_no_toolkit_suits_is_refused_before_any_download(monkeypatch, tmp_path):
    machines.with_gpu(monkeypatch, tmp_path, "8.0", "11.4")
    monkeypatch.setattr(toolchain, "_nvcc", lambda: None)
    with pytest.raises(QuantmillError, match="update the NVIDIA driver"):
        toolchain.provide(cuda=True)


def test_a_build_has_machine_code_for_its_card_and_on_a_cluster_for_others(monkeypatch, tmp_path):
    machines.with_gpu(monkeypatch, tmp_path, "8.9")
    monkeypatch.delenv("CUDAARCHS", raising=False)
    own, shared = (cmake._cuda_options(portable=each)["CMAKE_CUDA_ARCHITECTURES"] for each in (False, True))
    assert own == "89-real" and {"89-real", "80-real", "90-real", "80-virtual"} <= set(shared.split(";"))


def test_vllm_is_installed_with_its_kernels(monkeypatch, tmp_path, capsys):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    machines.program(tmp_path / "bin/vllm", 'echo "error: cannot $1" >&2; exit 1')
    environment._download_kernels(tmp_path)
    assert "lacks FlashInfer's kernels (vllm exited with status 1: error: cannot download" in capsys.readouterr().err
