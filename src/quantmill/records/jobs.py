"""Job specs, their fingerprints, and the envelope that a job's result or failure is stored in."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from quantmill import files, paths
from quantmill.config.accuracy import Gates
from quantmill.config.expansion import Variant
from quantmill.config.models import Catalog, Device
from quantmill.errors import QuantmillError
from quantmill.records.lock import Lock, ModelPin
from quantmill.records.results import EngineRequest
from quantmill.schema import Strict, canonical_json, fingerprint

FORMAT_VERSION = 1

Result = TypeVar("Result", bound=Strict)


class Link(Strict):
    """A job as its children know it."""

    step: str
    key: dict[str, str]
    fingerprint: str

    @property
    def record(self) -> str:
        return paths.record(self.step).format(**self.key)

    @property
    def failure(self) -> str:
        return paths.failure(self.step).format(**self.key)

    @property
    def log(self) -> str:
        return paths.log(self.step).format(**self.key)

    @property
    def artifact(self) -> Path:
        return Path(paths.ARTIFACTS[self.step].format(**self.key))

    @property
    def outputs(self) -> list[str]:
        return [self.record, str(self.artifact)] if self.step in paths.ARTIFACTS else [self.record]

    def find(self, kind: type[Result]) -> Result | None:
        """The job's result, unless it has none or one from other settings."""
        stored = self._read(self.record)
        return kind.model_validate(stored["result"]) if stored else None

    def load(self, kind: type[Result]) -> Result:
        if (result := self.find(kind)) is None:
            raise QuantmillError(f"{self.record} is missing or was made with other settings; delete it and run again")
        return result

    def is_done(self) -> bool:
        return self._read(self.record) is not None

    def error(self) -> str | None:
        stored = self._read(self.failure)
        return stored["error"] if stored else None

    def save(self, result: Strict) -> None:
        self._write(self.record, result=result.model_dump(mode="json"))
        Path(self.failure).unlink(missing_ok=True)

    def fail(self, message: str) -> None:
        self._write(self.failure, error=message)

    def _read(self, path: str) -> dict[str, Any] | None:
        try:
            stored: dict[str, Any] = json.loads(Path(path).read_bytes())
            version, owner = stored["format_version"], stored["fingerprint"]
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise QuantmillError(f"{path} is damaged; delete it and run again") from error
        if version > FORMAT_VERSION:
            raise QuantmillError(f"{path} has format version {version}; upgrade quantmill to read it")
        return stored if owner == self.fingerprint else None

    def _write(self, path: str, **content: Any) -> None:
        stored = {"format_version": FORMAT_VERSION, "fingerprint": self.fingerprint, **content}
        files.write_text(Path(path), json.dumps(stored, indent=1) + "\n")


class Spec(Strict):
    """All that decides a job's result. Its canonical JSON is the job's only Snakemake param."""

    step: str
    version: int
    key: dict[str, str]
    settings: dict[str, Any]
    parents: dict[str, Link]

    @cached_property
    def link(self) -> Link:
        return Link(step=self.step, key=self.key, fingerprint=fingerprint(self.model_dump()))

    def to_json(self) -> str:
        return canonical_json(self.model_dump())


class Row(Strict):
    """The jobs behind one row of the catalog."""

    model: str
    variant: Variant | None  # None for the reference
    file: Link
    parity: Link | None  # None for a GGUF source, which is not converted
    divergence: dict[str, Link]
    speed: Link | None
    statistics: Link | None = None  # what a variant is made from, in a job that `max_memory` also binds
    allocation: Link | None = None
    outline: Link | None = None  # for the reference
    tasks: dict[str, Link] = {}
    long_context: list[Link] = []
    chat: Link | None = None
    reload: Link | None = None  # these two for a safetensors variant
    source_speed: Link | None = None
    other_speeds: list[Link] = []  # on the GPU types after the first
    other_source_speeds: list[Link] = []

    @property
    def name(self) -> str:
        return self.variant.name if self.variant else paths.REFERENCE_NAME

    def links(self) -> list[Link]:
        """Those that it needs to be complete."""
        measured = [*self.divergence.values(), self.speed, *self.tasks.values(), *self.long_context, self.chat]
        measured += [self.source_speed, *self.other_speeds, *self.other_source_speeds]
        return [link for link in (self.file, self.parity, self.reload, *measured, self.outline) if link]


class Manifest(Strict):
    """The whole plan, which is too large for a command line."""

    format_version: int = FORMAT_VERSION
    jobs: list[Spec]
    rows: list[Row]
    pins: dict[str, ModelPin]
    catalog: Catalog = Catalog.model_validate({})
    devices: list[Device] = []
    gates: Gates = Gates.model_validate({})
    config: dict[str, Any] = {}  # the keys that were written
    lock: Lock = Lock()  # the entries that the config uses

    @property
    def engine(self) -> EngineRequest:
        """As the config asks for it, so `cuda` may be undecided."""
        return EngineRequest.model_validate(self.jobs[0].settings)

    def check(self, job: Spec) -> None:
        if job.link not in (spec.link for spec in self.jobs if spec.step == job.step):
            raise QuantmillError(f"{paths.MANIFEST} is from another config; run the workflow again")

    def max_memory_bytes(self, job: Link) -> int | None:
        """The least that any variant allows which needs this job. It is no part of a spec, so it rebuilds nothing."""
        variants = (row.variant for row in self.rows if row.variant and job in (row.file, row.statistics))
        return min(filter(None, (variant.max_memory_bytes for variant in variants)), default=None)

    def save(self) -> None:
        files.write_text(Path(paths.MANIFEST), self.model_dump_json())

    @staticmethod
    def load() -> "Manifest":
        with files.open_text(Path(paths.MANIFEST)) as file:
            return Manifest.model_validate_json(file.read())
