"""A dry run of many 8B-shaped models and variants, and the catalog of that size from one finished run's records.

python -m benchmarks.scale FINISHED_RUN WORK_DIR [--models 50] [--variants 40]
"""

import argparse
import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import save_file

from quantmill import files, paths
from quantmill.catalog import exports
from quantmill.records.jobs import Manifest
from quantmill.workflow import lifecycle

_SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **{"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finished", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", type=int, default=50)
    parser.add_argument("--variants", type=int, default=40)
    args = parser.parse_args()
    with contextlib.chdir(args.finished):
        records = {spec.step: json.loads(Path(spec.link.record).read_bytes()) for spec in Manifest.load().jobs}
    args.work.mkdir(parents=True)
    os.chdir(args.work)
    for index in range(args.models):
        for name, content in {"config.json": _SHAPE, "tokenizer.json": {}}.items():
            files.write_text(Path(f"model-{index}") / name, json.dumps(content))
        save_file({"one": np.zeros(1)}, f"model-{index}/model.safetensors")
    variants = [{"method": "stock", "type": "Q4_K_M", "name": f"variant-{index}"} for index in range(args.variants)]
    config = {"models": [f"model-{index}" for index in range(args.models)], "variants": variants}
    files.write_text(Path(paths.DEFAULT_CONFIG), yaml.safe_dump(config))

    start = time.perf_counter()
    subprocess.run(lifecycle.command([], ["--dry-run"]), check=True, capture_output=True)
    manifest = lifecycle.make_plan([Path(paths.DEFAULT_CONFIG)])
    print(f"dry run of {len(manifest.jobs)} jobs: {time.perf_counter() - start:.1f} s")

    for link in (spec.link for spec in manifest.jobs if spec.step != "engine" and spec.step in records):
        record = records[link.step] | {"fingerprint": link.fingerprint, "inputs": None, "checksum": None}
        record["result"] = record["result"] | ({"tensors_sha256": link.fingerprint} if link.step == "stock" else {})
        files.write_text(Path(link.record), json.dumps(record))
    start = time.perf_counter()
    rows = len(exports.write(manifest, with_files=False).variants)
    site_mb = Path(paths.CATALOG_SITE).stat().st_size / 1e6
    print(f"catalog of {rows} rows: {time.perf_counter() - start:.1f} s; index.html has {site_mb:.1f} MB")


if __name__ == "__main__":
    main()
