"""This module defines job specs, their fingerprints, and the records that hold the results of jobs."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, Field, model_validator

from quantmill import files, paths
from quantmill.config.accuracy import Gates
from quantmill.config.expansion import Variant
from quantmill.config.models import CatalogSettings, Config, DeviceSettings, Publish, config_model
from quantmill.config.sizes import parse_bytes
from quantmill.errors import QuantmillError
from quantmill.records import migrate, stored_json
from quantmill.records.experts import PrunedExperts
from quantmill.records.headers import Edits
from quantmill.records.lock import Lock, ModelPin
from quantmill.records.results import AllocateResult, EngineRequest
from quantmill.records.steps import AnyStep, job_kinds
from quantmill.schema import Strict, canonical_json, fingerprint

FORMAT_VERSION = 2

Result = TypeVar("Result", bound=Strict)


class Record(Strict):
    """This is what a finished job leaves in results/records. A published one has only the first three fields."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    result: dict[str, Any]
    version: int | None = None  # This is the version of the step that ran.
    files: dict[str, str] | None = None  # This gives the SHA-256 of each file that the job wrote.
    inputs: str | None = None  # This is the `inputs_digest` of the parents' records when the job ran.
    checksum: str | None = None  # This is the record's own `digest`.

    @cached_property
    def digest(self) -> str:
        return fingerprint([self.result, self.files])

    @staticmethod
    def inputs_digest(parents: Iterable["Record | None"]) -> str:
        return fingerprint(sorted(parent.digest if parent else "" for parent in parents))

    def follows_from(self, parents: Sequence["Record | None"]) -> bool:
        """Say whether the job ran on these very results."""
        return self.inputs == Record.inputs_digest(parents)

    def save(self, path: str) -> None:
        _write(path, self.model_dump() | {"checksum": self.digest})


class _Failure(Strict):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    error: str


class Link(Strict):
    """This identifies a job to the jobs that depend on it."""

    step: str
    key: dict[str, str]
    fingerprint: str

    @property
    def kind(self) -> AnyStep:
        return job_kinds()[self.step]

    @property
    def title(self) -> str:
        """Return the job's name as messages give it, such as `stock SmolLM2 Q4_K_M`."""
        return " ".join([self.step, *(self.key[name] for name in self.kind.wildcards)])

    @property
    def record(self) -> str:
        return self.kind.record.format(**self.key)

    @property
    def failure(self) -> str:
        return self.kind.failure.format(**self.key)

    @property
    def log(self) -> str:
        return self.kind.log.format(**self.key)

    @property
    def artifacts(self) -> list[Path]:
        """Return the files and folders that the job writes besides its record."""
        return [Path(template.format(**self.key)) for template in self.kind.outputs]

    @property
    def artifact(self) -> Path:
        return self.artifacts[0]

    @property
    def outputs(self) -> list[str]:
        """Return the outputs of the job's rule. They leave out what people may have edited."""
        return [self.record, *map(str, [] if self.kind.editable else self.artifacts)]

    @property
    def is_variant(self) -> bool:
        """Say whether the job makes the file of a variant. Such a file is never deleted, only replaced."""
        return bool(self.kind.format) and "variant" in self.key and not self.is_intermediate

    @property
    def is_intermediate(self) -> bool:
        """Say whether the job's file serves only other jobs. No variant of the catalog has a name with an @ first."""
        return self.kind.intermediate or self.key.get("variant", "").startswith("@")

    @property
    def is_lasting(self) -> bool:
        """Say whether the jobs that used this job's result must run again whenever it does."""
        return not (self.kind.restorable or self.is_intermediate)

    def stored(self) -> Record | None:
        """Return the job's record, unless that is missing, damaged or from other settings."""
        try:
            return self._read_record()
        except ValueError:
            return None

    def record_damage(self) -> str | None:
        try:
            self._read_record()
        except ValueError:
            return f"{self.record} is damaged"
        return None

    def find(self, kind: type[Result]) -> Result | None:
        return kind.model_validate(stored.result) if (stored := self.stored()) else None

    def load(self, kind: type[Result]) -> Result:
        if (result := self.find(kind)) is None:
            raise QuantmillError(f"{self.record} is missing, damaged or from other settings; use `quantmill run` again")
        return result

    def is_done(self) -> bool:
        return self.stored() is not None

    def error(self) -> str | None:
        with suppress(ValueError):
            return _Failure.model_validate(stored).error if (stored := self._read(self.failure)) else None
        return None

    def fail(self, message: str) -> None:
        _write(self.failure, _Failure(fingerprint=self.fingerprint, error=message).model_dump())

    def _read_record(self) -> Record | None:
        if (stored := self._read(self.record)) is None:
            return None
        record = Record.model_validate(stored)
        self.kind.result.model_validate(record.result)
        if (record.checksum or record.inputs) and record.checksum != record.digest:
            raise ValueError("The record does not match its checksum.")
        return record

    def _read(self, path: str) -> dict[str, Any] | None:
        """Read a record or a failure that has this job's fingerprint. A damaged one raises a ValueError."""
        try:
            stored = json.loads(Path(path).read_bytes())
        except FileNotFoundError:
            return None
        if not (isinstance(stored, dict) and isinstance(stored.get("format_version"), int) and "fingerprint" in stored):
            raise ValueError("The file is not a record.")
        stored_json.check_version(Path(path), stored["format_version"], FORMAT_VERSION)
        return stored if stored["fingerprint"] == self.fingerprint else None


