"""The pins say what the names in a config stand for, once the lock file has been consulted."""

from dataclasses import dataclass, field

from quantmill.config.expansion import Variant
from quantmill.records.headers import Edits
from quantmill.records.lock import Lock, ModelPin
from quantmill.records.vllm import Environment
from quantmill.schema import Strict


class TaskPin(Strict):
    identity: str  # This covers lm-eval's version, the task's own files and its local data.
    commits: dict[str, str]  # These are keyed by dataset.
    executes: bool
    generates: bool


@dataclass
class Pins:
    """What the config's names stand for in this run."""

    engine: str = ""
    vllm: Environment | None = None
    models: dict[str, ModelPin] = field(default_factory=dict)
    adapters: dict[str, ModelPin] = field(default_factory=dict)  # Each is merged into the model of its name.
    variants: dict[str, list[Variant]] = field(default_factory=dict)  # These are keyed by model.
    commits: dict[str, dict[str, str]] = field(default_factory=dict)  # The keys are a corpus and a source's index.
    contents: dict[str, dict[str, str]] = field(default_factory=dict)  # These hash local text, likewise.
    speeds: list[str] = field(default_factory=list)  # hashes of other machines' catalogs
    tasks: dict[str, TaskPin] = field(default_factory=dict)
    existing: dict[str, ModelPin] = field(default_factory=dict)  # The keys are their sources.
    carried: dict[tuple[str, str], str] = field(default_factory=dict)  # hashes, by model and corpus
    edits: dict[str, Edits] = field(default_factory=dict)  # These are keyed by model.
    extras: list[str] = field(default_factory=list)  # These hash the card's template and the publisher's other files.
    lock: Lock = field(default_factory=Lock)
