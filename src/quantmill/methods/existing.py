"""The `existing` method takes in someone else's GGUF or folder, so that it is measured beside the catalog's own."""

import re
from collections.abc import Iterator
from pathlib import Path

from quantmill import paths
from quantmill.config.expansion import Variant
from quantmill.config.methods import GGUF, MLX, SAFETENSORS, Combination
from quantmill.config.variants import VariantEntry, names_gguf
from quantmill.evaluate import verify
from quantmill.formats import gguf_header, mlx_families
from quantmill.jobs.costs import PYTHON_BYTES, TORCH_BYTES, Cost
from quantmill.jobs.graph import PlannedModel
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.jobs.method import Method
from quantmill.jobs.sizes import SizedModel
from quantmill.methods import existing_folder, sameness
from quantmill.model import folder
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.results import FileResult
from quantmill.runtimes.llamacpp import gguf_files


class Existing(Method):
    name, format, keys = "existing", GGUF, ("source", "model")

    def check_entry(self, entry: VariantEntry) -> None:
        if not entry.source:
            raise ValueError("an existing variant needs a GGUF or a folder; name one, as `source: org/repo/file.gguf`")
        if entry.format:
            raise ValueError("an existing variant has the format of its source; remove `format`")

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        for source in entry.source:
            form = GGUF if names_gguf(source) else SAFETENSORS
            stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf(@.*)?$|@[^/]*$", "", source)
            word = re.sub(r"[^\w.+-]+", "-", Path(stem).name)[-60:].strip(".") or "folder"
            fields = {"source": source, "source_format": form, "model": entry.model}
            yield Combination(f"{self.name}-{word}", word, fields, calibrated=False)

    def add_jobs(self, model: PlannedModel, variant: Variant) -> dict[str, Link]:
        pin = model.plan.pins.existing[str(variant.source)]
        download = model.add("download", [variant.name], pin.model_dump(exclude_defaults=True))
        if self.format == GGUF:
            return {"file": model.add("existing", [variant.name], download=download, **model.proven)}
        step = existing_folder.STEPS[self.format]
        file = model.add(step, [variant.name], download=download, weights=model.weights, **model.proven)
        return {"file": file, "reload": model.add("reload", [variant.name], file=file, weights=model.weights)}

    def estimate_bytes(self, model: SizedModel, variant: Variant) -> int:
        return sum(file.bytes for file in model.downloads[variant.name].files.values())


class ExistingCheckpoint(Existing):
    format = SAFETENSORS


class ExistingMlx(Existing):
    format = MLX


def pinned(variant: Variant, pin: ModelPin, name: str, model: ModelPin) -> Variant:
    """Return a variant with the format that its pin shows, and refuse a folder whose config is not the model's."""
    if pin.is_gguf:
        return variant
    sameness.refuse(pin.source, name, sameness.of_shapes(pin.shape, model.shape))
    if pin.shape.quantization != MLX:
        return variant
    mlx_families.family(folder.read_json(folder.locate(pin, ["config.json"]) / "config.json"))
    return variant.model_copy(update={"source_format": MLX})


def _download(job: Job) -> ModelPin:
    """Fetch an adapter, or someone else's variant."""
    pin = ModelPin.model_validate(job.spec.settings)
    folder.locate(pin, sorted(pin.files))
    return pin


def _take_in(job: Job) -> FileResult:
    """Take in someone else's GGUF. One file is linked, and shards are joined."""
    pin = job.result("download", ModelPin)
    source = folder.gguf_of(pin)
    sameness.refuse(source.name, job.spec.key["model"], _difference(job, source))
    with job.output() as path:
        gguf_files.check_whole(job.engine, source)
        if len(pin.files) > 1:
            gguf_files.rewrite(job.engine, source, path, {})
        else:
            path.symlink_to(source)
        return verify.read_back(job.engine, path, None, recipe=False)


def _difference(job: Job, source: Path) -> str | None:
    both = (source, job.file("reference"))
    outlines = (gguf_files.outline(job.engine, path)[0] for path in both)
    tokens = (gguf_header.read(path).ordinary_tokens() for path in both)
    return sameness.of_ggufs(*outlines) or sameness.of_tokens(*tokens)


REGISTERED = (
    Existing(),
    ExistingCheckpoint(),
    ExistingMlx(),
    JobKind(
        "download",
        ("model", "variant"),
        _download,
        ModelPin,
        lambda work: Cost(work.file_bytes, TORCH_BYTES, 5),
        local=True,
        downloads=True,
        restorable=True,
    ),
    JobKind(
        "existing",
        ("model", "variant"),
        _take_in,
        FileResult,
        lambda work: Cost(0, work.file_bytes + PYTHON_BYTES, 2 + 3 * work.copying_seconds),
        outputs=(paths.EXISTING_GGUF,),
        format=GGUF,
        most_cores=1,
    ),
    *existing_folder.KINDS,
)
