"""The result of each step. Fields may be added with a default, never renamed or removed."""

from typing import Literal

from quantmill.config.models import Engine
from quantmill.records.checkpoints import Probe, Quantization
from quantmill.records.lock import ModelPin
from quantmill.schema import Strict


class EngineInfo(Strict):
    runtime: str = "llama.cpp"  # or transformers
    origin: str  # conda, git, source or path; for transformers, what it computes with
    version: str
    commit: str | None
    backend: str  # CPU, or the GPU backend in use
    cpu_features: list[str]
    missing_cpu_features: list[str]  # vector instructions that the machine has and the build does not use


class EngineRequest(Strict):
    config: Engine
    identity: str  # a commit, or a hash of the pins, the source tree or the binaries


class EngineResult(Strict):
    request: EngineRequest  # with `cuda` decided
    info: EngineInfo
    types: list[str]


class WeightsResult(Strict):
    pin: ModelPin
    trust_remote_code: bool


class DocumentsResult(Strict):
    sha256: str
    python: str  # the version whose standard library built-in text comes from


class SourceShare(Strict):
    source: str
    windows: int


class CorpusResult(Strict):
    sha256: str
    samples: int
    length: int
    seed: int
    bos: int | None  # the token that starts every window
    sources: list[SourceShare]
    template_tokens: list[list[int]]  # what the chat template adds to any conversation
    warnings: list[str]


class OverlapResult(Strict):
    shares: dict[str, float]  # by calibration corpus
    warnings: list[str]


class FileResult(Strict):
    """A GGUF file that has been read back, or a safetensors folder."""

    type: str
    bytes: int
    sha256: str
    tensors_sha256: str  # without the header, which names the type that was asked for
    parameters: int
    bpw: float
    tensor_types: dict[str, str]
    fallback_tensors: list[str]
    engine: EngineInfo
    wide_tensors: list[str] = []  # matrices with values beyond F16's range
    raised_tensors: list[str] = []  # above the recipe's type, as the importance matrix does not cover them
    unreached_experts: dict[str, list[int]] = {}  # by tensor
    repairs: list[str] = []  # of the source's faults
    quantization: Quantization | None = None  # these two for a folder
    probe: Probe | None = None


class ParityResult(Strict):
    tokens: int
    logit_error: float
    kld: float
    mismatch: str | None  # set only where the config allows one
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
    """Bytes are those of the tensors that can be quantized."""

    target: str
    most_bytes: int
    least_bytes: int
    options: dict[str, dict[str, int]]  # each tensor's bytes in the types that it may have
    elements: dict[str, int]
    stock_types: dict[str, str]  # in the file to match, if there is one


class AllocateResult(Strict):
    target: str
    short: bool  # of the target, by more than half a percent
    plain_tensors: dict[str, str]  # with the reason
    unmeasured_tensors: list[str]
    unreached_experts: dict[str, list[int]]  # by tensor
    raised_tensors: list[str] = []  # for either of those two


class Divergence(Strict):
    kld: float
    kld_stderr: float | None  # None with one window
    kld_p99: float
    top1: float
    perplexity: float
    tokens: int
    corpus_sha256: str
    engine: EngineInfo


class Hardware(Strict):
    cpu: str
    threads: int
    gpus: list[str]
    offload: str | None  # llama.cpp's flags for a model that fits the GPUs only in part

    def describe(self) -> str:
        return " + ".join([*self.gpus, f"{self.cpu} ({self.threads} threads)"])


class Settings(Strict):
    """One combination of a sweep. None is the engine's default, or for placement as much on the GPUs as fits."""

    flash_attention: bool | None = None
    batch: int | None = None
    micro_batch: int | None = None
    cache_type: str | None = None
    gpu_layers: int | None = None
    tensor_split: list[float] | None = None
    cpu_experts: int | None = None

    def arguments(self, *, bench: bool = False) -> list[str]:
        """For llama-server, or for llama-bench, to which a comma means another run and `on` can mean off."""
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
    peak_gpu_bytes: int | None = None  # the buffers that llama.cpp allocated, on all GPUs
    fastest: list[Literal["prefill", "decode"]] = []  # of a sweep's settings at this depth
    note: str | None = None


class SpeedResult(Strict):
    runs: list[Speed]
    skipped: list[Skipped] = []


class CatalogResult(Strict):
    rows: int
