"""These jobs upload each variant as soon as it is measured, and fetch one back when another job needs it."""

from quantmill.config.methods import GGUF
from quantmill.config.sizes import parse_bytes
from quantmill.jobs.costs import PYTHON_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.records import file_history, integrity
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.release import Sent
from quantmill.sources.headers import HEADER_BYTES_PER_TOKEN


def _upload(job: Job) -> Sent:
    """Upload a variant, unless it is rejected."""
    from quantmill.catalog import collect  # Every job imports this module, and only these need the Hub's uploads.
    from quantmill.records import hub_names
    from quantmill.release import variant_upload

    manifest = Manifest.load()
    manifest.check(job.spec)
    row, settings = manifest.row_of(job.spec), manifest.publish
    assert settings
    own = manifest.model_copy(update={"rows": [other for other in manifest.rows if other.model == row.model]})
    entry = next(entry for entry in collect.collect(own).variants if entry.name == row.name)
    if not hub_names.place(entry, settings):
        return Sent(files=[], warnings=[f"{row.name} of {row.model} is rejected, so it is not uploaded"])
    return Sent(files=variant_upload.upload(manifest, settings, entry, row.file))


def _restore(job: Job) -> Sent:
    from quantmill.release import variant_upload

    return Sent(files=variant_upload.restore(job.spec.parents["file"]))


def _holds(_manifest: Manifest, spec: Spec) -> bool:
    """Say whether the Hub has the file as it is now, and whether it has left the disk if it is meant to."""
    file = spec.parents["file"]
    if not spec.link.load(Sent).files:
        return True
    uploaded, is_in_the_way = (
        file_history.of(file).uploaded,
        spec.settings["delete_uploaded"] and file.artifact.exists(),
    )
    return uploaded is not None and not is_in_the_way and uploaded.hashes == integrity.current_hashes(file)


def _upload_cost(work: Workload) -> Cost:
    """A large GGUF's shards take its size again, until it is deleted. The time leaves the transfer out."""
    settings, file = work.spec.settings, work.spec.parents["file"]
    is_split = file.kind.format == GGUF and work.file_bytes > parse_bytes(settings["shard_size"])
    if not is_split:
        return Cost(0, PYTHON_BYTES, 2 + work.copying_seconds)
    header_bytes, seconds = HEADER_BYTES_PER_TOKEN * work.counts.vocabulary, 2 + 3 * work.copying_seconds
    if settings["delete_uploaded"]:
        return Cost(header_bytes, PYTHON_BYTES, seconds, work.file_bytes)
    return Cost(header_bytes + work.file_bytes, PYTHON_BYTES, seconds)


def _restore_cost(work: Workload) -> Cost:
    away = file_history.only_copy(work.spec.parents["file"])
    sizes = [file.bytes for file in away.files.values()] if away else [0]
    return Cost(sum(sizes), PYTHON_BYTES, 2 + 2 * work.copying_seconds, max(sizes) * (len(sizes) > 1))


UPLOAD = JobKind(
    "upload",
    ("model", "variant"),
    _upload,
    Sent,
    _upload_cost,
    local=True,
    most_cores=1,
    reads_file=False,
    holds=_holds,
)
REGISTERED = (
    UPLOAD,
    JobKind("restore", ("model", "variant"), _restore, Sent, _restore_cost, local=True, most_cores=1, reads_file=False),
)
