"""From a config and its pins to the jobs of the DAG."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantmill import hardware, paths
from quantmill.config import matrix
from quantmill.config.models import DEFAULT_LENGTH, Config, Model
from quantmill.errors import QuantmillError
from quantmill.pinning import Pins
from quantmill.records.jobs import Link, Manifest, Row, Spec
from quantmill.records.results import EngineRequest, EngineResult
from quantmill.schema import fingerprint

# Raise a step's version when the same settings would now give another result: Snakemake does not notice edits to code.
STEP_VERSIONS = dict.fromkeys(paths.STEP_KEYS, 1) | {"catalog": 2}


class Plan:
    def __init__(self, config: Config, pins: Pins) -> None:
        self._config, self._pins = config, pins
        self._variants, self._corpora = matrix.variants(config), matrix.used_corpora(config)
        self._jobs: dict[tuple[str, ...], Spec] = {}
        self._rows: list[Row] = []

        request = EngineRequest(config=config.engine, identity=pins.engine).model_dump(exclude_defaults=True)
        # Each engine has a record of its own, so that going back from one that failed to build costs nothing.
        self._engine = self._add("engine", [fingerprint(request)[:12]], request)
        if engine := self._engine.find(EngineResult):
            matrix.check_types(self._variants, engine.types)
        for name, model in matrix.models(config).items():
            self._add_model(name, model)
        self._results = [spec.link for spec in self._jobs.values()]
        content = [[link.fingerprint for link in self._results], [row.model_dump() for row in self._rows]]
        shown = [config.model_dump(include={"catalog", "devices"}), pins.speeds]
        self.catalog = self._add("catalog", [], {"plan": fingerprint([content, shown])})

    def manifest(self) -> Manifest:
        jobs, config = list(self._jobs.values()), self._config
        return Manifest(
            jobs=jobs, rows=self._rows, pins=self._pins.models, catalog=config.catalog, devices=config.devices
        )

    def due(self) -> list[Spec]:
        """The jobs that lack their result or their file, and all that follow from them."""
        due: dict[str, Spec] = {}
        for spec in self._jobs.values():
            link, parents = spec.link, self._results if spec.step == "catalog" else spec.parents.values()
            whole = link.is_done() and all(Path(output).exists() for output in link.outputs)
            if not whole or any(parent.fingerprint in due for parent in parents):
                due[link.fingerprint] = spec
        return list(due.values())

    def links(self) -> list[Link]:
        return [*self._results, self.catalog]

    def results(self) -> list[str]:
        """Every file that the catalog is made from."""
        return [output for link in self._results for output in link.outputs]

    def spec(self, step: str) -> Callable[[Any], str]:
        """A rule's param, as a function of its wildcards."""
        return lambda wildcards: self._job(step, wildcards).to_json()

    def inputs(self, step: str) -> Callable[[Any], dict[str, list[str]]]:
        """A rule's named inputs: the outputs of the same parents that its fingerprint covers."""
        return lambda wildcards: {role: link.outputs for role, link in self._job(step, wildcards).parents.items()}

    def _job(self, step: str, wildcards: Any) -> Spec:
        key = [wildcards[field] for field in paths.STEP_KEYS[step]]
        if (step, *key) not in self._jobs:
            raise QuantmillError(f"the config has no {step} job for {'/'.join(key)}; add it there first")
        return self._jobs[step, *key]

    def _add(self, step: str, key: list[str], settings: dict[str, Any] | None = None, /, **parents: Link) -> Link:
        if (step, *key) not in self._jobs:
            self._jobs[step, *key] = Spec(
                step=step,
                version=STEP_VERSIONS[step],
                key=dict(zip(paths.STEP_KEYS[step], key, strict=True)),
                settings=settings or {},
                parents=parents,
            )
        return self._jobs[step, *key].link

    def _add_model(self, name: str, model: Model) -> None:
        engine, evaluate = self._engine, self._config.evaluate
        # A model of many shards has a pin too long for a command line, so the job takes it from the manifest.
        pin = self._pins.models[name]
        source = {"pin": fingerprint(pin.model_dump()), "trust_remote_code": model.trust_remote_code}
        weights = self._add("weights", [name], source, engine=engine)
        reference = self._add("convert", [name], engine=engine, weights=weights)
        allowed = {"allow_mismatch": model.allow_mismatch}
        parity = self._add("parity", [name], allowed, engine=engine, weights=weights, reference=reference)
        proven = {"engine": engine, "reference": reference, "parity": parity}
        corpora = {corpus: self._add_corpus(name, corpus, weights, proven) for corpus in self._corpora}

        def speed(variant: str, file: Link) -> Link | None:
            if not evaluate.speed:
                return None
            settings = {key: value for key, value in evaluate.speed if value != [] or key == "depths"}
            return self._add("speed", [name, variant], settings, engine=engine, file=file, parity=parity)

        scores = {
            corpus: self._add("reference_scores", [name, corpus], corpus=corpora[corpus], **proven)
            for corpus in evaluate.divergence
        }
        timed = speed(paths.REFERENCE_NAME, reference)
        outline = self._add("outline", [name], engine=engine, reference=reference)
        self._rows.append(
            Row(
                model=name, variant=None, file=reference, parity=parity, divergence=scores, speed=timed, outline=outline
            )
        )
        for variant in self._variants:
            made = self._add_variant(name, variant, corpora[variant.calibration], weights, proven)
            file = made["file"]
            divergence = {
                corpus: self._add(
                    "divergence",
                    [name, variant.name, corpus],
                    engine=engine,
                    file=file,
                    corpus=corpora[corpus],
                    reference_scores=scores[corpus],
                )
                for corpus in scores
            }
            timed = speed(variant.name, file)
            self._rows.append(
                Row(model=name, variant=variant, parity=parity, divergence=divergence, speed=timed, **made)
            )

        calibrations = sorted({variant.calibration for variant in self._variants})
        for corpus in scores if calibrations else ():
            others = {f"calibration_{index}": corpora[other] for index, other in enumerate(calibrations)}
            self._add("overlap", [name, corpus], corpus=corpora[corpus], **others)

    def _add_variant(
        self, model: str, variant: matrix.Variant, corpus: Link, weights: Link, proven: dict[str, Link]
    ) -> dict[str, Link]:
        """The jobs that make its file, by their names in a row."""
        key, calibration = [model, variant.name], [model, variant.calibration]
        if variant.target is None:
            imatrix = self._add("imatrix", calibration, corpus=corpus, **proven)
            return {"file": self._add("stock", key, {"type": variant.type}, imatrix=imatrix, **proven)}
        statistics = self._add("calibrate", calibration, corpus=corpus, weights=weights, **proven)
        wanted = variant.model_dump(include={"target", "keep"}, exclude_defaults=True)
        if fit := variant.target.fit:
            wanted["devices"] = [asdict(d) for d in hardware.resolve(fit.gpu, hardware.table(self._config.devices))]
        budget = self._add("budget", key, {"keep": [], **wanted}, engine=self._engine, reference=proven["reference"])
        allocation = self._add("allocate", key, {"fold": variant.fold}, budget=budget, statistics=statistics)
        made = {"statistics": statistics, "allocation": allocation}
        return {"file": self._add("tuned", key, **made, **proven), **made}

    def _add_corpus(self, model: str, name: str, weights: Link, proven: dict[str, Link]) -> Link:
        corpus, context = self._corpora[name], self._pins.models[model].shape.context
        length = corpus.length or min(DEFAULT_LENGTH, context or DEFAULT_LENGTH)
        if context and length > context:
            raise QuantmillError(
                f"corpora.{name}.length: {length} tokens is more than the {context} of {model}'s context; lower it"
            )
        # Without its defaults a setting keeps its fingerprint when a later version adds a key.
        described = corpus.model_dump(exclude_defaults=True)
        drawn = {"corpus": described, "commits": self._pins.commits[name], "contents": self._pins.contents[name]}
        documents = self._add("documents", [name], drawn)
        generator = proven if any(source.builtin == "generated" for source in corpus.sources) else {}
        settings = {"corpus": described, "length": length}
        return self._add("corpus", [model, name], settings, documents=documents, weights=weights, **generator)
