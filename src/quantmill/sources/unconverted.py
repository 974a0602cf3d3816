"""These jobs make a model's own safetensors its reference, so that llama.cpp need not know the architecture."""

import shutil
from pathlib import Path

from quantmill import files, paths
from quantmill.backends import placement
from quantmill.config.methods import SAFETENSORS
from quantmill.corpus import prompts
from quantmill.errors import QuantmillError
from quantmill.fit import architectures
from quantmill.fit.anatomy import anatomy
from quantmill.jobs.costs import Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods.safetensors.jobs import PROBE_TOKENS
from quantmill.model import folder, tokenizer, weight_files
from quantmill.records.lock import ModelPin
from quantmill.records.outline import Outline
from quantmill.records.results import FileResult, WeightsResult
from quantmill.schema import fingerprint

_BLOCK_SIZES = {"BF16": [1, 2], "F16": [1, 2], "F32": [1, 4], "MXFP4": [32, 17]}


def _link(job: Job) -> FileResult:
    """Make a folder of links to the source's weights, and run a probe text through it."""
    from quantmill.evaluate import reload_check
    from quantmill.model.streamed import StreamedModel
    from quantmill.runtimes.transformers import whole_model

    name, weights, repairs = job.spec.key["model"], job.result("weights", WeightsResult), list[str]()
    encoder = tokenizer.load(weights, name)
    tokens = encoder.with_special(prompts.probe_text())[:PROBE_TOKENS]
    with folder.view(weights, name, weights=True, repairs=repairs) as source, job.output() as path:
        folder.stop_at(source, encoder.turn_ends())
        shutil.copytree(source, path, symlinks=True)
        model = StreamedModel(path, trust_remote_code=weights.trust_remote_code)
        kind = (weights.pin.shape.quantization or weight_files.lossless_type(path)).upper()
        digest, parameters = fingerprint(weights.pin.model_dump(include={"files"})), model.module.num_parameters()
        return FileResult(
            type=kind,
            bytes=sum(file.stat().st_size for file in files.walk(path)),
            sha256=digest,
            tensors_sha256=digest,
            parameters=parameters,
            bpw=8 * weights.pin.weight_bytes / parameters,
            tensor_types=dict.fromkeys(dict(model.module.named_parameters()), kind),
            fallback_tensors=[],
            engine=whole_model.engine_info("float32"),
            repairs=repairs,
            probe=reload_check.probe(tokens, model.logits(tokens)),
        )


def outline_of(place: Path) -> Outline | None:
    """Return the outline that a folder's config.json gives, unless it lacks what the fit model needs."""
    try:
        found = architectures.outline(folder.text_config(folder.read_json(place / "config.json")))
        anatomy(found)
    except QuantmillError:
        return None
    return found.model_copy(update={"block_sizes": _BLOCK_SIZES})


def has_outline(pin: ModelPin) -> bool:
    return outline_of(folder.locate(pin, ["config.json"])) is not None


def _read_outline(job: Job) -> Outline:
    """Keep the outline of the model's config, which the catalog's fit tables are computed from."""
    found = outline_of(job.file("reference"))
    assert found, "The plan has this job only for a model that has an outline."
    return found


def _cost(work: Workload) -> Cost:
    return Cost(0, placement.walk_bytes(work), 10 + placement.walk_seconds(work, PROBE_TOKENS))


REGISTERED = (
    JobKind(
        "link",
        ("model",),
        _link,
        FileResult,
        _cost,
        outputs=(paths.REFERENCE_FOLDER,),
        format=SAFETENSORS,
        gpu=GpuUse.ONE,
        restorable=True,
    ),
    JobKind("config_outline", ("model",), _read_outline, Outline, trivial, local=True, restorable=True),
)
