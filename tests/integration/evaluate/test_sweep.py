"""Speed sweeps on the real llama-bench."""

import pytest

from quantmill.config.evaluation import SpeedSettings
from quantmill.errors import QuantmillError
from quantmill.evaluate import sweep


def measure(engine, path, **lists):
    return sweep.measure(engine, path, SpeedSettings(prompt=16, generate=2, repetitions=2, **lists))


def test_a_sweep_skips_what_cannot_run_and_names_the_fastest(engine, llama_gguf, caplog):
    found = measure(
        engine, llama_gguf, flash_attention=[False, True], cache_type=["f16", "Q8_0"], batch=8, micro_batch=[4, 64]
    )
    assert [run.settings.describe() for run in found.runs] == [
        f"-fa {attention} -b 8 -ub 4 -ctk {cache} -ctv {cache}"
        for attention, cache in [("off", "f16"), ("on", "f16"), ("on", "q8_0")]
    ]
    assert sorted(skip.reason for skip in found.skipped) == [
        "a quantized cache needs flash attention",
        *["the micro-batch is larger than the batch"] * 4,
    ]
    log = caplog.text
    assert log.count('"n_ubatch": 4,') == 6 and log.count('"type_v": "q8_0"') == 2
    for test in ("prefill", "decode"):
        assert [run for run in found.runs if test in run.fastest] == [
            max(found.runs, key=lambda run: getattr(run, f"{test}_tps"))
        ]
    assert all(run.peak_ram_bytes > llama_gguf.stat().st_size and run.peak_gpu_bytes is None for run in found.runs)


def test_a_sweep_of_nothing_valid_is_an_error(engine, llama_gguf):
    with pytest.raises(QuantmillError, match=r"no combination .*there is no GPU"):
        measure(engine, llama_gguf, tensor_split=[1, 1])
