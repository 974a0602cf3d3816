"""Take in someone else's GGUF. One file is linked, and shards are joined."""

from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.jobs.harness import Job, main
from quantmill.model import folder
from quantmill.records.lock import ModelPin
from quantmill.records.results import FileResult
from quantmill.runtimes.llamacpp import rewriting, tables
from quantmill.runtimes.llamacpp.library import open_library


def run(job: Job) -> FileResult:
    pin = job.result("download", ModelPin)
    source = folder.gguf_of(pin)
    if difference := _difference(job, source):
        raise QuantmillError(
            f"{source.name} is not a variant of {job.spec.key['model']}: {difference}; name one that is"
        )
    with job.output() as path:
        with open_library(job.engine.layout) as library:
            rewriting.check_whole(library, source)
            if len(pin.files) > 1:
                rewriting.rewrite(library, source, path, {})
            else:
                path.symlink_to(source)
        return verify.read_back(job.engine, path, None, recipe=False)


def _difference(job: Job, source: Path) -> str | None:
    """Converters differ in which tensors they write, so only those that both files have are compared."""
    with open_library(job.engine.layout) as library:
        theirs, ours = (tables.outline(library, path)[0] for path in (source, job.file("reference")))
    if theirs.architecture != ours.architecture:
        return f"its architecture is {theirs.architecture}, not {ours.architecture}"
    if (blocks := theirs.number("block_count", 0, 0)) != ours.number("block_count", 0, 0):
        return f"it has {blocks} blocks"
    shapes = {tensor.name: tensor.shape for tensor in ours.tensors}
    return next(
        (f"its {t.name} has another shape" for t in theirs.tensors if shapes.get(t.name, t.shape) != t.shape), None
    )


if __name__ == "__main__":
    main(run)
