"""Make a GGUF with auto-round from one of quantmill's corpora, for `benchmarks.tuned --rival`, and time it.

python benchmarks/rival.py MODEL CORPUS.jsonl SCHEME OUTPUT_DIR, in an environment of its own with auto-round.
It needs a newer gguf than the released one: put a recent llama.cpp's gguf-py on PYTHONPATH.

It uses `iters=0`, which auto-round recommends for GGUF and which is its fastest way with calibration.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "corpus", "scheme", "output"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    windows = [torch.tensor([json.loads(line)["tokens"]]) for line in Path(arguments.corpus).read_bytes().splitlines()]
    start = time.perf_counter()
    halved = torch.cpu._is_avx512_bf16_supported()  # as in quantmill, since it is many times slower without
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16 if halved else torch.float32)
    AutoRound(
        model,
        AutoTokenizer.from_pretrained(arguments.model),
        scheme=f"GGUF:{arguments.scheme.upper()}",
        iters=0,
        dataset=windows,
        nsamples=len(windows),
        seqlen=windows[0].shape[1],
        amp=halved,
    ).quantize_and_save(arguments.output, format=f"gguf:{arguments.scheme.lower()}")
    print(f"auto-round {arguments.scheme}: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
