"""Time a safetensors variant, or its source, in transformers."""

from contextlib import nullcontext

from quantmill.config.models import Speed
from quantmill.jobs.harness import Job, main
from quantmill.model import folder
from quantmill.records.results import FileResult, SpeedResult, WeightsResult


def run(job: Job) -> SpeedResult:
    from quantmill.evaluate import timing  # torch reads its thread count, which `main` sets, on import
    from quantmill.runtimes.transformers import loading

    weights, is_variant = job.result("weights", WeightsResult), "file" in job.spec.parents
    dtype = loading.measuring_dtype(job.result("reference", FileResult).parameters)
    note = timing.UNPACKED if is_variant or weights.pin.shape.quantization else None
    with nullcontext(job.file("file")) if is_variant else folder.view(weights, "source", weights=True) as path:
        module = loading.load(path, dtype=dtype, trust_remote_code=weights.trust_remote_code)
        return timing.measure(module, Speed.model_validate(job.spec.settings), loading.engine_info(dtype), note)


if __name__ == "__main__":
    main(run)
