"""This module turns a config and its pins into the jobs of the DAG. Methods and measurements add their own."""

import copy
from collections.abc import Callable
from typing import Any

from quantmill import paths
from quantmill.config import matrix
from quantmill.config.expansion import Pruning, Variant
from quantmill.config.methods import GGUF, SAFETENSORS
from quantmill.config.models import Config, Model
from quantmill.errors import QuantmillError
from quantmill.evaluate.vision.calibration import with_images
from quantmill.jobs.graph import JobGraph, PlannedFile, PlannedModel
from quantmill.jobs.job_kind import HeaderUse
from quantmill.jobs.measurement import measurements
from quantmill.jobs.method import method_of
from quantmill.jobs.pins import Pins
from quantmill.model import experts, walkable, widths
from quantmill.plan import changes, engine_pins
from quantmill.plan.corpus_jobs import CorpusJobs
from quantmill.records import file_history, hub_names
from quantmill.records.jobs import Link, Manifest, Row, Spec
from quantmill.records.results import EngineRequest, EngineResult
from quantmill.records.steps import job_kinds
from quantmill.schema import fingerprint
from quantmill.sources import unconverted


class Plan(JobGraph):
    def __init__(self, config: Config, pins: Pins) -> None:
        self.config, self.pins = config, pins
        self._jobs: dict[tuple[str, ...], Spec] = {}
        self._configs, self._models = matrix.models(config), dict[str, _ModelJobs]()

        self.header_hashes: dict[str, Callable[[str, HeaderUse], str | None]] = {}  # The keys are files' fingerprints.

        self.engine = self.add_engine(engine_pins.request(config.engine, pins.engine, pins.lock))
        rows = [row for name in self._configs for row in self.model(name).rows()]
        whole = sorted(spec.link.fingerprint for spec in self._jobs.values() if not spec.kind.share)
        shown = {key: getattr(config, key) for key in ("catalog", "devices", "gates")}
        written = config.model_dump(mode="json", exclude_unset=True)
        catalog = self.add("catalog", [], {"plan": fingerprint([whole, rows, shown, pins.speeds])})
        if config.gates.require:
            self.add("gates", [], catalog=catalog)
        if config.publish:
            hub_names.check(rows, config.publish)
            inputs = {"config": fingerprint(written)} | ({"extras": pins.extras} if pins.extras else {})
            release = self.add("release", [], inputs, engine=self.engine, catalog=catalog)
            if config.publish.upload:
                self.add("publish", [], release=release)
        self.manifest = Manifest(
            jobs=list(self._jobs.values()),
            rows=rows,
            pins=pins.models,
            config=written,
            lock=pins.lock,
            edits=pins.edits,
            **shown,
        )

    def add_engine(self, request: EngineRequest) -> Link:
        """Add an engine. Each has a record of its own, so that going back from one that failed costs nothing."""
        settings = request.model_dump(exclude_defaults=True)
        return self.add("engine", [fingerprint(settings)[:12]], settings)

    def model(self, name: str) -> "_ModelJobs":
        if name not in self._models:
            self._models[name] = _ModelJobs(self, name, self._configs[name])
        return self._models[name]

    def add(self, kind: str, key: list[str], settings: dict[str, Any] | None = None, /, **parents: Link) -> Link:
        if (kind, *key) not in self._jobs:
            found = job_kinds()[kind]
            wildcards = dict(zip(found.wildcards, key, strict=True))
            seen = self.header_hashes.get(parents["file"].fingerprint) if "file" in parents else None
            header = seen(kind, found.reads_header(settings or {})) if seen else None
            version = changes.version_of(kind)
            self._jobs[kind, *key] = Spec(
                step=kind, version=version, key=wildcards, settings=settings or {}, parents=parents, header=header
            )
        return self._jobs[kind, *key].link


