"""These models define catalog.json. Fields may be added, but never renamed or removed."""

from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from quantmill.records import stored_json
from quantmill.records.accuracy import ChatResult, LongContextResult, TaskEntry
from quantmill.records.assistant import AssistantEntry
from quantmill.records.checkpoints import Quantization
from quantmill.records.experts import Candidate, PrunedExperts
from quantmill.records.fit import Fit
from quantmill.records.lock import Shape
from quantmill.records.mlx import MlxCheck
from quantmill.records.results import Divergence, EffortStage, EngineInfo, ParityResult, Skipped, SourceShare, Speed
from quantmill.records.speculative import Pair, Speculation
from quantmill.records.vision import ImageCheck, ImageDivergence, Projector
from quantmill.records.vllm import Serving, VllmEntry
from quantmill.schema import Strict

SCHEMA_VERSION = 1
NO_VLLM = "no-vllm"  # A row with this flag is never offered for vLLM.
FOLDED = "folded"  # The original's adapters do not fit a row with this flag.

Verdict = Literal["better", "same", "worse"]


class Flag(Strict):
    code: str  # docs/catalog.md lists the codes.
    message: str


class Tuning(Strict):
    target: str
    allocation: str  # This is the path of the file with each tensor's type and predicted losses.
    plain_tensors: dict[str, str]  # This gives the reason for each tensor that was rounded plainly.
    unreached_experts: dict[str, list[int]]  # The keys are tensor names.
    type_list: str | None = None  # This is the path of its types as llama-quantize reads them.
    candidates: list[Candidate] = []  # With `prune_if_better`, the file is one of these.
    effort: list[EffortStage] = []  # These are the stages of `effort: high`.


class Given(Strict):
    """This is a file that the user brought for a stock variant."""

    name: str
    sha256: str  # This is the hash of the copy that quantmill uses, and that a release carries.


class Ratio(Strict):
    """This is one file's KLD over another's, on the same tokens."""

    kld_ratio: float | None  # It is None beyond the baseline's ends, and against an exact copy of the reference.
    kld_ratio_interval: list[float] | None = None  # This is [low, high] at 95%. A single document gives none.
    verdict: Verdict = "same"  # It is "same" unless there is an interval that lies on one side of 1.


class Comparison(Ratio):
    """The overall ratio is the geometric mean of those on the evaluation sets that calibration did not see."""

    by_corpus: dict[str, Ratio] = {}


class AgainstStock(Comparison):
    """This sets a file against the baseline, which is the lowest line through the stock and existing files."""

    bytes_saved: int | None  # The baseline needs this much more for the same KLD.
    baseline: dict[str, float] = {}  # The line at this size mixes the log KLDs of these rows, by these weights.


class Against(Comparison):
    """This sets a file against one other row. The verdict is on KLD alone."""

    name: str
    size_ratio: float
    trade_off: bool = False  # The file with the lower KLD is also the larger, so neither wins.


class Published(Strict):
    repository: str  # This is its id on the Hub, such as me/Model-GGUF.
    path: str | None  # This is the file's name there. It is None for shards and for a safetensors folder.


