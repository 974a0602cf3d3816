"""These jobs rank a model's experts, and make a smaller model that its pruned variants are then made from."""

import logging

from quantmill import files, paths
from quantmill.backends import placement
from quantmill.corpus import windows
from quantmill.evaluate.vision.calibration import embeddings_for
from quantmill.jobs.costs import Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods.calibration.memory import forward_footprint
from quantmill.model import experts, file_selection, folder
from quantmill.records.experts import SaliencyResult
from quantmill.records.results import FileResult, WeightsResult
from quantmill.sources import derived

_log = logging.getLogger(__name__)


def _rank(job: Job) -> SaliencyResult:
    """Measure each expert's saliency on a calibration set."""
    from quantmill.model.streamed import StreamedModel
    from quantmill.quant.precision import usual_device
    from quantmill.sources.transforms import reap

    name, weights = job.spec.key["model"], job.result("weights", WeightsResult)
    tokens = [window.tokens for window in windows.load(job.file("corpus"))]
    with (
        folder.view(weights, name, weights=True) as source,
        files.scratch(job.file("corpus").with_suffix(".walk")) as scratch,
    ):
        model = StreamedModel(source, trust_remote_code=weights.trust_remote_code, device=usual_device(), exact=False)
        model.images = embeddings_for(job)
        blocks = reap.measure(model, tokens, scratch)
    idle = sum(usage.tokens.count(0) for usage in blocks.values())
    warning = f"{name}: calibration never reached {idle} experts, so they are pruned first; use more or wider text"
    return SaliencyResult(blocks=blocks, warnings=[warning] * bool(idle))


def _prune(job: Job) -> WeightsResult:
    """Write the model without its least salient experts."""
    from quantmill.model.streamed import StreamedModel
    from quantmill.sources.transforms import reap

    weights, used = job.result("weights", WeightsResult), job.result("saliency", SaliencyResult).blocks
    with folder.view(weights, job.spec.key["model"], weights=True) as source, job.output() as path:
        groups, trusted = experts.groups(folder.read_json(source / "config.json")), weights.trust_remote_code
        kept = {block: reap.choose(usage.saliency, job.spec.settings["kept"], groups) for block, usage in used.items()}
        _log.info("These experts are kept: %s", kept)
        reap.write(
            StreamedModel(source, trust_remote_code=trusted, device="cpu"), kept, path, trust_remote_code=trusted
        )
    return WeightsResult(pin=file_selection.pin_local(str(job.spec.link.artifact)), trust_remote_code=trusted)


def _convert(job: Job) -> FileResult:
    """Convert the pruned model, and prove that too against transformers."""
    return derived.convert(job, "weights", "llama.cpp runs the pruned model wrongly", "prune_experts")


def _ranking_cost(work: Workload) -> Cost:
    seconds = 20 + placement.walk_seconds(work, 1) + work.tokens * work.token_seconds
    memory_bytes = forward_footprint(work.shapes, work.length).planned_bytes(work)
    return Cost(0, memory_bytes, seconds, 4 * work.tokens * work.counts.hidden)


_KEY = ("model", "corpus")
REGISTERED = (
    JobKind("saliency", _KEY, _rank, SaliencyResult, _ranking_cost, gpu=GpuUse.ONE),
    JobKind(
        "prune_experts",
        _KEY,
        _prune,
        WeightsResult,
        derived.copying_cost,
        outputs=(paths.PRUNED,),
        most_cores=2,
        intermediate=True,
    ),
    JobKind(
        "convert_pruned",
        _KEY,
        _convert,
        FileResult,
        derived.conversion_cost,
        outputs=(paths.PRUNED_GGUF,),
        gpu=GpuUse.ONE,
        intermediate=True,
    ),
)