class _ModelJobs(PlannedModel):
    plan: Plan

    def __init__(self, plan: Plan, name: str, model: Model) -> None:
        self.plan, self.name, self.pin, self.edits = plan, name, plan.pins.models[name], plan.pins.edits[name]
        self.variants, held = plan.pins.variants[name], plan.pins.lock.held_engines.get(name)
        self.engine = engine = plan.add_engine(held) if held else plan.engine
        if ready := engine.find(EngineResult):
            matrix.check_types(self.variants, ready.types)
        # A model of many shards has a pin too long for a command line, so the job takes it from the manifest.
        made_from = self.edits.kept.pin if self.edits.kept else self.pin
        source = {"pin": fingerprint(made_from), "trust_remote_code": model.trust_remote_code}
        self.is_converted = model.reference == "gguf"
        source |= {} if self.is_converted else {"reference": model.reference}
        self.weights = self.add("weights", [], source, engine=engine)
        if adapter := plan.pins.adapters.get(name):
            download = self.add("download", [paths.ADAPTER_NAME], adapter.model_dump(exclude_defaults=True))
            self.weights = self.add("merge", [], weights=self.weights, download=download)
        if self.is_converted:
            reference = self.add(
                "convert", [], {"hollow": True} if model.hollow else {}, engine=engine, weights=self.weights
            )
        else:
            self._check_unconverted(model)
            reference = self.add("link", [], weights=self.weights)
        self.proven = {"engine": engine, "reference": reference}
        if model.hollow:  # Whatever reads the reference then needs the source too.
            self.proven["experts"] = self.weights
        if self.is_converted and not self.pin.is_gguf:
            settings = {"allow_mismatch": model.allow_mismatch}
            self.proven["parity"] = self.add("parity", [], settings, weights=self.weights, **self.proven)
        self.whole, self.config = self, model
        if model.stand_in:
            self._check_stand_in()
        used = matrix.used_corpora(plan.config, self.variants)
        self._texts = CorpusJobs(self, used)
        self.texts = self._texts.sized
        self.corpora = {name: self._texts.add(name) for name in used}
        self._reference_row = {"file": reference}
        if self.is_converted:
            self.outline = self._reference_row["outline"] = self.add("outline", [], engine=engine, reference=reference)
        else:
            self._reference_row["reload"] = self.add(
                "reload", [paths.REFERENCE_NAME], file=reference, weights=self.weights
            )
            if unconverted.has_outline(self.pin):
                self._reference_row["outline"] = self.add("config_outline", [], reference=reference)

    def make(self, variant: Variant) -> dict[str, Link]:
        pruning, maker = variant.pruning, method_of(variant)
        needs_gguf = maker.format == GGUF or (self.is_converted and bool(variant.calibration))
        model = self._pruned(pruning, needs_gguf=needs_gguf) if pruning else self
        return maker.add_jobs(model._padded() if variant.pad and not variant.prune_if_better else model, variant)

    def training_corpus(self, calibration: str, tokens: int) -> Link:
        return self._texts.add_training(calibration, tokens)

    def _padded(self) -> "_ModelJobs":
        """Return the model with feed-forward widths of whole blocks, which is this one if it has them already."""
        wanted = widths.of_model(self.pin)
        if not wanted:
            return self
        weights = self.add("pad", ["ffn"], {"widths": [*map(list, wanted.items())]}, weights=self.weights)
        wider = self._derived(weights, "@padded", "convert_padded", ["ffn"], unpadded=self.weights)
        wider.unpadded = self.proven["reference"]
        return wider

    def _pruned(self, pruning: Pruning, *, needs_gguf: bool) -> "_ModelJobs":
        """Return the model with fewer experts, which a method takes for the model itself. Measurements never do."""
        left, corpus = experts.of_variant(self.pin, pruning), pruning.calibration
        saliency = self.add("saliency", [corpus], weights=self.weights, corpus=with_images(self, corpus))
        key = f"{corpus}@{left.kept}"
        weights = self.add("prune_experts", [key], left.model_dump(), weights=self.weights, saliency=saliency)
        return self._derived(weights, f"@{key}", "convert_pruned" if needs_gguf else None, [key])

    def _derived(
        self, weights: Link, mark: str, conversion: str | None, key: list[str], **parents: Link
    ) -> "_ModelJobs":
        """Return this model with other weights, and with the reference that `conversion` makes of them."""
        derived = copy.copy(self)
        derived.weights, derived._mark = weights, self._mark + mark
        if conversion:
            checks = {"allow_mismatch": self.config.allow_mismatch}
            source = {"engine": self.engine, "weights": weights, "parity": self.proven["parity"]}
            derived.proven = self.proven | {"reference": self.add(conversion, key, checks, **source, **parents)}
        return derived

    def rows(self) -> list[Row]:
        """Add the jobs that make and measure each file of the model, and return the rows of the catalog."""
        rows = [_FileJobs(self, None, self._reference_row).row()]
        for variant in self.variants:
            rows.append(_FileJobs(self, variant, self.make(variant)).row())
            self._add_upload(rows[-1], rows[0])
        calibrations = sorted({name for variant in self.variants for name in variant.corpora})
        for corpus in self.plan.config.evaluate.divergence if calibrations else ():
            others = {f"calibration_{index}": self.corpora[other] for index, other in enumerate(calibrations)}
            if self._texts.may_overlap(corpus, calibrations):
                self.add("overlap", [corpus], corpus=self.corpora[corpus], **others)
        return rows

    def _check_unconverted(self, model: Model) -> None:
        ggufs = [
            f"its variant {v.name} ({v.key})" for v in self.plan.pins.variants[self.name] if v.maker.format == GGUF
        ]
        others = {"its source": self.pin.is_gguf, "its stand-in": model.stand_in, "a projector": model.projectors}
        for what in [what for what, is_set in others.items() if is_set] + ggufs:
            raise QuantmillError(
                f"reference: {self.name} is left unconverted, but {what} is a GGUF; remove one of the two"
            )

    def _check_stand_in(self) -> None:
        if self.pin.is_gguf:
            raise QuantmillError(f"stand_in: {self.name} is a GGUF, which cannot be walked; name its safetensors")
        walkable.check(self.pin, f"remove the `stand_in` of {self.name}")
        for gate in ("max_task_drop", "min_agreement", "min_tool_calls"):
            if getattr(self.plan.config.gates, gate) is not None:
                raise QuantmillError(
                    f"gates.{gate}: with `stand_in`, the reference of {self.name} gives no answers to compare with; "
                    "remove one of the two"
                )

    def _add_upload(self, row: Row, reference: Row) -> None:
        """Add the job that uploads a file once it is measured, and once the gates can judge it."""
        config = self.plan.config
        if config.publish and config.publish.upload and hub_names.is_released(row):
            keys = config.publish.model_dump(include={*hub_names.KEYS, "delete_uploaded"})
            awaited = [link for link in row.links() if link != row.file]
            if reference.chat:  # A file is rejected if it fails a check that its reference passes.
                awaited.append(reference.chat)
            if config.gates.max_task_drop is not None:
                awaited += reference.tasks.values()
            if config.gates.min_agreement is not None or config.gates.min_tool_calls is not None:
                awaited += getattr(reference, "assistant", ())
            parents = {f"measured_{index}": link for index, link in enumerate(awaited)}
            self.add("upload", [row.name], keys | {"gates": config.gates.model_dump()}, file=row.file, **parents)