class Entry(Strict):
    """This is one row of the catalog. A measurement without a field here adds one under its own name."""

    model_config = ConfigDict(extra="allow")

    model: str
    name: str
    method: str
    format: str = "gguf"
    type: str | None
    calibration: str | None
    imatrix: Given | None = None
    type_list: Given | None = None
    status: Literal["ok", "failed", "missing"]
    error: str | None
    path: str | None = None
    bytes: int | None = None
    bpw: float | None = None
    sha256: str | None = None
    on_disk: bool = True  # A file that was deleted to save space keeps its row and its `path`.
    published: Published | None = None
    tensor_types: dict[str, int] = {}
    engine: EngineInfo | None = None
    tuning: Tuning | None = None
    quantization: Quantization | None = None
    calibration_images: int = 0  # This many of the windows that it was rounded with start with an image.
    pruned_experts: PrunedExperts | None = None
    padded_widths: dict[int, int] = {}
    flags: list[Flag]
    divergence: dict[str, Divergence]
    seen_corpora: list[str] = []  # Its calibration saw text of these evaluation sets, so no claim rests on them.
    against_stock: AgainstStock | None = None
    against: list[Against] = []  # It is set against each `existing` row of its model.
    tasks: dict[str, TaskEntry] = {}
    long_context: list[LongContextResult] = []
    chat: ChatResult | None = None
    assistant: AssistantEntry | None = None
    projectors: list[Projector] = []
    image_check: ImageCheck | None = None  # Only the reference has this.
    images: list[ImageDivergence] = []
    speculative: list[Speculation] = []
    mlx_lm: MlxCheck | None = None  # Only an MLX variant has this.
    rejected: bool = False  # A gate or a failed check rejected the variant, and a flag says which.
    speed: list[Speed]
    source_speed: list[Speed] = []  # Earlier releases timed a safetensors variant's source in transformers.
    skipped_speed: list[Skipped] = []
    vllm: VllmEntry | None = None  # Only a row whose layout vLLM reads has this field and the next.
    serving: list[Serving] = []
    fit: list[Fit] = []

    @property
    def folded(self) -> bool:
        return any(flag.code == FOLDED for flag in self.flags)

    def headline_speeds(self) -> list[Speed]:
        """Return the run that decodes fastest on the first machine, for each depth."""
        own = [run for run in self.speed if run.hardware.describe() == self.speed[0].hardware.describe()]
        depths = dict.fromkeys(run.depth for run in own)
        return [max((run for run in own if run.depth == depth), key=lambda run: run.decode_tps) for depth in depths]


class Alternative(Strict):
    change: str
    variant: str  # This is the best file after the change.
    ram_needed_bytes: int | None
    command: str
    decode_tps: float | None = None


class Recommendation(Strict):
    model: str
    gpus: str
    context: int
    variant: str | None  # It is None if no single change makes any variant fit.
    change: str | None  # This is the change that the variant needs, if nothing fits as asked.
    command: str | None
    engine: str = "llama.cpp"
    ram_gib: float | None = None
    sequences: int = 1
    cache_type: str = "f16"
    offload: str | None = None  # This says which part of the variant stays in the host's RAM.
    decode_tps: float | None = None
    trades: list[Alternative] = []  # These are better and slower than the variant, or worse and faster.
    alternatives: list[Alternative] = []  # If nothing fits as asked, these do, and the first is given above.
    speculative: Pair | None = None  # This is the fastest of the measured drafts that fit beside the variant.
    serving: list[
        Serving
    ] = []  # vLLM was measured to serve the variant like this, on these GPUs if it was timed there.
    vllm_status: str | None = None  # This says what was done with the variant in vLLM.
    other_engines: list["Recommendation"] = []


class CorpusEntry(Strict):
    path: str
    sha256: str
    samples: int
    length: int
    seed: int
    sources: list[SourceShare]
    template_sha256: str | None = None
    tokens: int | None = None  # All windows have this many together. None means that each has `length`.
    scored_tokens: int | None = None
    score: str = "all"  # With "replies", only the assistant's tokens are scored.


class AdapterEntry(Strict):
    source: str
    commit: str | None


class ModelEntry(Strict):
    name: str
    source: str
    commit: str | None
    adapter: AdapterEntry | None = None  # It is merged into the source.
    shape: Shape
    parameters: int | None
    parity: ParityResult | None
    corpora: dict[str, CorpusEntry]
    smallest_passing: str | None = None  # If the config has gates, this is the smallest variant that passes them.


class Catalog(Strict):
    schema_version: int = SCHEMA_VERSION
    quantmill: str
    models: list[ModelEntry]
    variants: list[Entry]
    warnings: list[str]
    recommendations: list[Recommendation] = []

    @staticmethod
    def load(path: Path) -> "Catalog":
        return stored_json.load(Catalog, path, "name a catalog.json that quantmill wrote")
