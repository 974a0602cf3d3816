"""Methods and measurements add their jobs to the plan through these views of it, which plan/graph.py implements."""

from abc import ABC, abstractmethod
from typing import Any

from quantmill import paths
from quantmill.config.corpora import Corpus
from quantmill.config.expansion import Variant
from quantmill.config.models import Config, Model
from quantmill.jobs.backend import backend_for
from quantmill.jobs.pins import Pins
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.steps import job_kinds


class JobGraph(ABC):
    config: Config
    pins: Pins

    @abstractmethod
    def add(self, kind: str, key: list[str], settings: dict[str, Any] | None = None, /, **parents: Link) -> Link:
        """Add a job with these wildcards, unless the plan has it already. The parents are named by their roles."""

    @abstractmethod
    def model(self, name: str) -> "PlannedModel":
        """Return a model of the config. Its shared jobs are added when it is first asked for."""


class PlannedModel(ABC):
    """These are the jobs of one model that all its variants share. A method adds its jobs through this."""

    plan: JobGraph
    name: str
    config: Model
    pin: ModelPin
    variants: list[Variant]
    engine: Link
    weights: Link
    outline: Link
    is_converted: bool
    proven: dict[str, Link]  # A job with these parents starts only once the reference is proven to match its source.
    texts: dict[str, Corpus]
    corpora: dict[str, Link]
    whole: "PlannedModel"  # For a pruned model, this is the one that it is cut from.
    unpadded: Link | None = None  # For a padded model, this is the reference without its zeros.
    _mark = ""  # It ends the keys of the jobs that a derived model does not share with its source.

    @abstractmethod
    def make(self, variant: Variant) -> dict[str, Link]:
        """Add the jobs that make a variant, and return them by their fields in a `Row`."""

    @abstractmethod
    def training_corpus(self, calibration: str, tokens: int) -> Link:
        """Return the job that gives this many tokens of the calibration set's mix, in windows of that set's length."""

    def add(self, kind: str, key: list[str], settings: dict[str, Any] | None = None, /, **parents: Link) -> Link:
        """Add a job whose first wildcard is this model."""
        if self._mark and job_kinds()[kind].wildcards[1:2] == ("corpus",):
            key = [key[0] + self._mark, *key[1:]]  # What a pruned model's variants share is not the whole model's.
        return self.plan.add(kind, [self.name, *key], settings, **parents)

    def calibration(self, variant: Variant) -> dict[str, Link]:
        """Return the variant's calibration set as a parent, or nothing if it needs none."""
        return {"corpus": self.corpora[variant.calibration]} if variant.calibration else {}

    def runnable(self) -> dict[str, Link]:
        """Return `proven` for a job that passes much text through the reference, or through its stand-in."""
        if not self.config.stand_in:
            return self.proven
        file = self.add("stock", [paths.STAND_IN_NAME + self._mark], {"type": self.config.stand_in}, **self.proven)
        return self.proven | {"reference": file}

    def walkable(self) -> Link:
        """Return the job that gives the model as a transformers folder."""
        return self.add("unpack", [], **self.proven) if self.pin.is_gguf else self.weights


class PlannedFile:
    """This is one file of the catalog. A measurement adds its jobs through it."""

    def __init__(self, model: PlannedModel, variant: Variant | None, made: dict[str, Link]) -> None:
        self.model, self.variant, self._made = model, variant, made
        self.name, self.evaluate = variant.name if variant else paths.REFERENCE_NAME, model.plan.config.evaluate
        self.backend = backend_for(made["file"].kind.format)
        offered = {"engine": model.engine, "weights": model.weights, **made}
        # A job needs these parents to run the file. With the second set it also waits for the conversion check.
        self.inputs = {role: offered[role] for role in self.backend.inputs}
        self.proven_inputs = self.inputs | {role: link for role, link in model.proven.items() if role == "parity"}

    def add(self, kind: str, key: list[str], settings: dict[str, Any] | None = None, /, **parents: Link) -> Link:
        """Add a job whose first two wildcards are the model and this file's variant."""
        return self.model.add(kind, [self.name, *key], settings, **parents)
