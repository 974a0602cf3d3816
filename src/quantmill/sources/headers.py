"""These jobs edit the header of a finished variant, whatever its method. Its tensors and its path stay as they are.

An edit always starts from the header that the file was made with, so the result does not depend on earlier edits.
"""

import hashlib
from dataclasses import replace
from pathlib import Path

from quantmill import files, paths
from quantmill.config.metadata import TEMPLATE_KEY, VOCABULARY, Value
from quantmill.config.methods import GGUF
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.formats import gguf_header
from quantmill.jobs.costs import LIBRARY_BYTES, PYTHON_BYTES, TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.methods import reference
from quantmill.model import folder, revisions, tokenizer
from quantmill.records import file_history, integrity
from quantmill.records.headers import HeaderResult, RevisionResult
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.records.results import FileResult, WeightsResult
from quantmill.runtimes.llamacpp import converter
from quantmill.runtimes.llamacpp.library import open_library
from quantmill.schema import fingerprint

HEADER_BYTES_PER_TOKEN = 70

_REVISED = ("tokenizer.", "general.sampling.", "general.license")


def _convert_revision(job: Job) -> RevisionResult:
    """Convert the small files of the source's newer revision to a GGUF without tensors."""
    name = job.spec.key["model"]
    model = job.result("weights", WeightsResult).model_copy(update={"pin": job.edits.source})
    with folder.view(model, name, weights=False) as source, job.output() as path:
        converter.convert_vocabulary(job.engine, source, path)
        with open_library(job.engine.layout) as library:
            values, repairs = reference.end_repairs(library, path, tokenizer.load(model, name))
        path.write_bytes(gguf_header.read(path).with_values(values).to_bytes())
    return RevisionResult(repairs=repairs)


def _edit(job: Job) -> HeaderResult:
    """Give a variant the header that the config and its source ask for now."""
    file, row = job.spec.parents["file"], Manifest.load().row_of(job.spec)
    values = job.edits.values(row.method, row.format)
    if fingerprint(values) != job.spec.settings["values"]:
        raise QuantmillError(f"{paths.MANIFEST} is from another config; run the workflow again")
    file_history.take(file)
    (_edit_gguf if row.format == GGUF else _edit_folder)(job, file, values)
    hashes = integrity.hashes(file)
    inside = {str(Path(name).relative_to(file.artifact)): digest for name, digest in hashes.items()}
    digest = inside["."] if row.format == GGUF else fingerprint(inside)
    return HeaderResult(bytes=files.size_bytes(file.artifact), sha256=digest, hashes=hashes)


def _edit_gguf(job: Job, file: Link, values: dict[str, Value]) -> None:
    """Write the file again beside itself, and put it in its place once it has been read back."""
    if not (original := file_history.folder(file) / file_history.FIRST_HEADER).exists():
        with files.staged(original) as part:
            part.write_bytes(gguf_header.read(file.artifact).to_bytes())
    header = gguf_header.read(original)
    if "revision" in job.spec.parents:
        header = _revised(header, gguf_header.read(job.file("revision")))
    files.sweep(file.artifact)
    with files.staged(file.artifact) as part:
        with part.open("wb") as target:
            target.write(header.with_values(values).to_bytes())
            gguf_header.append_data(file.artifact, target)
        try:
            edited = verify.read_back(job.engine, part, None, recipe=False)
        except QuantmillError as error:
            raise QuantmillError(f"the file is left as it was, since {error}; check the model's `metadata`") from error
        if edited.tensors_sha256 != job.result("file", FileResult).tensors_sha256:
            raise QuantmillError(f"the tensors of {file.artifact} changed while it was copied; check the disk")
        file_history.note_versions(file, {str(file.artifact): edited.sha256})
    files.remember(file.artifact, edited.sha256)


def _revised(header: gguf_header.Header, revision: gguf_header.Header) -> gguf_header.Header:
    def is_revised(key: str) -> bool:
        return key.startswith(_REVISED) and not VOCABULARY.fullmatch(key)

    kept = {key: entry for key, entry in header.entries.items() if not is_revised(key)}
    return replace(header, entries=kept | {key: entry for key, entry in revision.entries.items() if is_revised(key)})


def _edit_folder(job: Job, file: Link, values: dict[str, Value]) -> None:
    """Replace the tokenizer's settings and the chat template in a safetensors folder."""
    if not (original := file_history.folder(file) / "original").exists():
        with files.staged(original) as part:
            part.mkdir()
            for name, content in _settings(file.artifact).items():
                _write(part / name, content)
    wanted = _settings(original)
    if job.edits.is_revised:
        name = job.spec.key["model"]
        trusted = any(
            model.trust_remote_code for model in Manifest.load().parsed_config().models if model.catalog_name == name
        )
        model = WeightsResult(pin=job.edits.source, trust_remote_code=trusted)
        with folder.view(model, name, weights=False) as source:
            folder.stop_at(source, tokenizer.load(model, name).turn_ends())
            wanted = _settings(source)
    if template := values.get(TEMPLATE_KEY):  # To transformers, this file comes before tokenizer_config.json.
        wanted[revisions.TEMPLATE_FILE] = str(template).encode()
    gone = _settings(file.artifact).keys() - wanted.keys()
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in wanted.items()}
    hashes |= dict.fromkeys(gone, file_history.ABSENT)
    file_history.note_versions(file, {str(file.artifact / name): digest for name, digest in hashes.items()})
    for name, content in wanted.items():
        _write(file.artifact / name, content)
    for name in gone:
        (file.artifact / name).unlink()


def _settings(top: Path) -> dict[str, bytes]:
    named = ((str(path.relative_to(top)), path) for path in files.walk(top))
    return {name: path.read_bytes() for name, path in named if revisions.holds_settings(name)}


def _write(path: Path, content: bytes) -> None:
    with files.staged(path) as part:
        part.write_bytes(content)


def _holds(_manifest: Manifest, spec: Spec) -> bool:
    return spec.link.load(HeaderResult).hashes == integrity.current_hashes(spec.parents["file"])


def _cost(work: Workload) -> Cost:
    header_bytes = HEADER_BYTES_PER_TOKEN * work.counts.vocabulary
    if "engine" not in work.spec.parents:
        return Cost(0, PYTHON_BYTES + LIBRARY_BYTES, 2)
    return Cost(header_bytes, PYTHON_BYTES + LIBRARY_BYTES, 2 + 3 * work.copying_seconds, work.file_bytes)


REGISTERED = (
    JobKind(
        "revision",
        ("model",),
        _convert_revision,
        RevisionResult,
        lambda work: Cost(HEADER_BYTES_PER_TOKEN * work.counts.vocabulary, TORCH_BYTES, 20),
        outputs=(paths.REVISION,),
        local=True,
        most_cores=1,
        reads_weights=False,
    ),
    JobKind("header", ("model", "variant"), _edit, HeaderResult, _cost, most_cores=1, holds=_holds),
)
