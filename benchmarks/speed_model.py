"""Fit `quantmill.fit.speed.COSTS` to published llama-bench results, and test it on one held-out device at a time.

python -m benchmarks.speed_model DATA, which holds configs/NAME.json and published/gpu_speeds.csv.
"""

import argparse
import csv
import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from quantmill.config import hardware
from quantmill.fit import memory, speed
from quantmill.fit.anatomy import Anatomy, Sizes, anatomy
from quantmill.fit.setup import Setup
from quantmill.jobs.sizes import Sizer

Array = NDArray[np.float64]

_BACKENDS = ("CUDA", "Metal", "ROCm")
_SPREAD = 0.25  # the weight of the prior that backends are alike, which decides what a backend's few rows leave open
_LLAMA, _QWEN2, _GEMMA = "meta-llama__Llama-3.1-8B", "Qwen__Qwen2.5-32B-Instruct", "google__gemma-3-27b-it"
_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_GLM_FLASH = {
    "model_type": "glm4_moe_lite",
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
}
# The config of each model, or that of a relative and what differs. The published file size checks it.
_MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama-3-8B": (_LLAMA, (), {}),
    "shisa-v2-Llama-3.1-8B": (_LLAMA, (), {}),
    "Llama-3-70B": ("meta-llama__Meta-Llama-3-70B", (), {}),
    "shisa-v2-Llama-3.3-70B": ("meta-llama__Meta-Llama-3-70B", (), {}),
    "Llama-2-7B": ("meta-llama__Llama-2-7b-hf", (), {}),
    "gpt-oss-20b": ("openai__gpt-oss-20b", (), {}),
    "gpt-oss-120b": ("openai__gpt-oss-20b", (36,), {"num_local_experts": 128}),
    "Qwen3-30B-A3B": ("Qwen__Qwen3-30B-A3B", (), {}),
    "Qwen3-Coder-30B-A3B-Instruct": ("Qwen__Qwen3-30B-A3B", (), {}),
    "Qwen3-32B": ("Qwen__Qwen3-8B", (64, 5120, 25600, 64), {}),
    "Qwen2.5-Coder-7B": (_QWEN2, (28, 3584, 18944, 28, 4), {}),
    "gemma-3-27b-it": (_GEMMA, (), {}),
    "gemma-3-4b-it-qat": (_GEMMA, (34, 2560, 10240, 8, 4), {"head_dim": 256}),
    "GLM-4.7-Flash": (
        "zai-org__GLM-5.2",
        (47, 2048, 10240, 20),
        _GLM_FLASH | {"moe_intermediate_size": 1536, "q_lora_rank": 768},
    ),
}


class Sample(NamedTuple):
    device: str
    backend: int
    decode: Array  # [kinds of work], in seconds
    prefill: Array  # [devices, kinds of work]
    batches: float
    measured: tuple[float, float]  # seconds for a token of each test


