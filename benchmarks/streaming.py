"""This measures the peak memory and time of the block-by-block pass that proves a conversion, by the model's depth.

python -m benchmarks.streaming [--device cuda] [--hidden 4096] [--layers 4 32]

It needs only torch and transformers. The default shape is that of an 8B Llama, with random weights.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from quantmill.model.streamed import StreamedModel


def write_model(folder: Path, hidden: int, layers: int, vocabulary: int) -> int:
    """Write a random Llama with one shard for each block, which needs little memory, and return its bytes."""
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        num_key_value_heads=hidden // 512,
        vocab_size=vocabulary,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(max(shape.numel() for shape in shapes.values()) + len(shapes))).bfloat16()
    shards: dict[str, list[str]] = {}
    for name in shapes:
        shards.setdefault("".join(re.findall(r"\d+", name)) or "outer", []).append(name)
    starts = {name: start for start, name in enumerate(shapes)}

    def weights(name: str) -> torch.Tensor:
        values = noise[starts[name] :][: shapes[name].numel()].view(shapes[name])
        return values + 1 if "norm" in name else values.clone()

    for shard, names in shards.items():
        save_file({name: weights(name) for name in names}, folder / f"model-{shard}.safetensors")
    return 2 * sum(shape.numel() for shape in shapes.values())


def peak_bytes(device: str) -> int:
    """Return the most memory that this process has had on the device so far."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def forward(folder: Path, device: str) -> tuple[float, int, int]:
    """Return the seconds, peak resident bytes and peak GPU bytes of one pass. Call this in a fresh process."""
    torch.zeros(1, device=device)
    start = time.perf_counter()
    StreamedModel(folder, device=device).logits(list(range(256)))
    return time.perf_counter() - start, peak_bytes("cpu"), peak_bytes(device) if device == "cuda" else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", default=["cpu"], choices=["cpu", "cuda"])
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 32])
    arguments = parser.parse_args()
    first: dict[str, int] = {}
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as scratch:
            size_bytes = write_model(Path(scratch), arguments.hidden, layers, arguments.vocabulary)
            for device in arguments.device:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, resident_bytes, gpu_bytes = pool.submit(forward, Path(scratch), device).result()
                most_bytes = gpu_bytes or resident_bytes
                print(
                    f"{device:4} {layers:3} layers, {size_bytes / 1e9:5.1f} GB on disk: {seconds:5.1f} s, "
                    f"RAM {resident_bytes / 1e9:.2f} GB, GPU {gpu_bytes / 1e9:.2f} GB, "
                    f"{most_bytes / first.setdefault(device, most_bytes):.2f} times the first peak",
                    flush=True,
                )


if __name__ == "__main__":
    main()
