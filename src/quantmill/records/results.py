"""These models hold the results of jobs. Fields may be added with a default, but never renamed or removed."""

from typing import Literal

from quantmill.records.allocation import TargetMachine
from quantmill.records.checkpoints import Probe, Quantization
from quantmill.records.experts import Candidate
from quantmill.records.lock import EngineRequest as EngineRequest
from quantmill.records.lock import ModelPin, RevisionHashes
from quantmill.schema import Strict


class EngineInfo(Strict):
    runtime: str = "llama.cpp"  # The other runtime is "transformers".
    origin: str  # It is release, conda, git, source or path. For transformers it says what the model computes with.
    version: str
    commit: str | None
    backend: str  # It is "CPU", or the GPU backend in use.
    cpu_features: list[str]
    missing_cpu_features: list[str]  # The machine has these vector instructions, and the build does not use them.


class EngineResult(Strict):
    request: EngineRequest  # Here `cuda` is decided.
    info: EngineInfo
    types: list[str]


class WeightsResult(Strict):
    pin: ModelPin
    trust_remote_code: bool
    facets: RevisionHashes | None = None


class DocumentsResult(Strict):
    sha256: str
    python: str  # Built-in text comes from the standard library of this version.
    warnings: list[str] = []  # These name what a source holds that is not read.


class SourceShare(Strict):
    source: str
    windows: int


class CorpusResult(Strict):
    sha256: str
    samples: int
    length: int
    seed: int
    bos: int | None  # This token starts every window.
    sources: list[SourceShare]
    template_tokens: list[list[int]]  # The chat template adds these to any conversation.
    warnings: list[str]
    template_sha256: str | None = None  # This is the hash of the chat template that rendered its conversations.
    groups: list[int] | None = None  # Windows with one number come from one document. None means that no two do.
    tokens: int | None = None  # All windows have this many together. None means that each has `length`.
    scored_tokens: int | None = None
    score: str = "all"


class OverlapResult(Strict):
    shares: dict[str, float]  # The keys are calibration corpora.
    warnings: list[str]


class FirstTokens(Strict):
    """A file's KLD on one short text, which is opened with each of many tokens in turn."""

    tokens: int  # This many first tokens were tried.
    median_kld: float
    worst_kld: float
    worst_token: str
    failed: list[str]  # After each of these tokens, the KLD is far above the median.


class EffortStage(Strict):
    """This says what a stage of `effort: high` did to the KLD of the calibration's held-out windows."""

    name: str
    tokens: int
    ratios: dict[str, float]  # For each domain, this is the KLD after the stage over that before.
    worse: list[str]  # The KLD of these domains rose by more than chance.
    kept: bool


class FileResult(Strict):
    """This describes a GGUF that has been read back, or a safetensors folder."""

    type: str
    bytes: int
    sha256: str
    tensors_sha256: str  # This hash leaves out the header, which names the type that was asked for.
    parameters: int
    bpw: float
    tensor_types: dict[str, str]
    fallback_tensors: list[str]
    engine: EngineInfo
    wide_tensors: list[str] = []  # These matrices have values beyond F16's range.
    raised_tensors: list[str] = []  # These got more bits because the importance matrix does not cover them.
    unreached_experts: dict[str, list[int]] = {}  # The keys are tensor names.
    repairs: list[str] = []  # Each describes a fault of the source that was repaired.
    first_tokens: FirstTokens | None = None  # Only a tuned GGUF has this.
    effort: list[EffortStage] = []
    quantization: Quantization | None = None  # Only a safetensors folder has this field and the next.
    probe: Probe | None = None


class ParityResult(Strict):
    tokens: int
    logit_error: float
    kld: float
    mismatch: str | None  # It is set only where the config allows a mismatch.
    engine: EngineInfo


class ImatrixResult(Strict):
    sha256: str
    tokens: int
    engine: EngineInfo
    warnings: list[str] = []


class CalibrateResult(Strict):
    tokens: int
    held_out_tokens: int
    device: str


