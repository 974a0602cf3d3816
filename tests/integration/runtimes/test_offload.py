"""Placement on GPUs, with the real engine on Mesa's software Vulkan device, which llama.cpp takes for a 2 GiB GPU."""

import re
import shlex
from dataclasses import replace as replace_fields
from pathlib import Path

import pytest

from quantmill.config import hardware
from quantmill.config.evaluation import SpeedSettings
from quantmill.errors import QuantmillError
from quantmill.evaluate import scorer, sweep
from quantmill.fit import advice
from quantmill.fit.anatomy import anatomy, gguf_sizes
from quantmill.fit.setup import Setup
from quantmill.runtimes.llamacpp import tools
from quantmill.runtimes.llamacpp.runtime import open_runtime
from support import tiny
from support.project import engine_for, mirror_engine, replace

DRIVERS = list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
CARDS = hardware.resolve("5090 + 4090", hardware.table())
WINDOWS = scorer.whole(range(start, start + 24) for start in (300, 400))


@pytest.fixture(scope="module")
def scored(engine, spm, tmp_path_factory):
    """A model with experts, and its scores on the CPU."""
    if not DRIVERS or not list(engine.layout.library.parent.glob("libggml-vulkan*")):
        pytest.skip("needs Mesa's Vulkan drivers and an engine with that backend")
    folder = tmp_path_factory.mktemp("offload")
    shape = {"num_hidden_layers": 4, "num_local_experts": 8, "intermediate_size": 1024}
    model = tiny.convert(engine, tiny.model(folder / "experts", spm, "mixtral", **shape))
    with open_runtime(engine, model, length=24) as runtime:
        scorer.score_reference([runtime], WINDOWS, folder / "scores", 1)
    return model, folder / "scores"


def show_gpus(engine, folder, monkeypatch, count):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(DRIVERS[0]))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", ",".join("0" * count))
    (mirror_engine(engine, folder) / "conda-meta").unlink()  # a conda engine is kept from Vulkan


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "free_mib", "partial"), [(1, 1024, False), (1, 50, True), (2, 28, True)])
def test_a_model_is_scored_and_timed_with_as_much_on_the_gpus_as_fits(
    engine, scored, tmp_path, monkeypatch, caplog, gpus, free_mib, partial
):
    model, reference = scored
    show_gpus(engine, tmp_path, monkeypatch, gpus)
    fit = f'#!/bin/sh\nexec "{engine.layout.tools}/llama-fit-params" --fit-target {2048 - free_mib} "$@"'
    replace(tmp_path / "bin/llama-fit-params", fit)
    small = engine_for(path=str(tmp_path))

    with open_runtime(small, model, length=24) as runtime:
        assert scorer.score_variant([runtime], WINDOWS, reference, 1)["kld"] < 0.01
    held = re.findall(r"(\w+) model buffer size = +([\d.]+) MiB", caplog.text)
    on_gpus = [float(size) for name, size in held if re.fullmatch(r"Vulkan\d", name)]
    assert len(on_gpus) == gpus and 0 < min(on_gpus) <= max(on_gpus) < free_mib
    assert (sum(on_gpus) < 0.9 * model.stat().st_size / 2**20) == partial

    (timed,) = sweep.measure(small, model, SpeedSettings(prompt=4, generate=2, repetitions=2)).runs
    assert (timed.engine.backend, len(timed.hardware.gpus), bool(timed.hardware.offload)) == ("Vulkan", gpus, partial)
    for _ in range(4):  # with two devices, a thread of Mesa's driver crashes in about one run of thirty
        try:
            tools.imatrix(small, model, tiny.prose(0, 20), tmp_path / "matrix.gguf", chunks=1, length=16)
            break
        except QuantmillError as error:
            assert gpus == 2 and "Segmentation fault" in str(error)
    assert b"blk.3.ffn_down_exps.weight.in_sum2" in (tmp_path / "matrix.gguf").read_bytes()


def test_a_shared_cache_is_placed_at_the_size_that_is_opened(engine, spm, tmp_path, monkeypatch, caplog):
    if not DRIVERS or not list(engine.layout.library.parent.glob("libggml-vulkan*")):
        pytest.skip("needs Mesa's Vulkan drivers and an engine with that backend")
    model = tiny.convert(engine, tiny.model(tmp_path / "m", spm, "gemma3_text", sliding_window=32))
    show_gpus(engine, folder := tmp_path / "engine", monkeypatch, 1)
    replace(folder / "bin/llama-fit-params", f'#!/bin/sh\nexec "{engine.layout.tools}/llama-fit-params" -v "$@"')
    with open_runtime(engine_for(path=str(folder)), model, length=4096, shared=True):
        pass
    fitted, *_, opened = re.findall(r"creating +SWA KV cache, size = (\d+)", caplog.text)
    assert fitted == opened == "4096"


@pytest.mark.parametrize("options", [{}, {"gpu_layers": 4}, {"cpu_experts": 2, "cache_type": "q8_0", "sequences": 2}])
def test_the_launch_command_gives_each_gpu_what_the_fit_model_says(
    engine, sizer, scored, tmp_path, monkeypatch, options
):
    outline, _ = sizer.from_gguf(scored[0])
    show_gpus(engine, tmp_path, monkeypatch, 2)
    cards = [
        replace_fields(card, memory_bytes=mib * 2**20, reserve_bytes=0)
        for card, mib in zip(CARDS, (400, 380), strict=True)
    ]
    candidate = advice.CandidateFile("", str(scored[0]), gguf_sizes(outline))
    fit = advice.assess(anatomy(outline), candidate, Setup(tuple(cards), 1000, **options))
    # This tool takes llama-server's flags but for the address, and ends by itself.
    flags = [*shlex.split(fit.command.partition(" --host")[0])[1:], "-p", "a", "-n", 1, "-no-cnv", "--no-warmup", "-v"]
    log = engine_for(path=str(tmp_path)).run("llama-completion", *flags, with_errors=True)
    assert all(use.layers for use in fit.devices[:2])
    for index, use in enumerate(fit.devices[:2]):
        held = {
            kind: 2**20 * float(mib) for kind, mib in re.findall(rf"Vulkan{index} +(\w+) buffer size = +([\d.]+)", log)
        }
        assert (held["model"], held.get("KV", 0)) == pytest.approx((use.weight_bytes, use.cache_bytes), abs=2**20 / 50)
        assert use.working_bytes[0] <= held["compute"] <= use.working_bytes[1]


def test_a_sweep_places_the_model_as_told(engine, scored, tmp_path, monkeypatch):
    show_gpus(engine, tmp_path, monkeypatch, 2)
    lists = {"gpu_layers": [2, 99], "tensor_split": [[1, 1], [1, 1, 1]], "cpu_experts": [0, 4]}
    found = sweep.measure(
        engine_for(path=str(tmp_path)), scored[0], SpeedSettings(prompt=2, generate=1, repetitions=2, **lists)
    )
    assert [skip.reason for skip in found.skipped] == ["the split is not one for 2 GPUs"] * 4
    few, fewest, everything, no_experts = (run.peak_gpu_bytes / scored[0].stat().st_size for run in found.runs)
    assert fewest < no_experts < few < 0.5 and 0.95 < everything < 1.2
