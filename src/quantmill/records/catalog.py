"""The form of catalog.json. Fields may be added, never renamed or removed."""

from typing import Any, Literal

from quantmill.lock import Shape
from quantmill.records.results import Divergence, EngineInfo, ParityResult, SourceShare, Speed
from quantmill.schema import Strict

SCHEMA_VERSION = 1


class Flag(Strict):
    code: Literal["fallback", "identical", "mismatch", "short", "unmeasured", "unreached"]
    message: str


class Tuning(Strict):
    target: str
    allocation: str  # the path of the file with each tensor's type and predicted losses
    plain_tensors: dict[str, str]  # with the reason
    unreached_experts: dict[str, list[int]]  # by tensor


class Entry(Strict):
    model: str
    name: str
    method: str
    format: str = "gguf"
    type: str | None
    calibration: str | None
    status: Literal["ok", "failed", "missing"]
    error: str | None
    path: str | None = None
    bytes: int | None = None
    bpw: float | None = None
    sha256: str | None = None
    tensor_types: dict[str, int] = {}
    engine: EngineInfo | None = None
    tuning: Tuning | None = None
    flags: list[Flag]
    divergence: dict[str, Divergence]
    tasks: dict[str, Any] = {}
    speed: list[Speed]


class CorpusEntry(Strict):
    path: str
    sha256: str
    samples: int
    length: int
    seed: int
    sources: list[SourceShare]


class ModelEntry(Strict):
    name: str
    source: str
    commit: str | None
    shape: Shape
    parameters: int | None
    parity: ParityResult | None
    corpora: dict[str, CorpusEntry]


class Catalog(Strict):
    schema_version: int = SCHEMA_VERSION
    quantmill: str
    models: list[ModelEntry]
    variants: list[Entry]
    warnings: list[str]
