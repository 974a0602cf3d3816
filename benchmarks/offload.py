"""Scoring a model that does not fit the GPU, against scoring it with the whole GPU free.

python -m benchmarks.offload, in the folder of a finished run on one NVIDIA GPU. It fills the GPU with ballast until
there is room for only a share of each model's first variant, then scores and times that file again.
"""

import contextlib
import io
import os
import time

import torch

from quantmill.config.models import Speed
from quantmill.corpus import windows
from quantmill.engine.core import Engine
from quantmill.engine.runtime import open_runtime
from quantmill.evaluate import divergence, speed
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.results import Divergence, EngineResult

_RESERVE_BYTES = 1_900_000_000  # the engine's margin of 1 GiB, its CUDA context and its buffers


def score(engine: Engine, job: Spec, share: float) -> str:
    model, reference = job.parents["file"].artifact, job.parents["reference_scores"].artifact
    tokens = [window.tokens for window in windows.load(job.parents["corpus"].artifact)]
    torch.cuda.empty_cache()
    room_bytes = _RESERVE_BYTES + int(share * model.stat().st_size)
    _ballast = torch.empty(max(0, torch.cuda.mem_get_info()[0] - room_bytes), dtype=torch.uint8, device="cuda")
    start = time.perf_counter()
    with open_runtime(engine, model, length=len(tokens[0])) as runtime:
        kld = divergence.score_variant(runtime, tokens, reference, engine.threads)["kld"]
    seconds = time.perf_counter() - start
    (timed,) = speed.measure(engine, model, Speed.model_validate({"prompt": 128, "generate": 16, "repetitions": 2}))
    return (
        f"room for {share:4.0%}: KLD {kld / job.link.load(Divergence).kld:.4f} of the run's in {seconds:.1f} s, "
        f"decode {timed.decode_tps:.0f} t/s, placement {(timed.hardware.offload or 'all on the GPU')[:70]}"
    )


def main() -> None:
    jobs = Manifest.load().jobs
    engine = Engine(jobs[0].link.load(EngineResult).request, os.cpu_count() or 1)
    first = {job.key["model"]: job for job in reversed(jobs) if job.step == "divergence"}
    for name, job in first.items():
        for share in (2, 0.5, 0.1):
            with contextlib.redirect_stdout(io.StringIO()):
                report = score(engine, job, share)
            print(f"{name} {job.key['variant']}, {report}", flush=True)


if __name__ == "__main__":
    main()
