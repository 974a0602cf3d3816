"""Measure the memory and the speed of a variant that quantmill's loader has loaded, on Linux.

python -m benchmarks.loading FOLDER [--unpacked] [--timed]
"""

import argparse
import json
import re
import time
from pathlib import Path

import torch

from quantmill import files, loader

PROMPT_TOKENS, NEW_TOKENS, WINDOW_TOKENS = 32, 4, 512


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unpacked", action="store_true")
    parser.add_argument("--timed", action="store_true", help="also time one token and a window")
    arguments = parser.parse_args()
    folder_bytes, imported_bytes = files.size_bytes(arguments.folder), resident_bytes("VmRSS")
    module = loader.load(arguments.folder, packed=not arguments.unpacked)
    ids = torch.arange(1000, 1000 + WINDOW_TOKENS, device=module.device)[None]
    module.generate(ids[:, :PROMPT_TOKENS], max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)
    peak_bytes = resident_bytes("VmHWM") - imported_bytes
    found = {"folder_mb": folder_bytes // 10**6, "peak_mb": peak_bytes // 10**6}
    found["ratio"] = round(peak_bytes / folder_bytes, 2)
    print(json.dumps(found))
    if not arguments.timed:
        return
    module.float()  # Jobs score in float32, which most CPUs run far faster.
    for name, tokens in {"token_cpu_seconds": 1, "window_cpu_seconds": WINDOW_TOKENS}.items():
        start = time.process_time()
        module(ids[:, :tokens])
        print(f"{name}: {time.process_time() - start:.2f}")


if __name__ == "__main__":
    main()