def _write(path: str, content: dict[str, Any]) -> None:
    files.write_text(Path(path), json.dumps(content, indent=1) + "\n")


class Spec(Strict):
    """This holds all that decides a job's result. Its canonical JSON is the job's only Snakemake param."""

    step: str
    version: int
    key: dict[str, str]
    settings: dict[str, Any]
    parents: dict[str, Link]
    # This is a hash of those edits to the header of the `file` parent that the job can notice.
    header: str | None = None

    @cached_property
    def link(self) -> Link:
        shares = {role for role, parent in self.parents.items() if parent.kind.share and not self.kind.share}
        content = self.model_dump(exclude={"parents": shares}, exclude_defaults=True)
        return Link(step=self.step, key=self.key, fingerprint=fingerprint(content))

    @property
    def kind(self) -> AnyStep:
        return job_kinds()[self.step]

    def to_json(self) -> str:
        return canonical_json(self)

    def save(self, result: Strict, hashes: dict[str, str], parents: Iterable[Link]) -> None:
        """Write the record of the finished job."""
        record = Record(
            fingerprint=self.link.fingerprint,
            result=result.model_dump(mode="json"),
            version=self.version,
            files=hashes,
            inputs=Record.inputs_digest(parent.stored() for parent in parents if parent.is_lasting),
        )
        record.save(self.link.record)
        Path(self.link.failure).unlink(missing_ok=True)