class BudgetResult(Strict):
    """This is a tuned variant's size budget. Its bytes count only the tensors that can be quantized."""

    target: str
    most_bytes: int
    least_bytes: int
    options: dict[str, dict[str, int]]  # This gives each tensor's bytes in each type that it may have.
    elements: dict[str, int]
    stock_types: dict[str, str]  # These are the tensor types of the stock file to match, if there is one.
    machine: TargetMachine | None = (
        None  # With this, the GPUs and the host have a budget each, and `most_bytes` is unused.
    )


class AllocateResult(Strict):
    target: str
    short: bool  # The file is more than half a percent smaller than its target.
    plain_tensors: dict[str, str]  # This gives the reason for each tensor that was rounded plainly.
    unmeasured_tensors: list[str]
    unreached_experts: dict[str, list[int]]  # The keys are tensor names.
    raised_tensors: list[str] = []  # These got more bits because they are unmeasured or have unreached experts.
    candidates: list[Candidate] = []


class DocumentSums(Strict):
    """Two files that were scored on one corpus are compared by these, which are in the same order for both.

    Each item is one document. In a corpus of very many, it is several whole documents.
    """

    tokens: list[int]  # This many positions were scored.
    kld: list[float]  # This is the sum of their KLDs.


class Divergence(Strict):
    kld: float
    kld_stderr: float | None  # It is None if there is only one document.
    kld_median: float | None = None
    kld_p99: float
    kld_p999: float | None = None
    top1: float
    perplexity: float
    tokens: int  # This many positions were scored.
    documents: int | None = None
    by_document: DocumentSums | None = None
    corpus_sha256: str
    engine: EngineInfo


class Hardware(Strict):
    cpu: str
    threads: int
    gpus: list[str]
    offload: str | None  # These are llama.cpp's flags for a model that fits the GPUs only in part.

    def describe(self) -> str:
        return " + ".join([*self.gpus, f"{self.cpu} ({self.threads} threads)"])


class Settings(Strict):
    """This is one combination of a sweep.

    None means the engine's default or, for placement, as much on GPUs as fits.
    """

    flash_attention: bool | None = None
    batch: int | None = None
    micro_batch: int | None = None
    cache_type: str | None = None
    gpu_layers: int | None = None
    tensor_split: list[float] | None = None
    cpu_experts: int | None = None

    def arguments(self, *, bench: bool = False) -> list[str]:
        """Return the flags for llama-server, or for llama-bench, where commas separate runs and `on` can mean off."""
        attention = {True: "1" if bench else "on", False: "0" if bench else "off", None: None}[self.flash_attention]
        split = ("/" if bench else ",").join(f"{share:g}" for share in self.tensor_split or ()) or None
        flags = {"-fa": attention, "-b": self.batch, "-ub": self.micro_batch}
        flags |= {"-ctk": self.cache_type, "-ctv": self.cache_type, "-ngl": self.gpu_layers, "-ts": split}
        flags |= {"--n-cpu-moe": self.cpu_experts}
        return [word for flag, value in flags.items() if value is not None for word in (flag, str(value))]

    def describe(self) -> str:
        return " ".join(self.arguments()) or "defaults"


class Skipped(Strict):
    depth: int
    settings: Settings
    reason: str


class Speed(Strict):
    depth: int
    prompt: int
    generate: int
    prefill_tps: float
    prefill_stdev_tps: float
    decode_tps: float
    decode_stdev_tps: float
    repetitions: int
    hardware: Hardware
    engine: EngineInfo
    settings: Settings = Settings()
    peak_ram_bytes: int | None = None
    peak_gpu_bytes: int | None = None  # This is the sum of llama.cpp's buffers on all GPUs.
    fastest: list[Literal["prefill", "decode"]] = []  # In these tests the run is a sweep's fastest at its depth.
    note: str | None = None


class SpeedResult(Strict):
    runs: list[Speed]
    skipped: list[Skipped] = []


class CatalogResult(Strict):
    rows: int
    naming: str | None = None  # This is a hash of the keys that decide where the files are published.
    type_lists: str | None = None  # This is a hash of the tuned files' lists of types, which it wrote too.


class GatesResult(Strict):
    smallest_passing: dict[str, str]  # The keys are models.