class _FileJobs(PlannedFile):
    """This adds the jobs that edit and measure one file."""

    model: _ModelJobs

    def _add_header(self) -> Link | None:
        """Add the job that edits the file's header. It also undoes an edit that has left the config."""
        model, file, edits = self.model, self._made["file"], self.model.edits
        if not self.variant or self.variant.source:
            return None
        values, revised = edits.values(self.variant.method, self.backend.format), edits.kept and edits.kept.revised
        if not (values or revised or file_history.of(file).versions):
            return None
        settings = {"values": fingerprint(values), "revised": revised and fingerprint(revised.facets.model_dump())}
        parents = {"file": file} | ({"engine": model.engine} if self.backend.format == GGUF else {})
        if revised and self.backend.format == GGUF:
            source = {"engine": model.engine, "weights": model.weights}
            parents["revision"] = model.add("revision", [], {"revised": settings["revised"]}, **source)
        return self.add("header", [], settings, **parents)

    def _header_hash(self, kind: str, use: HeaderUse) -> str | None:
        """Return a hash of the edits that a measurement of this file can notice.

        The reference is not edited, and its chat check says so. Its tasks get the new template, to compare fairly.
        """
        if self.variant:
            return None if self.variant.source else self.model.edits.seen_by(use, self.backend.format)
        is_prompted = use is HeaderUse.TEMPLATE and kind != "chat"
        return self.model.edits.seen_by(use, SAFETENSORS) if is_prompted else None

    def row(self) -> Row:
        fields: dict[str, Any] = {**self._made, "header": self._add_header()}
        self.model.plan.header_hashes[self._made["file"].fingerprint] = self._header_hash
        only_scored = self.model.config.stand_in and not self.variant
        for measurement in measurements():
            fields |= {} if self.variant else measurement.add_model_jobs(self.model)
            if measurement.name == "divergence" if only_scored else measurement.requires <= self.backend.capabilities:
                fields |= measurement.add_jobs(self)
        return Row(model=self.model.name, variant=self.variant, parity=self.model.proven.get("parity"), **fields)
