"""These jobs make a model with padded feed-forward layers, which its variants with `pad` are then made from."""

from quantmill import paths
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.model import file_selection, folder, widths
from quantmill.records.results import FileResult, WeightsResult
from quantmill.sources import derived


def _pad(job: Job) -> WeightsResult:
    """Write the model with zeros after the channels of its feed-forward layers."""
    from quantmill.model.streamed import StreamedModel
    from quantmill.sources.transforms import padding

    weights = job.result("weights", WeightsResult)
    with folder.view(weights, job.spec.key["model"], weights=True) as source, job.output() as path:
        wider, trusted = widths.of_config(folder.read_json(source / "config.json")), weights.trust_remote_code
        model = StreamedModel(source, trust_remote_code=trusted, device="cpu")
        padding.write(model, wider, path, trust_remote_code=trusted)
    return WeightsResult(pin=file_selection.pin_local(str(job.spec.link.artifact)), trust_remote_code=trusted)


def _convert(job: Job) -> FileResult:
    """Convert the padded model, and prove it against the model without padding."""
    return derived.convert(job, "unpadded", "llama.cpp does not give the model's logits once it is padded", "pad")


_KEY = ("model", "corpus")
REGISTERED = (
    JobKind(
        "pad", _KEY, _pad, WeightsResult, derived.copying_cost, outputs=(paths.PADDED,), most_cores=2, intermediate=True
    ),
    JobKind(
        "convert_padded",
        _KEY,
        _convert,
        FileResult,
        derived.conversion_cost,
        outputs=(paths.PADDED_GGUF,),
        gpu=GpuUse.ONE,
        intermediate=True,
    ),
)