class Row(Strict):
    """These are the jobs behind one row of the catalog. A measurement without a field here adds a list of jobs."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, list[Link]] = Field(init=False)

    model: str
    variant: Variant | None  # It is None for the reference.
    file: Link
    parity: Link | None  # It is None for a GGUF source, which is not converted.
    divergence: dict[str, Link]
    speed: Link | None = None
    statistics: Link | None = None  # The variant is made from this job's output, and `max_memory` binds it too.
    allocation: Link | None = None
    outline: Link | None = None  # Only the reference has one.
    tasks: dict[str, Link] = {}
    long_context: list[Link] = []
    chat: Link | None = None
    reload: Link | None = None  # Only a safetensors variant has it.
    source_speed: Link | None = None  # Only earlier releases planned this and `other_source_speeds`.
    other_speeds: list[Link] = []  # These are timed on the GPU types after the first.
    other_source_speeds: list[Link] = []
    header: Link | None = None  # It edits the file in place.
    imatrix: Link | None = None  # The user brings this matrix.

    @property
    def name(self) -> str:
        return self.variant.name if self.variant else paths.REFERENCE_NAME

    @property
    def method(self) -> str:
        return self.variant.method if self.variant else paths.REFERENCE_NAME

    @property
    def format(self) -> str:
        return str(self.file.kind.format)

    def links(self) -> list[Link]:
        """Return the jobs that must succeed for this catalog row to be complete."""
        values = (value for name, value in self if name not in ("statistics", "allocation"))
        groups = (v.values() if isinstance(v, dict) else v if isinstance(v, list) else [v] for v in values)
        return [link for group in groups for link in group if isinstance(link, Link)]


class Manifest(Strict):
    """This is the whole plan. It is too large for a command line, so jobs read it from a file."""

    format_version: int = FORMAT_VERSION
    jobs: list[Spec]
    rows: list[Row]
    pins: dict[str, ModelPin]
    catalog: CatalogSettings = CatalogSettings.model_validate({})
    devices: list[DeviceSettings] = []
    gates: Gates = Gates.model_validate({})
    config: dict[str, Any] = {}  # These are the keys that the user wrote.
    lock: Lock = Lock()  # It has only the entries that the config uses.
    edits: dict[str, Edits] = {}  # These are keyed by model.

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        return migrate.plan(stored) if isinstance(stored, dict) else stored

    @property
    def engine(self) -> EngineRequest:
        """Return the engine as the config asks for it, so `cuda` may be undecided."""
        return EngineRequest.model_validate(self.jobs[0].settings)

    def engine_job(self, model: str) -> Spec:
        """Return the job that sets up a model's engine, which is the config's unless the lock holds it on another."""
        link = next(
            spec.parents["engine"] for spec in self.jobs if spec.step == "weights" and spec.key["model"] == model
        )
        return next(spec for spec in self.jobs if spec.step == link.step and spec.key == link.key)

    def engine_of(self, model: str) -> EngineRequest:
        return EngineRequest.model_validate(self.engine_job(model).settings)

    def row_of(self, job: Spec) -> Row:
        """Return the row whose file is the job's `file` parent."""
        return next(row for row in self.rows if row.file == job.parents["file"])

    @cached_property
    def max_disk_bytes(self) -> int | None:
        return parse_bytes(size) if (size := self.config.get("max_disk")) else None

    def is_expendable(self, job: Link) -> bool:
        """Say whether a job's file may be gone until another job needs it. Within a disk budget, a reference may."""
        return job.is_intermediate or bool(self.max_disk_bytes and job.kind.format and "variant" not in job.key)

    @cached_property
    def publish(self) -> Publish | None:
        return Publish.model_validate(written) if (written := self.config.get("publish")) else None

    @cached_property
    def adapters(self) -> dict[str, ModelPin]:
        """Return the adapters that are merged into the models of `pins`, by the models' names."""
        jobs = (spec for spec in self.jobs if spec.key.get("variant") == paths.ADAPTER_NAME)
        return {spec.key["model"]: ModelPin.model_validate(spec.settings) for spec in jobs}

    @cached_property
    def _specs(self) -> dict[str, Spec]:
        return {spec.link.fingerprint: spec for spec in self.jobs}

    def _lineage(self, job: Link, *roles: str) -> Iterator[Spec]:
        """Yield a job, then its parent with the first of these roles that it has, and so on."""
        spec = self._specs.get(job.fingerprint)
        while spec:
            yield spec
            parents = [spec.parents[role] for role in roles if role in spec.parents]
            spec = self._specs.get(parents[0].fingerprint) if parents else None

    def pruned_experts(self, job: Link) -> PrunedExperts | None:
        """Return the experts that are left in the weights or the reference that a job works on, if they are pruned."""
        for spec in self._lineage(job, "file", "reference", "weights"):
            if spec.step == "prune_experts":
                return PrunedExperts.model_validate(spec.settings)
            if "choice" in spec.parents:
                found = spec.parents["choice"].find(AllocateResult)
                return next(each.pruned_experts for each in found.candidates if each.chosen) if found else None
        return None

    def padded_widths(self, job: Link) -> dict[int, int]:
        """Return what each feed-forward width has become in the model that a job works on, if that is padded."""
        lineage = self._lineage(job, "candidate_0", "file", "reference", "weights")
        return next((dict(spec.settings["widths"]) for spec in lineage if spec.step == "pad"), {})

    def calibration_images(self, job: Link) -> int:
        """Return the number of images in the calibration that a job's file is rounded with."""
        lineage = self._lineage(job, "candidate_0", "statistics", "imatrix", "corpus")
        return next((int(spec.settings["images"]) for spec in lineage if spec.step == "image_corpus"), 0)

    def candidates(self, row: Row) -> list[Spec]:
        """Return the jobs that make the files of which the row's is the best, if it is chosen among several."""
        parents = spec.parents.items() if (spec := self._specs.get(row.file.fingerprint)) else ()
        return [self._specs[link.fingerprint] for role, link in parents if role.startswith("candidate_")]

    def bounded_jobs(self, row: Row) -> list[Link]:
        """Return the jobs that the row's `max_memory` binds."""
        others = (link for spec in self.candidates(row) for link in (spec.parents["statistics"], spec.link))
        jobs = [*filter(None, (row.statistics, row.file)), *others]
        specs = (self._specs[job.fingerprint] for job in jobs)
        return jobs + [spec.parents["teacher"] for spec in specs if "teacher" in spec.parents]

    def parsed_config(self) -> Config:
        return config_model().model_validate(self.config)

    def parents_of(self, job: Spec) -> list[Link]:
        if job.kind.after_all:
            earlier = itertools.takewhile(lambda spec: spec.step != job.step, self.jobs)
            return [spec.link for spec in earlier if not spec.kind.share]
        return list(job.parents.values())

    def check(self, job: Spec) -> None:
        if job.link not in (spec.link for spec in self.jobs if spec.step == job.step):
            raise QuantmillError(f"{paths.MANIFEST} is from another config; run the workflow again")

    def max_memory_bytes(self, job: Link) -> int | None:
        """Return the lowest `max_memory` of the variants that need this job. No spec has it, so it rebuilds nothing."""
        return self._memory_limits.get(job.fingerprint)

    @cached_property
    def _memory_limits(self) -> dict[str, int]:
        limits: dict[str, int] = {}
        for row in self.rows:
            if row.variant and (limit := row.variant.max_memory_bytes):
                for job in self.bounded_jobs(row):
                    limits[job.fingerprint] = min(limit, limits.get(job.fingerprint, limit))
        for spec in reversed(self.jobs):
            if limit := limits.get(spec.link.fingerprint):
                limits |= {parent.fingerprint: limit for parent in spec.parents.values() if parent.kind.share}
        return limits

    def save(self) -> None:
        files.write_text(Path(paths.MANIFEST), self.model_dump_json())

    @staticmethod
    def load() -> "Manifest":
        return stored_json.load(Manifest, Path(paths.MANIFEST), "delete it, and the next run writes it again")
