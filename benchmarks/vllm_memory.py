"""The fit model for vLLM against the memory accounting in published start-up logs.

python -m benchmarks.vllm_memory DATA LOGS

DATA holds configs/NAME.json. LOGS is accuracy/results/v0.19.0/logs of llm-d-incubation/llm-d-planner at commit
d3121e059da8. Those servers ran on H100s with vLLM's default of 1024 sequences, and with 95% of the memory.
"""

import argparse
import ast
import re
from dataclasses import replace
from pathlib import Path

from quantmill.config import hardware
from quantmill.fit import anatomy, memory
from quantmill.fit.servers import VLLM
from quantmill.fit.setup import Setup
from quantmill.jobs.sizes import Sizer

_GIB = 2**30
_SEQUENCES = 1024
# A log's model has the shapes of the config whose pattern it matches.
_CONFIGS = {
    "Llama-3.1-8B": "meta-llama__Llama-3.1-8B",
    "Llama-3.3-70B": "meta-llama__Meta-Llama-3-70B",
    "CodeLlama-7b": "meta-llama__Llama-2-7b-hf",
    "Qwen2.5-72B|Kimi-Dev-72B": "Qwen__Qwen2.5-72B-Instruct",
    "Qwen3-8B": "Qwen__Qwen3-8B",
    "Qwen3-30B-A3B": "Qwen__Qwen3-30B-A3B",
    "Mixtral-8x7B": "mistralai__Mixtral-8x7B-v0.1",
    "DeepSeek-V2-Lite": "deepseek-ai__DeepSeek-V2-Lite",
    "gemma-3-27b": "google__gemma-3-27b-it",
    "gpt-oss-20b": "openai__gpt-oss-20b",
}
_KINDS = {"fp8": "FP8", "w8a8": "INT8", "w4a16": "INT4", "": "BF16"}
_USAGE = r"usage is (\S+) GiB for weight, (\S+) GiB for peak activation, (\S+) GiB for non-torch memory, and (\S+) GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("logs", type=Path)
    arguments = parser.parse_args()
    sizer = Sizer()
    outlines = {key: sizer.from_config(arguments.data / f"configs/{name}.json") for key, name in _CONFIGS.items()}
    results = {}  # Runs that repeat a setup count once.
    for log in (path.read_text() for path in sorted(arguments.logs.glob("*.log"))):
        if not (usage := re.search(_USAGE, log)):
            continue
        flags = ast.literal_eval(re.findall(r"non-default args: (.*)", log)[0])
        key = next((key for key in outlines if re.search(key, flags["model"])), None)
        if not key or "pipeline_parallel_size" in flags or flags.get("dtype") == "float32":
            continue
        kind = next(kind for word, kind in _KINDS.items() if word in flags["model"] + flags.get("quantization", ""))
        count, cache = flags.get("tensor_parallel_size", 1), flags.get("kv_cache_dtype", "f16")
        setup = Setup(hardware.resolve(f"{count}x H100 SXM", hardware.table()), flags["max_model_len"], 1, cache, VLLM)
        model, sizes = anatomy.anatomy(outlines[key]), anatomy.safetensors_sizes(outlines[key], kind)
        one = memory.place(model, sizes, setup)[0]
        full = memory.place(model, sizes, replace(setup, sequences=_SEQUENCES))[0]
        low, high = (end / _GIB for end in full.working_bytes)
        weights_gib, *working = map(float, usage.groups())
        room_gib = float(re.findall(r"Available KV cache memory: (\S+)", log)[0])
        sequence_gib = room_gib / float(re.findall(r"tokens per request: (\S+)x", log)[0])
        errors = one.weight_bytes / _GIB / weights_gib - 1, one.cache_bytes / _GIB / sequence_gib - 1
        results[key, kind, count, cache] = (*errors, low, sum(working), high)
    for (key, kind, count, cache), (weights, caches, low, used, high) in results.items():
        print(f"  {key} {kind}, on {count}, {cache}: weights {weights:+.1%}, cache {caches:+.1%},", end="")
        print(f" working memory {used:.2f} GiB in {low:.2f}-{high:.2f}" + "!" * (not low <= used <= high))
    close = [sum(abs(result[index]) <= 0.01 for result in results.values()) for index in (0, 1)]
    inside = sum(low <= used <= high for *_, low, used, high in results.values())
    print(f"{len(results)} setups: {close[0]} weights and {close[1]} caches within 1%, {inside} working in range")


if __name__ == "__main__":
    main()
