"""This job ranks a model's experts, so that pruning can drop the least salient."""

from quantmill import files
from quantmill.backends import placement
from quantmill.calibration.memory import forward_footprint
from quantmill.corpus import windows
from quantmill.evaluate.vision.calibration import embeddings_for
from quantmill.jobs.costs import Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.model import folder
from quantmill.records.experts import SaliencyResult
from quantmill.records.results import WeightsResult


def _rank(job: Job) -> SaliencyResult:
    """Measure each expert's saliency on a calibration set."""
    from quantmill.model.streamed import StreamedModel
    from quantmill.quant.precision import usual_device
    from quantmill.sources.transforms import reap

    name, weights = job.spec.key["model"], job.result("weights", WeightsResult)
    tokens = [window.tokens for window in windows.load(job.file("corpus"))]
    with (
        folder.view(weights, name, weights=True) as source,
        files.local_scratch(job.file("corpus").with_suffix(".walk")) as scratch,
    ):
        model = StreamedModel(source, trust_remote_code=weights.trust_remote_code, device=usual_device(), exact=False)
        model.images = embeddings_for(job)
        blocks = reap.measure(model, tokens, scratch)
    idle = sum(usage.tokens.count(0) for usage in blocks.values())
    warning = f"{name}: calibration never reached {idle} experts, so they are pruned first; use more or wider text"
    return SaliencyResult(blocks=blocks, warnings=[warning] if idle else [])


def _ranking_cost(work: Workload) -> Cost:
    found = forward_footprint(work.shapes, work.length).planned(work)
    seconds = 20 + placement.reading_seconds(work) + work.tokens * work.token_seconds
    if work.gpu and found.host_bytes:
        seconds += work.tokens / work.length / found.windows * work.turn_seconds
    return Cost(0, found.peak_bytes, seconds, 4 * work.tokens * work.counts.hidden, found.host_bytes)


REGISTERED = (JobKind("saliency", ("model", "corpus"), _rank, SaliencyResult, _ranking_cost, gpu=GpuUse.ONE),)
