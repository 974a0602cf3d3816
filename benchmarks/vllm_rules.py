"""This compares what a plan says of variants with what vLLM's own scheme and kernel selection does with them.

python -m benchmarks.vllm_rules --work DIR [--vllm ENVIRONMENT]

The variants are of tiny random models. What `--work` holds is not made again, so without `--vllm` its report is shown.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.backends import vllm
from quantmill.config import config_file, expansion
from quantmill.methods.safetensors.method import method_of
from quantmill.methods.safetensors.quantizer import Quantizer
from quantmill.model.streamed import StreamedModel
from quantmill.runtimes.vllm import environment
from support import tiny
from support.checkpoints import calibrate

ONE = {"num_hidden_layers": 1}
FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA_4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
GEMMA_4 |= {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "dense": ("llama", ONE),
    "experts": ("qwen3_moe", ONE | tiny.EXPERTS),
    "narrow-experts": ("qwen3_moe", ONE | tiny.EXPERTS | {"hidden_size": 192}),
    "mixtral": ("mixtral", ONE | FOUR),
    "granite": ("granitemoe", FOUR),
    "granite-4": ("granitemoehybrid", ONE | FOUR | {"layer_types": ["attention"], "shared_intermediate_size": 256}),
    "gemma-4": ("gemma4_text", GEMMA_4),
    "llama-4": ("llama4_text", ONE | FOUR | {"num_experts_per_tok": 1, "intermediate_size_mlp": 256}),
}
COMMON = [
    {"method": "rtn", "bits": [4, 8], "symmetric": [True, False]},
    {"method": "rtn", "bits": 3},
    {"method": "rtn", "group_size": [16, 32]},
    {"method": ["int8", "fp8"], "granularity": ["channel", "tensor"], "activations": [False, True]},
    {"method": "int8", "symmetric": False, "activations": [False, True]},
    {"method": ["nvfp4", "mxfp4"], "activations": [False, True]},
    {"method": "fp8", "granularity": "block", "activations": [False, True]},
    {"method": "fp8", "cache_scales": True},
    {"method": "adaptive", "kld": 1, "types": ["nvfp4", "fp8"]},
    {"method": "adaptive", "kld": 1, "types": ["mxfp4", "int8"]},
]
ENTRIES = {
    "dense": [
        *COMMON,
        {"method": "rtn", "group_size": 256},
        {"method": "rtn", "keep": ["lm_head", "v_proj"], "name": "keeps-v"},
        {"method": "rtn", "keep": ["lm_head", "down_proj"], "name": "keeps-down"},
        {"method": "rtn", "keep": [], "name": "head"},
    ],
    "experts": COMMON,
    "narrow-experts": [{"method": ["rtn", "int8", "fp8", "nvfp4", "mxfp4"]}],
    "granite": [{"method": ["rtn", "fp8"]}, {"method": "rtn", "keep": ["lm_head", "layers.0"], "name": "keeps-one"}],
} | {name: [{"method": ["rtn", "fp8"]}] for name in ("mixtral", "granite-4", "gemma-4", "llama-4")}
WINDOWS = np.random.default_rng(0).integers(3, 200, (2, 32)).tolist()


def make(work: Path) -> dict[str, str | None]:
    """Make the variants, and return for each why the plan says that vLLM would not load it."""
    if not (tokenizer := work / "tokenizer").exists():
        tokenizer.mkdir(parents=True)
        tiny.sentencepiece_tokenizer(tokenizer)
    said = {}
    for name, (kind, changes) in MODELS.items():
        source = work / name if (work / name).exists() else tiny.model(work / name, tokenizer, kind, **changes)
        for variant in expansion.variants(config_file.parse({"models": ["a/b"], "variants": ENTRIES[name]})):
            scheme, folder = variant.scheme, work / f"{name}-{variant.name}"
            assert scheme
            if not folder.exists():
                model, method = StreamedModel(source), method_of(scheme)
                statistics = calibrate(source, work / f"{name}.statistics", WINDOWS) if variant.calibration else None
                mixed = {key: method.kind(scheme, 8 if "attn" in key else 4) for key in model.sources}
                Quantizer(model, scheme, WINDOWS[0], statistics, WINDOWS).quantize(
                    folder, mixed if scheme.kld else None
                )
            said[folder.name] = method_of(scheme).vllm_refusal(scheme, source / "config.json")
    return said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--vllm", metavar="ENVIRONMENT")
    args = parser.parse_args()
    said, report = make(args.work), args.work / "report.json"
    if args.vllm:
        with vllm.selector(environment.named(args.vllm)) as worker:
            cards = {name: vllm.select(worker, {"model": str(args.work.absolute() / name)}) for name in said}
        report.write_text(json.dumps(cards, indent=1, default=lambda card: card.model_dump(exclude_defaults=True)))
    found: dict[str, dict[str, Any]] = json.loads(report.read_text())
    agreeing = 0
    for name, refusal in said.items():
        agreeing += (agrees := all("error" not in on_card for on_card in found[name].values()) == (refusal is None))
        cards = (
            f"{card}: {own.get('error') or ' + '.join(own.get('kernels', []))}" for card, own in found[name].items()
        )
        print("same" if agrees else "DIFFERENT", name, "flagged" if refusal else "accepted", *cards, sep=" | ")
    print(f"The plan agrees with vLLM on {agreeing} of {len(said)} variants.")


if __name__ == "__main__":
    main()
