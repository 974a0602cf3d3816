"""Placement on GPUs, with the real engine on Mesa's software Vulkan device, which llama.cpp takes for a 2 GiB GPU."""

import re
from pathlib import Path

import pytest

from quantmill.config import models
from quantmill.engine import tools
from quantmill.engine.runtime import open_runtime
from quantmill.evaluate import divergence, speed
from tests import tiny
from tests.project import engine_for, mirror_engine, replace

DRIVERS = list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
WINDOWS = [list(range(start, start + 24)) for start in (300, 400)]


@pytest.fixture(scope="module")
def scored(engine, spm, tmp_path_factory):
    """A model with experts, and its scores on the CPU."""
    if not DRIVERS or not list(engine.layout.library.parent.glob("libggml-vulkan*")):
        pytest.skip("needs Mesa's Vulkan drivers and an engine with that backend")
    folder = tmp_path_factory.mktemp("offload")
    shape = {"num_hidden_layers": 4, "num_local_experts": 8, "intermediate_size": 1024}
    model = tiny.convert(engine, tiny.model(folder / "experts", spm, "mixtral", **shape))
    with open_runtime(engine, model, length=24) as runtime:
        divergence.score_reference(runtime, WINDOWS, folder / "scores", 1)
    return model, folder / "scores"


@pytest.mark.parametrize(("gpus", "free_mib", "partial"), [(1, 1024, False), (1, 50, True), (2, 28, True)])
def test_a_model_is_scored_and_timed_with_as_much_on_the_gpus_as_fits(
    engine, scored, tmp_path, monkeypatch, capsys, gpus, free_mib, partial
):
    model, reference = scored
    monkeypatch.setenv("VK_ICD_FILENAMES", str(DRIVERS[0]))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", ",".join("0" * gpus))
    (mirror_engine(engine, tmp_path) / "conda-meta").unlink()  # a conda engine is kept from Vulkan
    fit = f'#!/bin/sh\nexec "{engine.layout.tools}/llama-fit-params" --fit-target {2048 - free_mib} "$@"'
    replace(tmp_path / "bin/llama-fit-params", fit)
    small = engine_for(path=str(tmp_path))

    with open_runtime(small, model, length=24) as runtime:
        assert divergence.score_variant(runtime, WINDOWS, reference, 1)["kld"] < 0.01
    held = re.findall(r"(\w+) model buffer size = +([\d.]+) MiB", capsys.readouterr().out)
    on_gpus = [float(size) for name, size in held if re.fullmatch(r"Vulkan\d", name)]
    assert len(on_gpus) == gpus and 0 < min(on_gpus) <= max(on_gpus) < free_mib
    assert (sum(on_gpus) < 0.9 * model.stat().st_size / 2**20) == partial

    (timed,) = speed.measure(small, model, models.Speed(prompt=4, generate=2, repetitions=2))
    assert (timed.engine.backend, len(timed.hardware.gpus), bool(timed.hardware.offload)) == ("Vulkan", gpus, partial)
    tools.imatrix(small, model, tiny.prose(0, 20), tmp_path / "matrix.gguf", chunks=1, length=16)
    assert b"blk.3.ffn_down_exps.weight.in_sum2" in (tmp_path / "matrix.gguf").read_bytes()
