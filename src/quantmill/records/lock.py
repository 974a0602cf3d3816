"""The lock file pins the exact models, datasets and engine commit that a config stands for."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from quantmill import files
from quantmill.config.engine import TAG, EngineSettings
from quantmill.errors import QuantmillError
from quantmill.records import migrate, stored_json
from quantmill.schema import Strict

FORMAT_VERSION = 2
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
ADAPTER_CONFIG = "adapter_config.json"
ARCHIVE = (
    r"(?:cudart-)?llama-[\w.]+-bin-(?P<system>ubuntu|macos)"
    r"(?:-(?P<backend>cuda|rocm|vulkan)(?:-(?P<toolkit>[\d.]+))?)?-(?P<processor>x64|arm64)\.tar\.gz"
)


class PinnedFile(Strict):
    bytes: int
    sha256: str | None  # The Hub hashes only large files, and the commit pins the rest.


class Shape(Strict):
    architecture: str
    layers: int | None
    hidden_size: int | None
    vocab_size: int | None
    context: int | None
    quantization: str | None = None
    # A multimodal model has these parts beside its text model.
    towers: list[str] = []


GGUF_SHAPE = Shape(architecture="GGUF", layers=None, hidden_size=None, vocab_size=None, context=None)
ADAPTER_SHAPE = GGUF_SHAPE.model_copy(update={"architecture": "LoRA"})


class ModelPin(Strict):
    source: str
    commit: str | None  # It is None for a local folder, which its hashes pin.
    files: dict[str, PinnedFile]
    shape: Shape
    # A provisional pin serves only `quantmill plan`. The size of its weights is estimated from a config.json.
    provisional: bool = False

    @property
    def is_gguf(self) -> bool:
        """Say whether the source is a GGUF, as a file or in a Hub repository, whose shape is not known in advance."""
        return self.shape.architecture == GGUF_SHAPE.architecture

    @property
    def is_adapter(self) -> bool:
        return self.shape == ADAPTER_SHAPE

    @property
    def weight_files(self) -> list[str]:
        return [name for name in self.files if name.endswith(WEIGHT_SUFFIXES)]

    @property
    def weight_bytes(self) -> int:
        return sum(self.files[name].bytes for name in self.weight_files)


_Tag = Annotated[str, Field(pattern=f"^(?:{TAG})$")]  # It becomes part of an address.


class EngineRelease(Strict):
    """This pins a release of llama.cpp for every platform, so that one lock serves them all."""

    tag: _Tag
    nightly: _Tag  # The archives hang on this release, which has the same commit.
    archives: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]  # This gives the SHA-256 of each.


class EngineRequest(Strict):
    config: EngineSettings
    identity: str  # It is a commit, or a hash of the pins, the source tree or the binaries.
    release: EngineRelease | None = None


class RevisionHashes(Strict):
    """These tell apart the ways in which two revisions of a model can differ."""

    substance: str  # This is a hash of the weights, the vocabulary and all else that decides a tensor or a logit.
    tokens: str  # This is a hash of the choice of special tokens, such as EOS.
    notes: str  # This is a hash of the licence and the default sampling settings.
    templates: dict[str, str]  # This gives a hash of each chat template.


class Revision(Strict):
    pin: ModelPin
    facets: RevisionHashes


class Kept(Revision):
    """A model's files are made from this revision, although its source has moved on in ways that change no tensor."""

    revised: Revision | None = None  # Their headers come from this one.


class Lock(Strict):
    """Hub and git entries are keyed `id@revision` as the config asked for them, local folders by their path."""

    format_version: int = FORMAT_VERSION
    models: dict[str, ModelPin] = {}
    datasets: dict[str, str] = {}
    engines: dict[str, str] = {}
    releases: dict[str, EngineRelease] = {}  # These have the keys of their commits in `engines`.
    # These two are keyed by a model's name. The first has the models that stay on another engine than the config's.
    held_engines: dict[str, EngineRequest] = {}
    kept_sources: dict[str, Kept] = {}
    # The built-in corpora are sized for this hardware. It is kept, so that a run on another machine redoes nothing.
    text_budget: Literal["cpu", "gpu"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        return migrate.lock(stored) if isinstance(stored, dict) else stored


def read(path: Path) -> Lock:
    if not path.exists():
        return Lock()
    return stored_json.load(Lock, path, "restore it, or delete it to pin everything afresh")


def write(path: Path, lock: Lock) -> None:
    try:
        files.write_text(path, lock.model_dump_json(indent=2) + "\n")
    except OSError as error:
        raise QuantmillError(
            f"cannot write the lock file {path}: {error.strerror}; move the config to a folder you can write to"
        ) from error
