"""Allocate a model's true shape for a whole machine, and hold the estimate against llama.cpp's own allocation.

    python -m benchmarks.machines CONFIG.json... --engine DIR --source DIR --gpu "RTX 4090" --ram 256GB --context 32k

The losses are made up, as no weights are read. llama.cpp places a sparse GGUF on the GPU of pretend_gpu.c.
"""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from quantmill.config import gguf_types, hardware
from quantmill.config.models import DeviceSettings
from quantmill.config.variants import FitTarget
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, memory, offload
from quantmill.fit.setup import Setup
from quantmill.jobs.sizes import Sizer
from quantmill.methods.tuned.machine import Placer
from quantmill.records.allocation import TargetMachine
from quantmill.records.outline import Outline
from quantmill.runtimes.llamacpp import gguf_files, sparse
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import process
from support.project import request_for


def problem(outline: Outline, seed: int = 0) -> tuple[dict[str, dict[str, int]], dict[str, dict[str, float]]]:
    """Return each matrix's sizes and losses. A bit quarters a loss, and an expert counts as often as it is used."""
    model, unread = anatomy.anatomy(outline), anatomy.not_loaded(outline, unified=False)
    draw, options, losses = np.random.default_rng(seed), {}, {}
    for tensor in outline.tensors:
        if tensor.is_matrix and tensor.kind in ("BF16", "F16") and tensor.shape[0] % 32 == 0:
            kinds = [gguf_types.HIGHEST_TYPE] if tensor.name in unread else gguf_types.candidates(tensor.shape[0])
            blocks = {kind: outline.block_sizes[kind] for kind in kinds}
            options[tensor.name] = {kind: tensor.elements // count * size for kind, (count, size) in blocks.items()}
            used = model.active_experts / model.experts if "_exps." in tensor.name else 1
            weight = 1e-9 * used * tensor.elements * draw.lognormal(0, 1)
            losses[tensor.name] = {kind: weight * 4 ** (-8 * size / count) for kind, (count, size) in blocks.items()}
    return options, losses


def machine_of(
    outline: Outline, added: Sequence[dict[str, object]] = (), **keys: object
) -> tuple[TargetMachine, Setup]:
    target = FitTarget.model_validate(keys)
    devices = hardware.resolve(target.gpu, hardware.table([*map(DeviceSettings.model_validate, added)]))
    machine = TargetMachine(target=target, devices=[*map(asdict, devices)], outline=outline, taken_bytes=0)
    return machine, Setup.of(target, devices)


def pretend_gpu(engine: Engine, source: Path, folder: Path) -> Path:
    """Compile the backend for an engine that was built from this source tree."""
    includes = [f"-I{source / 'ggml' / part}" for part in ("include", "src")]
    target, code = folder / "libpretend.so", Path(__file__).with_name("pretend_gpu.c")
    libraries = [f"-L{engine.layout.library.parent}", "-lggml-base"]
    process.run(["cc", "-shared", "-fPIC", *includes, code, *libraries, "-o", target])
    return target


def buffers(engine: Engine, backend: Path, outline: Outline, kinds: Mapping[str, str], setup: Setup) -> list[list[int]]:
    """Return the MiB of weights, cache and working memory that llama.cpp would allocate on the GPU and on the host."""
    options = ["-c", setup.context, "-np", 1, "-fa", "on", "-ngl", setup.gpu_layers or 999, "-v"]
    options += ["--n-cpu-moe", setup.cpu_experts]
    with sparse.stand_in(outline) as plain:
        gguf_files.start_file(engine, plain, path := plain.with_name("typed.gguf"), kinds)
        command = [engine.layout.tools / "llama-fit-params", "--device", "GPU", "-m", path, *options]
        log = process.run(command, env=os.environ | {"GGML_BACKEND_PATH": str(backend)}, with_errors=True, check=False)
    rows = re.findall(r"- (GPU|Host|CPU\w*) .*?(\d+) \+ +(\d+) \+ +(\d+)\)? +(?:\+ +-?\d+ +)?\|$", log, re.MULTILINE)
    if not rows:
        raise QuantmillError(process.essence(log.splitlines()))
    first = {name: [*map(int, sizes)] for name, *sizes in reversed(rows)}
    return [first.pop("GPU"), [*map(sum, zip(*first.values(), strict=True))]]


def report(engine: Engine, backend: Path, outline: Outline, keys: Mapping[str, str]) -> Iterator[str]:
    model, (options, losses) = anatomy.anatomy(outline), problem(outline)
    machine, setup = machine_of(outline, **keys)
    start = time.process_time()
    if (kinds := Placer(machine, options).choose(losses)) is None:
        yield "nothing fits"
        return
    seconds, sizes = time.process_time() - start, anatomy.gguf_sizes(outline, kinds)
    setup = offload.settle(model, sizes, setup)
    bpw, tps = 8 * sizes.file_bytes / outline.parameters, offload.decode_tps(model, sizes, setup)
    yield (
        f"{bpw:.2f} bpw, an estimated {tps:.1f} "
        f"tokens/s with {offload.describe(model, setup) or 'no offload'}, chosen in {seconds:.1f} CPU seconds"
    )
    for share, theirs in zip(
        memory.place(model, sizes, setup), buffers(engine, backend, outline, kinds, setup), strict=True
    ):
        ours = [size // 2**20 for size in (share.weight_bytes, share.cache_bytes, *share.working_bytes)]
        yield (
            f"{'host' if share.on_host else 'GPU'}, of {(share.capacity_bytes or 0) // 2**20} MiB: "
            "weights {} (llama.cpp {}), cache {} ({}), working memory {} to {} ({})".format(
                ours[0], theirs[0], ours[1], theirs[1], ours[2], ours[3], theirs[2]
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="+")
    parser.add_argument("--engine", required=True, help="a build of llama.cpp")
    parser.add_argument("--source", type=Path, required=True, help="the source tree of that build")
    for key, default in {"gpu": "RTX 4090", "ram": "256GB", "context": "32k"}.items():
        parser.add_argument(f"--{key}", default=default)
    arguments = parser.parse_args()
    sizer, keys = (
        Sizer(request_for(path=arguments.engine)),
        {k: getattr(arguments, k) for k in ("gpu", "ram", "context")},
    )
    with tempfile.TemporaryDirectory() as scratch:
        backend = pretend_gpu(sizer.engine, arguments.source, Path(scratch))
        for path in arguments.configs:
            try:
                print(path.stem, *report(sizer.engine, backend, sizer.from_config(path), keys), sep="\n  ")
            except QuantmillError as error:
                print(f"{path.stem}: {error}")


if __name__ == "__main__":
    main()
