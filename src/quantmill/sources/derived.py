"""These jobs derive a padded or a pruned model, which a variant's method then takes for the source."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.jobs.costs import TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.model import experts, file_selection, folder, widths
from quantmill.records.experts import SaliencyResult
from quantmill.records.results import FileResult, WeightsResult
from quantmill.sources import conversion

if TYPE_CHECKING:
    from quantmill.model.streamed import StreamedModel

_log = logging.getLogger(__name__)

_Transform = Callable[[Job, "StreamedModel", Path, bool], None]  # It gets the target, and whether code is trusted.


def _pad(job: Job, model: "StreamedModel", target: Path, trusted: bool) -> None:
    """Write the model with zeros after the channels of its feed-forward layers."""
    from quantmill.sources.transforms import padding

    wider = widths.of_config(folder.read_json(model.checkpoint.folder / "config.json"))
    padding.write(model, wider, target, trust_remote_code=trusted)


def _prune(job: Job, model: "StreamedModel", target: Path, trusted: bool) -> None:
    """Write the model without its least salient experts."""
    from quantmill.sources.transforms import reap

    groups = experts.groups(folder.read_json(model.checkpoint.folder / "config.json"))
    used = job.result("saliency", SaliencyResult).blocks
    kept = {block: reap.choose(usage.saliency, job.spec.settings["kept"], groups) for block, usage in used.items()}
    _log.info("These experts are kept: %s", kept)
    reap.write(model, kept, target, trust_remote_code=trusted)


def _derive(transform: _Transform, job: Job) -> WeightsResult:
    from quantmill.model.streamed import StreamedModel

    weights = job.result("weights", WeightsResult)
    trusted = weights.trust_remote_code
    with folder.view(weights, job.spec.key["model"], weights=True) as source, job.output() as target:
        transform(job, StreamedModel(source, trust_remote_code=trusted, device="cpu"), target, trusted)
    return WeightsResult(pin=file_selection.pin_local(str(job.spec.link.artifact)), trust_remote_code=trusted)


def _convert(job: Job) -> FileResult:
    """Convert a derived model and prove it against transformers, a padded one against the model without padding."""
    from quantmill.evaluate import parity

    is_padded = "unpadded" in job.spec.parents
    made, model = conversion.convert(job), job.result("unpadded" if is_padded else "weights", WeightsResult)
    mismatch = parity.check(job.engine, job.spec.link.artifact, model, job.spec.key["model"]).mismatch
    if not mismatch or job.spec.settings["allow_mismatch"]:
        return made
    if is_padded:
        raise QuantmillError(f"llama.cpp does not give the model's logits once it is padded: {mismatch}. Remove `pad`")
    raise QuantmillError(f"llama.cpp runs the pruned model wrongly: {mismatch}. Remove `prune_experts`")


def _copying_cost(work: Workload) -> Cost:
    return Cost(work.file_bytes, TORCH_BYTES + 8 * work.counts.largest, 10 + 2 * work.copying_seconds)


def _conversion_cost(work: Workload) -> Cost:
    copying, proving = _copying_cost(work), conversion.parity_cost(work)
    return Cost(copying.disk_bytes, max(copying.memory_bytes, proving.memory_bytes), copying.seconds + proving.seconds)


_kind = partial(JobKind, wildcards=("model", "corpus"), intermediate=True)
_derivation = partial(_kind, result=WeightsResult, cost=_copying_cost, most_cores=2)
_conversion = partial(_kind, run=_convert, result=FileResult, cost=_conversion_cost, gpu=GpuUse.ONE)

REGISTERED = (
    _derivation("prune_experts", run=partial(_derive, _prune), outputs=(paths.PRUNED,)),
    _conversion("convert_pruned", outputs=(paths.PRUNED_GGUF,)),
    _derivation("pad", run=partial(_derive, _pad), outputs=(paths.PADDED,)),
    _conversion("convert_padded", outputs=(paths.PADDED_GGUF,)),
)
