"""The `stock` method quantizes with llama.cpp's own importance matrix and recipes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from quantmill import files, paths
from quantmill.config.expansion import Variant
from quantmill.config.gguf_types import BLIND_BITS, FLOAT_TYPES, IGNORES_IMATRIX, NEEDS_IMATRIX
from quantmill.config.methods import GGUF, Combination
from quantmill.config.type_lists import TypeRule
from quantmill.config.variants import MEASURED_MATRICES, VariantEntry
from quantmill.corpus import windows
from quantmill.corpus.windows import Window
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.jobs.costs import LIBRARY_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.method import Method
from quantmill.methods import custom, hollow
from quantmill.methods.tuned import importance as importance_of_walk
from quantmill.model.stored import HEAD
from quantmill.records.jobs import Link, Manifest
from quantmill.records.results import (
    CorpusResult,
    FileResult,
    ImatrixResult,
)
from quantmill.runtimes.llamacpp import importance, tools
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.schema import fingerprint

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel
    from quantmill.jobs.sizes import SizedModel


_BLIND_TYPE = "Q4_K"


def importance_matrix(
    engine: Engine, model: Path, windows: Sequence[Window], bos: int | None, output: Path
) -> list[str]:
    """Write the importance matrix of these windows, and return any warnings.

    llama-imatrix reads text, not tokens, and cuts it into chunks by itself. Where the model has a BOS, the tool writes
    it over the first token of each chunk, so the text carries none and a newline stands in for it. The tool refuses
    fewer than two chunks and drops a short last one, so some text is repeated after the end, where `chunks` keeps it
    from being read.
    """
    texts = [window.text for window in windows]
    text = ("" if bos is None else "\n").join(texts + (texts * 3)[: 2 + len(texts) // 8])
    tools.imatrix(engine, model, text, output, chunks=len(windows), length=len(windows[0].tokens))
    return importance.check(engine, model, output)


class Departures(NamedTuple):
    """These are the tensors for which a file departs from its recipe."""

    pins: dict[str, str]
    raised: list[str]
    unreached: dict[str, list[int]]
    listed: custom.Listed

    def confirmed(self, made: FileResult) -> FileResult:
        """Check that the file has the pinned types, because llama-quantize silently ignores some patterns."""
        for name, pinned in self.pins.items():
            found = made.tensor_types[name]
            if found not in (pinned, "F32") and (pinned == "BF16" or tools.bits(found) < BLIND_BITS):
                raise QuantmillError(f"engine: llama-quantize ignored --tensor-type for {name}; use another version")
        made = self.listed.confirmed(made, overruled=self.pins)
        return made.model_copy(update={"raised_tensors": self.raised, "unreached_experts": self.unreached})


def quantize(
    engine: Engine,
    model: Path,
    reference: FileResult,
    matrix: Path | None,
    kind: str,
    output: Path,
    *,
    grow: bool = False,
    raise_unreached: bool = True,
    rules: Sequence[TypeRule] = (),
) -> Departures:
    """Quantize by the rules and then the recipe, except where that would round blindly to few bits or overflow F16."""
    again, covered, raised = not set(reference.tensor_types.values()) <= set(FLOAT_TYPES), {}, {}
    if matrix:
        covered = importance.unreached(engine, matrix)
        blind = {
            name
            for name, old in reference.tensor_types.items()
            if name.endswith(".weight") and name != HEAD and "token_embd" not in name
            if (raise_unreached and covered[name] if name in covered else old != "F32" or reference.type == "F32")
        }
        for name, (old, new) in tools.changes(engine, model, kind, with_imatrix=True).items() if blind else ():
            if name in blind and tools.bits(new) < BLIND_BITS and not tools.stays(old, new):
                raised[name] = old if tools.stays(old, _BLIND_TYPE) else _BLIND_TYPE
    listed = custom.resolve(engine, model, rules, covered)
    raised = {name: kind for name, kind in raised.items() if name not in listed.types}
    pins = raised | dict.fromkeys(reference.wide_tensors if kind not in ("BF16", "F32") else (), "BF16")
    tools.quantize(engine, model, matrix, kind, output, again=again, grow=grow, pins=listed.types | pins)
    return Departures(pins, list(raised), {name: experts for name, experts in covered.items() if experts}, listed)


def _measure_importance(job: Job) -> ImatrixResult:
    """Measure the importance matrix on a calibration set."""
    corpus = job.result("corpus", CorpusResult)
    with job.output() as path:
        text = windows.load(job.file("corpus"))
        warnings = importance_matrix(job.engine, job.file("reference"), text, corpus.bos, path)
        return ImatrixResult(
            sha256=files.sha256(path),
            tokens=corpus.samples * corpus.length,
            engine=job.engine.info,
            warnings=[f"{job.spec.key['model']}: {warning}" for warning in warnings],
        )


def _make_file(job: Job) -> FileResult:
    """Quantize with llama-quantize. The file gets its name only after it has been read back."""
    options, reference = dict(job.spec.settings), job.result("reference", FileResult)
    matrix = job.file("imatrix") if "imatrix" in job.spec.parents else None
    kind = options.pop("type")
    if options.pop("rules", None):  # They can be too long for a command line, so the spec has only their hash.
        (manifest := Manifest.load()).check(job.spec)
        options["rules"] = next(r.variant.type_rules for r in manifest.rows if r.variant and r.file == job.spec.link)
    with job.output() as path:
        departures = quantize(job.engine, job.file("reference"), reference, matrix, kind, path, **options)
        hollow.quantize_experts(job, path, matrix)
        return departures.confirmed(verify.read_back(job.engine, path, kind))


def _quantizing_cost(work: Workload) -> Cost:
    seconds = 2 + work.paging_seconds(2 * work.counts.parameters) + work.copying_seconds + work.rounding_seconds
    return hollow.with_experts(work, Cost(work.file_bytes, LIBRARY_BYTES + 7 * work.counts.largest, seconds))


class Stock(Method):
    name, format = "stock", GGUF
    keys: Sequence[str] = ("type", "raise_unreached", "imatrix", "tensor_types")

    def check_entry(self, entry: VariantEntry) -> None:
        if not entry.type:
            raise ValueError("a stock variant needs a type; add one, such as `type: Q4_K_M`")
        if entry.imatrix not in MEASURED_MATRICES and entry.calibration != []:
            raise ValueError("imatrix names a file, which takes the place of calibration; remove one of the two keys")
        if entry.tensor_types and (kind := next((kind for kind in entry.type if kind.upper() in FLOAT_TYPES), None)):
            raise ValueError(f"llama-quantize ignores tensor_types for {kind}; use a quantized type, such as Q8_0")

    def can_be_static(self, word: str) -> bool:
        return word not in NEEDS_IMATRIX

    def read_files(self, variant: Variant) -> Variant:
        # A method that folds before it quantizes, and so inherits this, needs its calibration for any type.
        if variant.method == Stock.name and variant.type in IGNORES_IMATRIX and not variant.tensor_types:
            variant = variant.model_copy(update={"calibration": None})
        return custom.read_files(variant)

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        for kind in map(str.upper, entry.type):
            fields = {"type": kind, "raise_unreached": entry.raise_unreached, "imatrix": entry.imatrix}
            is_given = entry.imatrix not in MEASURED_MATRICES
            name = f"custom-{kind}" if is_given or entry.tensor_types else kind
            yield Combination(name, kind, fields | {"tensor_types": entry.tensor_types}, calibrated=not is_given)

    def add_jobs(self, model: "PlannedModel", variant: Variant) -> dict[str, Link]:
        given = {"imatrix": custom.add_matrix(model, variant)} if variant.imatrix_file else {}
        return {"file": add_recipe(model, variant, model.proven | given, str(variant.calibration)), **given}

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        return model.recipe_bytes(str(variant.type), variant.type_rules)


def add_recipe(model: "PlannedModel", variant: Variant, source: dict[str, Link], matrix_name: str) -> Link:
    """Add the jobs that quantize `source["reference"]` by the variant's recipe, and return the last one."""
    matrix, text = {}, model.calibration(variant)
    if text and variant.imatrix == "shared":
        matrix["imatrix"] = importance_of_walk.add(model, variant)
    elif text:
        measured = model.runnable() if source == model.proven else source
        matrix["imatrix"] = model.add("imatrix", [matrix_name], **text, **measured)
    recipe = variant.model_dump(include={"type", "raise_unreached"}, exclude_defaults=True)
    if variant.type_rules:
        recipe["rules"] = fingerprint([*map(str, variant.type_rules)])
    return model.add("stock", [variant.name], recipe, **matrix, **source)


REGISTERED = (
    Stock(),
    JobKind(
        "imatrix",
        ("model", "corpus"),
        _measure_importance,
        ImatrixResult,
        lambda work: Cost(work.counts.parameters // 500, work.loaded_bytes, work.running_seconds(work.tokens)),
        outputs=(paths.IMATRIX,),
        gpu=GpuUse.WHOLE_MODEL,
        tool=("llama-imatrix", ("--chunks", "--output-frequency", "--parse-special", "--no-escape", "--no-ppl")),
    ),
    JobKind(
        "stock",
        ("model", "variant"),
        _make_file,
        FileResult,
        _quantizing_cost,
        outputs=(paths.STOCK_GGUF,),
        format=GGUF,
        tool=("llama-quantize", ("--imatrix", "--tensor-type")),
    ),
)
