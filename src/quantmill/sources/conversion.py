"""These jobs fetch a source model, convert it to the reference GGUF, and prove the conversion."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from quantmill import files, paths
from quantmill.backends import placement
from quantmill.config import matrix
from quantmill.config.methods import GGUF
from quantmill.corpus import prompts
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.fit.anatomy import anatomy
from quantmill.jobs.costs import CORE_FLOPS, LIBRARY_BYTES, TORCH_BYTES, Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.tokenizers import source_tokenizer
from quantmill.methods import hollow, reference
from quantmill.model import file_selection, folder, revisions, sentence_pieces, weight_files
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.outline import Outline
from quantmill.records.results import EngineResult, FileResult, ParityResult, WeightsResult
from quantmill.runtimes.llamacpp import converter, gguf_files
from quantmill.runtimes.llamacpp.runtime import open_runtime
from quantmill.schema import fingerprint
from quantmill.system import downloads, hub

_UNPACKED_LIMIT = 0.15  # llama.cpp multiplies quantized weights with 8-bit activations.


def fetch(job: Job) -> WeightsResult:
    """Fetch a model, once the engine has shown that it can do all that the config asks with it."""
    name, manifest = job.spec.key["model"], Manifest.load()
    pin = manifest.pins.get(name)
    kept = manifest.lock.kept_sources.get(name)
    if pin is None or fingerprint(kept.pin if kept else pin) != job.spec.settings["pin"]:
        raise QuantmillError(f"{paths.MANIFEST} is from another config; run the workflow again")
    model = WeightsResult(pin=pin, trust_remote_code=job.spec.settings["trust_remote_code"])
    variants = (row.variant for row in manifest.rows if row.variant and row.model == name)
    matrix.check_types(variants, job.result("engine", EngineResult).types)
    for tool, words in filter(
        None, dict.fromkeys(spec.kind.tool for spec in manifest.jobs if spec.key.get("model") == name)
    ):
        job.engine.require(tool, words)
    is_converted = not (pin.is_gguf or job.spec.settings.get("reference"))
    if pin.commit and is_converted and hub.absent(pin, pin.weight_files):
        with folder.view(model, name, weights=False) as small_files:
            converter.check_support(job.engine, small_files)
    if pin.commit:
        downloads.note(name, pin)
        place = hub.download(pin, pin.weight_files)
        weight_files.check(place / file for file in pin.weight_files)
    return model.model_copy(update={"facets": revisions.facets(pin)})


def _lists_present_files(manifest: Manifest, spec: Spec) -> bool:
    """Say whether the record lists the model's files, which a kept source in a folder may have added to or removed."""
    name = spec.key["model"]
    return name not in manifest.lock.kept_sources or spec.link.load(WeightsResult).pin == manifest.pins[name]


def convert(job: Job) -> FileResult:
    """Convert a model to a GGUF without loss. A source that is one already is linked, or joined from its shards."""
    model, repairs = job.result("weights", WeightsResult), list[str]()
    with job.output() as path:
        if model.pin.is_gguf:
            source, kind = folder.gguf_of(model.pin), None
            reference.check_source(job.engine, source)
        else:
            source, kind = path, _convert(job, model, path, repairs)
        with source_tokenizer(job) as tokenizer:
            repairs += reference.settle(job.engine, source, path, tokenizer)
        if job.spec.settings.get("hollow"):
            hollow.add_holes(job.engine, hollow.holes_of(model, job.spec.key["model"]), path)
        return verify.read_back(job.engine, path, kind, recipe=bool(kind)).model_copy(update={"repairs": repairs})


def _convert(job: Job, model: WeightsResult, path: Path, repairs: list[str]) -> str:
    """Run the converter, add what was mended for it to `repairs`, and return the file's type."""
    readable = _without_experts if job.spec.settings.get("hollow") else converter.readable
    with readable(model, job.spec.key["model"], job.spec.link.artifact, repairs) as source:
        try:
            return converter.convert(job.engine, source, path)
        except converter.UnsupportedModelError:
            raise
        except QuantmillError as error:
            raise QuantmillError(f"{error}; {folder.remote_code_advice(model)}") from error


@contextmanager
def _without_experts(model: WeightsResult, name: str, beside: Path, repairs: list[str]) -> Iterator[Path]:
    """Yield a copy of what a hollow reference holds of a model, as `converter.readable` yields all of it."""
    from quantmill.model import shards

    with folder.view(model, name, weights=True, repairs=repairs) as source, files.scratch(beside) as scratch:
        repairs += converter.rope_repairs(source) + sentence_pieces.missing_files(source)[1]
        shards.write_unpacked(source, scratch / source.name, hollow.holes_of(model, name).without())
        yield scratch / source.name


