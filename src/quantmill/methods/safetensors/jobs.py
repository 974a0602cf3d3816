"""These jobs make and check the variants that are folders. Each imports torch only when it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from quantmill import paths
from quantmill.backends.transformers import measuring_dtype
from quantmill.calibration.costs import block_fraction
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.store import Statistics
from quantmill.config.expansion import Scheme
from quantmill.config.methods import MLX, SAFETENSORS
from quantmill.corpus import prompts, windows
from quantmill.jobs.costs import TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods.safetensors.memory import footprint
from quantmill.methods.safetensors.method import method_of
from quantmill.methods.statistics import ShareResult, share_kind, shares_of
from quantmill.model import folder, tokenizer
from quantmill.records.checkpoints import ReloadResult, SensitivityResult
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.results import FileResult, WeightsResult

if TYPE_CHECKING:
    from quantmill.methods.safetensors.quantizer import Quantizer

PROBE_TOKENS = 32  # A job runs this many tokens through its result, to compare with the folder once that is loaded.


@contextmanager
def open_quantizer(job: Job) -> Iterator["Quantizer"]:
    from quantmill.methods.safetensors.quantizer import Quantizer
    from quantmill.model.streamed import StreamedModel
    from quantmill.quant.precision import usual_device

    name, weights, parents = job.spec.key["model"], job.result("weights", WeightsResult), job.spec.parents
    encoder = tokenizer.load(weights, name)
    probe = encoder.with_special(prompts.probe_text())[:PROBE_TOKENS]
    tokens = [window.tokens for window in windows.load(job.file("corpus"))] if "corpus" in parents else []
    statistics = Statistics.load(job.file("statistics")) if "statistics" in parents else None
    limit_bytes = Manifest.load().max_memory_bytes(job.spec.link)
    with folder.view(weights, name, weights=True) as source:
        folder.stop_at(source, encoder.turn_ends())
        model = StreamedModel(source, trust_remote_code=weights.trust_remote_code, device=usual_device())
        yield Quantizer(model, _scheme(job.spec), probe, statistics, tokens, limit_bytes)


def quantizing_bytes(work: Workload) -> int:
    """Estimate the memory of a job that rounds or folds the model with the scheme in its settings."""
    scheme = _scheme(work.spec)
    length = work.length if scheme.measures_peaks and work.length else PROBE_TOKENS
    return footprint(work.shapes, scheme, length, hessians=method_of(scheme).needs_hessians).planned_bytes(work)


def _scheme(spec: Spec) -> Scheme:
    return Scheme.model_validate({key: value for key, value in spec.settings.items() if key != "share"})


def _predict_losses(job: Job) -> SensitivityResult:
    with open_quantizer(job) as quantizer:
        return quantizer.sensitivity()


def _allocate(job: Job) -> tuple[dict[str, str] | None, float | None]:
    """Return the type of each matrix and the predicted KLD, if the variant has a budget."""
    from quantmill.calibration import allocation

    if "sensitivity" not in job.spec.parents:
        return None, None
    return allocation.allocate(job.result("sensitivity", SensitivityResult), _scheme(job.spec))


def _round_layers(job: Job) -> ShareResult:
    with open_quantizer(job) as quantizer, job.output() as path:
        quantizer.round_range(BlockRange.of_job(job.spec.settings), path, _allocate(job)[0])
    return ShareResult()


def _make_folder(job: Job) -> FileResult:
    types, predicted_kld = _allocate(job)
    with open_quantizer(job) as quantizer, job.output() as path:
        return quantizer.describe(quantizer.quantize(path, types, shares_of(job)), predicted_kld)


def _reload(job: Job) -> ReloadResult:
    """Load a safetensors variant in this fresh process, and check it against the model that was saved."""
    from transformers import AutoTokenizer

    from quantmill.evaluate import reload_check
    from quantmill.model.tokenizer import Tokenizer
    from quantmill.runtimes.transformers import walked, whole_model

    path, before = job.file("file"), job.result("file", FileResult).probe
    assert before is not None
    trusted, dtype = job.result("weights", WeightsResult).trust_remote_code, measuring_dtype(job)
    if dtype is None:
        return reload_check.check_walked(walked.WalkedRuntime(path, trust_remote_code=trusted), before)
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(path, trust_remote_code=trusted))
    return reload_check.check(whole_model.load(path, dtype=dtype, trust_remote_code=trusted), tokenizer, before)


def _rounding_seconds(work: Workload) -> float:
    return block_fraction(work) * work.rounding_seconds * (0.3 if work.gpu else 2)


def _share_cost(work: Workload) -> Cost:
    """A share stores a byte for each level, and its scales and zeros in float32."""
    size_bytes = int(1.25 * block_fraction(work) * sum(block.parameters for block in work.shapes.blocks))
    return Cost(size_bytes, quantizing_bytes(work), 10 + _rounding_seconds(work))


def _folder_cost(work: Workload) -> Cost:
    tokens = work.tokens if _scheme(work.spec).measures_peaks else 0
    seconds = 10 + 2 * tokens * work.token_seconds + work.copying_seconds + _rounding_seconds(work)
    return Cost(work.file_bytes, quantizing_bytes(work), seconds, 4 * tokens * work.counts.hidden)


def _folder_kind(name: str, output: str, file_format: str) -> JobKind:
    wildcards = ("model", "variant")
    return JobKind(
        name, wildcards, _make_folder, FileResult, _folder_cost, outputs=(output,), format=file_format, gpu=GpuUse.ONE
    )


REGISTERED = (
    JobKind(
        "sensitivity",
        ("model", "corpus"),
        _predict_losses,
        SensitivityResult,
        lambda work: Cost(0, TORCH_BYTES, 10 + 0.1 * work.rounding_seconds),
    ),
    share_kind(
        "round_layers", ("model", "variant", "share"), _round_layers, cost=_share_cost, outputs=(paths.LAYERS_SHARE,)
    ),
    _folder_kind("checkpoint", paths.CHECKPOINT, SAFETENSORS),
    _folder_kind("mlx", paths.MLX, MLX),
    JobKind(
        "reload",
        ("model", "variant"),
        _reload,
        ReloadResult,
        lambda work: Cost(0, work.loaded_bytes, 6 + work.copying_seconds + work.running_seconds(PROBE_TOKENS)),
        gpu=GpuUse.WHOLE_MODEL,
        restorable=True,
    ),
)
