"""The `existing` method takes in someone else's GGUF, so that it is measured beside the catalog's own files."""

import re
from collections.abc import Iterator
from pathlib import Path

from quantmill import paths
from quantmill.config.expansion import Variant
from quantmill.config.methods import GGUF, Combination
from quantmill.config.variants import VariantEntry
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.jobs.costs import PYTHON_BYTES, TORCH_BYTES, Cost
from quantmill.jobs.graph import PlannedModel
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.jobs.method import Method
from quantmill.jobs.sizes import SizedModel
from quantmill.model import folder
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.results import (
    FileResult,
)
from quantmill.runtimes.llamacpp import gguf_files


class Existing(Method):
    name, format, keys = "existing", GGUF, ("source", "model")

    def check_entry(self, entry: VariantEntry) -> None:
        if not (entry.source and all(".gguf" in source for source in entry.source)):
            raise ValueError("an existing variant needs a GGUF; name one, such as `source: org/repo/file.gguf`")

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        for source in entry.source:
            stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf(@.*)?$", "", source).rpartition("/")[2]
            word = re.sub(r"[^\w.+-]+", "-", stem)[-60:].strip(".")
            yield Combination(f"{self.name}-{word}", word, {"source": source, "model": entry.model}, calibrated=False)

    def add_jobs(self, model: PlannedModel, variant: Variant) -> dict[str, Link]:
        pin = model.plan.pins.existing[str(variant.source)]
        download = model.add("download", [variant.name], pin.model_dump(exclude_defaults=True))
        return {"file": model.add("existing", [variant.name], download=download, **model.proven)}

    def estimate_bytes(self, model: SizedModel, variant: Variant) -> int:
        return model.downloads[variant.name].weight_bytes


def _download(job: Job) -> ModelPin:
    """Fetch an adapter, or someone else's GGUF."""
    pin = ModelPin.model_validate(job.spec.settings)
    folder.locate(pin, sorted(pin.files))
    return pin


def _take_in(job: Job) -> FileResult:
    """Take in someone else's GGUF. One file is linked, and shards are joined."""
    pin = job.result("download", ModelPin)
    source = folder.gguf_of(pin)
    if difference := _difference(job, source):
        raise QuantmillError(
            f"{source.name} is not a variant of {job.spec.key['model']}: {difference}; name one that is"
        )
    with job.output() as path:
        gguf_files.check_whole(job.engine, source)
        if len(pin.files) > 1:
            gguf_files.rewrite(job.engine, source, path, {})
        else:
            path.symlink_to(source)
        return verify.read_back(job.engine, path, None, recipe=False)


def _difference(job: Job, source: Path) -> str | None:
    """Say how the file differs from the reference. Converters write different tensors, so only common ones count."""
    theirs, ours = (gguf_files.outline(job.engine, path)[0] for path in (source, job.file("reference")))
    if theirs.architecture != ours.architecture:
        return f"its architecture is {theirs.architecture}, not {ours.architecture}"
    if (blocks := theirs.number("block_count", 0, 0)) != ours.number("block_count", 0, 0):
        return f"it has {blocks} blocks"
    shapes = {tensor.name: tensor.shape for tensor in ours.tensors}
    return next(
        (f"its {t.name} has another shape" for t in theirs.tensors if shapes.get(t.name, t.shape) != t.shape), None
    )


REGISTERED = (
    Existing(),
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
)