def samples(data: Path) -> list[Sample]:
    sizer = Sizer()

    @cache
    def described(name: str, quant: str) -> tuple[Anatomy, Sizes]:
        relative, sizes, changes = _MODELS[name]
        config = json.loads((data / f"configs/{relative}.json").read_text())
        config.get("text_config", config).update(dict(zip(_KEYS, sizes, strict=False)) | changes)
        with tempfile.NamedTemporaryFile("w") as file:
            print(json.dumps(config), file=file, flush=True)
            outline, kind = sizer.from_config(Path(file.name)), quant.replace("UD-Q4_K_XL", "Q4_K_S")
            return anatomy(outline), sizer.stock(outline, [kind])[kind]

    found = []
    with (data / "published/gpu_speeds.csv").open() as file:
        for row in (row for row in csv.DictReader(file) if row["gpus_csv_name"]):
            device, (model, sizes) = (
                hardware.find(row["gpus_csv_name"], hardware.table()),
                described(row["model"], row["quant"]),
            )
            if row["size_gib"] and abs(sizes.file_bytes / 2**30 / float(row["size_gib"]) - 1) > 0.1:
                raise ValueError(f"{row['model']} {row['quant']} comes to {sizes.file_bytes} bytes")
            depth, prompt, answer = (int(row[key]) for key in ("depth", "pp_tokens", "tg_tokens"))
            batch = min(prompt, int(row["n_ubatch"] or 512))
            setup = Setup(
                (device,) * int(row["n_gpus"]), 8192, micro_batch=batch, flash_attention=row["flash_attn"] != "0"
            )
            shares = memory.place(model, sizes, setup)
            decoding = speed.loads(model, sizes, setup, shares, depth + answer / 2, 1, borrow=False)
            reading = speed.loads(model, sizes, setup, shares, depth + prompt / 2, batch, borrow=True)
            decode = np.sum([speed.decode_work(load, setup) for load in decoding], 0)
            prefill = np.array([speed.prefill_work(load, model, setup, batch) for load in reading])
            seconds = 1 / float(row["tg_tps"]), 1 / float(row["pp_tps"])
            found.append(
                Sample(device.model, _BACKENDS.index(device.backend), decode, prefill, prompt / batch, seconds)
            )
    return found


def predict(test: int, costs: Array, overlap: float, some: list[Sample]) -> Array:
    if test == 0:
        return np.array([sample.decode @ costs[sample.backend] for sample in some])
    return np.array([speed.pipelined((s.prefill @ costs[s.backend]).tolist(), s.batches, overlap) for s in some])


def fit(test: int, some: list[Sample]) -> tuple[Array, float]:
    """Errors are logarithms, with a loss that forgives outliers. Nothing is read faster than the bandwidth."""
    kinds, measured = (
        len((speed.Decode, speed.Prefill)[test]._fields),
        np.array([sample.measured[test] for sample in some]),
    )

    def unpack(values: Array) -> tuple[Array, float]:
        return np.exp(values[:-1].reshape(len(_BACKENDS), kinds)), float(values[-1])

    def residuals(values: Array) -> Array:
        logs = values[:-1].reshape(len(_BACKENDS), kinds)
        errors = np.log(predict(test, *unpack(values), some) / measured)
        return np.concatenate([errors, _SPREAD * (logs - logs.mean(0)).ravel(), 0.02 * logs.mean(0)])

    lowest = np.full((len(_BACKENDS), kinds), -np.inf)
    lowest[:, [0, 2] if test == 0 else [0]] = 0
    bounds = [*lowest.ravel(), 0], [np.inf] * lowest.size + [1]
    return unpack(least_squares(residuals, np.full(lowest.size + 1, 0.5), bounds=bounds, loss="soft_l1", f_scale=0.1).x)


def report(label: str, some: list[Sample], test: int, predicted: Array) -> None:
    errors = np.abs(np.array([sample.measured[test] for sample in some]) / predicted - 1)
    print(f"  {label}: median {np.median(errors):.1%}, 90th percentile {np.quantile(errors, 0.9):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    everything = samples(parser.parse_args().data)
    devices = list(dict.fromkeys(sample.device for sample in everything))
    print(f"{len(everything)} results on {len(devices)} devices")
    for test, name in enumerate(("decode", "prefill")):
        costs, overlap = fit(test, everything)
        fitted = {
            backend: [float(f"{cost:.3g}") for cost in own] for backend, own in zip(_BACKENDS, costs, strict=True)
        }
        print(name, fitted, f"overlap {overlap:.2f}" * test)
        shipped = np.array([speed.COSTS[backend][test] for backend in _BACKENDS])
        report("with the costs in speed.py", everything, test, predict(test, shipped, speed.OVERLAP, everything))
        groups = [[sample for sample in everything if sample.device == device] for device in devices]
        held_out = [
            predict(test, *fit(test, [s for s in everything if s.device != own[0].device]), own) for own in groups
        ]
        report("on a held-out device", [sample for own in groups for sample in own], test, np.concatenate(held_out))


if __name__ == "__main__":
    main()