def read_outline(job: Job) -> Outline:
    """Keep the reference's header, which the catalog's fit tables are computed from."""
    outline = gguf_files.outline(job.engine, job.file("reference"))[0]
    anatomy(outline)  # An outline that the fit model refuses then fails this row, and not the whole catalog.
    return outline


def prove(job: Job) -> ParityResult:
    """Prove the conversion against transformers."""
    from quantmill.evaluate import parity

    name, model = job.spec.key["model"], job.result("weights", WeightsResult)
    result = parity.check(job.engine, job.file("reference"), model, name, hollow=hollow.has_holes(job.spec))
    if result.mismatch and not job.spec.settings["allow_mismatch"]:
        raise QuantmillError(
            f"the GGUF is not the same model as {name}: {result.mismatch}. "
            "To measure it regardless, set `allow_mismatch: true` on the model"
        )
    return result


def unpack(job: Job) -> WeightsResult:
    """Turn a GGUF source into a transformers folder, for the methods that walk a model's layers."""
    from quantmill.evaluate import parity
    from quantmill.model.streamed import StreamedModel
    from quantmill.runtimes.transformers import whole_model

    source = job.file("reference")
    with open_runtime(job.engine, source, length=parity.PROBE_TOKENS) as runtime:
        tokens = runtime.tokenize(prompts.probe_text(), add_special=True)[: parity.PROBE_TOKENS]
        expected = np.concatenate(list(runtime.logits(tokens)))
    with job.output() as path:
        whole_model.unpack_gguf(source, path)
        error = parity.typical(parity.logit_errors(expected, StreamedModel(path).logits(tokens)))
        if not error <= _UNPACKED_LIMIT:
            raise QuantmillError(
                f"transformers reads the GGUF as another model (its logits differ by {error:.0%}); "
                "use `method: stock` for it, or name the model's safetensors release"
            )
    return WeightsResult(pin=file_selection.pin_local(str(job.spec.link.artifact)), trust_remote_code=False)


def _conversion_cost(work: Workload) -> Cost:
    memory_bytes = LIBRARY_BYTES + 8 * work.counts.largest
    if not work.spec.settings.get("hollow"):
        return Cost(work.file_bytes, memory_bytes, 8 + 2 * work.copying_seconds)
    # What it holds is copied for the converter, and again behind the longer header. Its holes are hashed twice.
    held_bytes = work.file_bytes - hollow.hole_bytes(work)
    seconds = 8 + 4 * work.copying_seconds * held_bytes / work.file_bytes + 2 * work.paging_seconds(work.file_bytes)
    return Cost(held_bytes, memory_bytes, seconds, held_bytes)


def parity_cost(work: Workload) -> Cost:
    counts, paged_bytes = work.counts, placement.paged_bytes(work)
    seconds = 10 + 512 * counts.active / CORE_FLOPS / work.cores + work.paging_seconds(work.file_bytes)
    seconds += 2 * placement.walk_seconds(work, 1)  # A deep model is walked again, to see how much rounding matters.
    held = max(block.parameters - block.experts for block in work.shapes.blocks) if paged_bytes else counts.block
    return Cost(0, TORCH_BYTES + 5 * (counts.outer + held) + paged_bytes, seconds, paged_bytes=paged_bytes)


REGISTERED = (
    JobKind(
        "weights",
        ("model",),
        fetch,
        WeightsResult,
        lambda work: Cost(work.file_bytes, TORCH_BYTES, 5),
        local=True,
        downloads=True,
        holds=_lists_present_files,
        restorable=True,
    ),
    JobKind(
        "convert",
        ("model",),
        convert,
        FileResult,
        _conversion_cost,
        outputs=(paths.REFERENCE_GGUF,),
        format=GGUF,
        most_cores=1,
        restorable=True,
    ),
    JobKind(
        "unpack",
        ("model",),
        unpack,
        WeightsResult,
        lambda work: Cost(
            2 * work.counts.parameters, TORCH_BYTES + 6 * work.counts.parameters, 20 + 10 * work.copying_seconds
        ),
        outputs=(paths.UNPACKED,),
        intermediate=True,
    ),
    JobKind("outline", ("model",), read_outline, Outline, trivial, local=True, restorable=True),
    JobKind("parity", ("model",), prove, ParityResult, parity_cost, gpu=GpuUse.ONE, restorable=True),
)
