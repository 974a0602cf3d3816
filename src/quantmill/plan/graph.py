"""From a config and its pins to the jobs of the DAG."""

from dataclasses import asdict
from typing import Any

from quantmill import paths
from quantmill.config import hardware, matrix
from quantmill.config.accuracy import DEFAULT_LONG_LENGTH, Task
from quantmill.config.expansion import Scheme, Variant, variants
from quantmill.config.models import DEFAULT_LENGTH, Config, Model
from quantmill.config.variants import FOLDED_METHODS, STOCK
from quantmill.errors import QuantmillError
from quantmill.plan.pinning import Pins
from quantmill.records.jobs import Link, Manifest, Row, Spec
from quantmill.records.results import EngineRequest, EngineResult
from quantmill.schema import fingerprint

# Raise a step's version when the same settings would now give another result: Snakemake does not notice edits to code.
STEP_VERSIONS = dict.fromkeys(paths.STEP_KEYS, 1) | {"catalog": 4, "convert": 2, "checkpoint": 2, "allocate": 2}


class Plan:
    def __init__(self, config: Config, pins: Pins) -> None:
        self._config, self._pins = config, pins
        self._variants, self._corpora = variants(config), matrix.used_corpora(config)
        self._tasks = matrix.tasks(config)
        self._jobs: dict[tuple[str, ...], Spec] = {}
        self._rows: list[Row] = []

        request = EngineRequest(config=config.engine, identity=pins.engine).model_dump(exclude_defaults=True)
        # Each engine has a record of its own, so that going back from one that failed to build costs nothing.
        self._engine = self._add("engine", [fingerprint(request)[:12]], request)
        if engine := self._engine.find(EngineResult):
            matrix.check_types(self._variants, engine.types)
        for name, model in matrix.models(config).items():
            self._add_model(name, model)
        content = [[spec.link.fingerprint for spec in self._jobs.values()], [row.model_dump() for row in self._rows]]
        shown = {key: getattr(config, key) for key in ("catalog", "devices", "gates")}
        written = config.model_dump(mode="json", exclude_unset=True)
        looks = [config.model_dump(include=set(shown)), pins.speeds]
        catalog = self._add("catalog", [], {"plan": fingerprint([content, looks])})
        if config.publish:
            self._add("release", [], {"config": fingerprint(written)}, engine=self._engine, catalog=catalog)
        self.manifest = Manifest(
            jobs=list(self._jobs.values()), rows=self._rows, pins=pins.models, config=written, lock=pins.lock, **shown
        )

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
        proven = {"engine": engine, "reference": reference}
        if not pin.is_gguf:
            proven["parity"] = self._add(
                "parity", [name], {"allow_mismatch": model.allow_mismatch}, weights=weights, **proven
            )
        corpora = {corpus: self._add_corpus(name, corpus, weights, proven) for corpus in self._corpora}

        shared = {
            "weights": weights,
            "outline": self._add("outline", [name], engine=engine, reference=reference),
            **proven,
        }
        self._add_row(name, None, {"file": reference, "outline": shared["outline"]}, shared, corpora)
        for variant in (variant for variant in self._variants if variant.model in (None, name)):
            text = {"corpus": corpora[variant.calibration]} if variant.calibration else {}
            made = self._add_variant(name, variant, text, weights, proven)
            self._add_row(name, variant, made, shared, corpora)

        calibrations = sorted({variant.calibration for variant in self._variants if variant.calibration})
        for corpus in evaluate.divergence if calibrations else ():
            others = {f"calibration_{index}": corpora[other] for index, other in enumerate(calibrations)}
            self._add("overlap", [name, corpus], corpus=corpora[corpus], **others)

    def _add_row(
        self,
        model: str,
        variant: Variant | None,
        made: dict[str, Link],
        shared: dict[str, Link],
        corpora: dict[str, Link],
    ) -> None:
        """The jobs that measure a file."""
        evaluate, key = self._config.evaluate, [model, variant.name if variant else paths.REFERENCE_NAME]
        proven = {role: shared[role] for role in ("engine", "reference", "parity") if role in shared}
        run = {"engine": self._engine, "file": made["file"]}
        if "reload" in made:
            run = {"weights": shared["weights"], "file": made["file"], "reload": made["reload"]}
        checked = run | {role: link for role, link in proven.items() if role == "parity"}

        def against(corpus: str) -> dict[str, Link]:
            scores = self._add("reference_scores", [model, corpus], corpus=corpora[corpus], **proven)
            return {"corpus": corpora[corpus], "reference_scores": scores}

        measured: dict[str, Any] = {"divergence": {}, "speed": None, **made}
        for corpus in evaluate.divergence:
            parents = against(corpus)
            measured["divergence"][corpus] = (
                self._add("divergence", [*key, corpus], **run, **parents) if variant else parents["reference_scores"]
            )

        def timed(step: str, name: str, settings: dict[str, Any], parents: dict[str, Link]) -> list[Link]:
            names = [f"{name}@{kind}" for kind in evaluate.gpu_types] or [name]
            return [self._add(step, [model, each], settings, **parents) for each in names]

        if evaluate.speed and "reload" in made:
            sizes = evaluate.speed.model_dump(include={"prompt", "generate", "depths", "repetitions"})
            source = {"weights": self._walkable(model, shared["weights"]), "reference": shared["reference"]}
            measured["speed"], *measured["other_speeds"] = timed("timing", key[1], sizes, run | source)
            before = timed("timing", paths.REFERENCE_NAME, sizes, source)
            measured["source_speed"], *measured["other_source_speeds"] = before
        elif evaluate.speed:
            settings = {name: value for name, value in evaluate.speed if value != [] or name == "depths"}
            measured["speed"], *measured["other_speeds"] = timed("speed", key[1], settings, checked)
        if (long := evaluate.long_context) and "reload" not in made:
            parents = run | against(long.built_name) | {"outline": shared["outline"]}
            measured["long_context"] = [
                self._add("long_context", [*key, cache], {"depths": long.depths}, **parents)
                for cache in dict.fromkeys(long.cache_types)
            ]
        if evaluate.chat:
            measured["chat"] = self._add(
                "chat", key, **checked | {role: shared[role] for role in ("weights", "engine")}
            )
        tasks = {name: self._add_task([*key, name], task, checked) for name, task in self._tasks.items()}
        self._rows.append(Row(model=model, variant=variant, parity=shared.get("parity"), tasks=tasks, **measured))

    def _add_task(self, key: list[str], task: Task, parents: dict[str, Link]) -> Link:
        pin, settings = self._pins.tasks[key[-1]], {"task": task.model_dump(exclude_defaults=True)}
        data = self._add("task_data", key[-1:], settings | pin.model_dump(include={"identity", "commits"}))
        step = "solve" if pin.executes else "task"
        taken = self._add(step, key, settings | {"generates": pin.generates}, data=data, **parents)
        return self._add("execute", key, solutions=taken) if pin.executes else taken

    def _add_variant(
        self, model: str, variant: Variant, text: dict[str, Link], weights: Link, proven: dict[str, Link]
    ) -> dict[str, Link]:
        """The jobs that make its file, by their names in a row."""
        key, calibration = [model, variant.name], [model, variant.calibration or ""]
        if variant.source:
            download = self._add("download", key, self._pins.existing[variant.name].model_dump())
            return {"file": self._add("existing", key, download=download, **proven)}
        if variant.method != STOCK:
            weights = self._walkable(model, weights)
        if variant.scheme:
            return self._add_checkpoint(key, variant, variant.scheme, text | {"weights": weights})
        made = {}
        if variant.method in FOLDED_METHODS:
            calibration[1] += f"@{variant.method}"  # no name in a config has an @
            made["statistics"] = self._add(
                "fold", calibration, {"method": variant.method}, weights=weights, **text, **proven
            )
            proven = proven | {"reference": made["statistics"]}
        if variant.target is None:
            imatrix = {"imatrix": self._add("imatrix", calibration, **text, **proven)} if text else {}
            recipe = variant.model_dump(include={"type", "raise_unreached"}, exclude_defaults=True)
            return {"file": self._add("stock", key, recipe, **imatrix, **proven), **made}
        if self._pins.models[model].is_gguf:  # its tensors must have the values of the unpacked model's
            proven = proven | {
                "reference": self._add("stock", [model, "@BF16"], {"type": "BF16", "grow": True}, **proven)
            }
        statistics = self._add("calibrate", calibration, **text, weights=weights, **proven)
        wanted = variant.model_dump(include={"target", "keep"}, exclude_defaults=True)
        if fit := variant.target.fit:
            wanted["devices"] = [asdict(d) for d in hardware.resolve(fit.gpu, hardware.table(self._config.devices))]
        budget = self._add("budget", key, {"keep": [], **wanted}, engine=self._engine, reference=proven["reference"])
        allocation = self._add("allocate", key, {"fold": variant.fold}, budget=budget, statistics=statistics)
        made = {"statistics": statistics, "allocation": allocation}
        return {"file": self._add("tuned", key, **made, **proven), **made}

    def _walkable(self, model: str, weights: Link) -> Link:
        """The job that gives the model as a transformers folder."""
        if not self._pins.models[model].is_gguf:
            return weights
        return self._add("unpack", [model], engine=self._engine, reference=self._jobs["convert", model].link)

    def _add_checkpoint(
        self, key: list[str], variant: Variant, scheme: Scheme, parents: dict[str, Link]
    ) -> dict[str, Link]:
        made = {}
        if scheme.method == "adaptive":  # variants that differ only in their budgets share this
            common = scheme.model_dump(exclude_defaults=True, exclude={"bpw", "size_bytes", "kld"})
            owner = [key[0], f"{variant.calibration}@{fingerprint(common)[:8]}"]
            made["statistics"] = self._add("sensitivity", owner, common, **parents)
            parents = parents | {"sensitivity": made["statistics"]}
        file = self._add("checkpoint", key, scheme.model_dump(exclude_defaults=True), **parents)
        return {"file": file, "reload": self._add("reload", key, file=file, weights=parents["weights"]), **made}

    def _add_corpus(self, model: str, name: str, weights: Link, proven: dict[str, Link]) -> Link:
        corpus, context = self._corpora[name], self._pins.models[model].shape.context
        asked, usual, where = corpus.length, DEFAULT_LENGTH, f"corpora.{name}"
        if (long := self._config.evaluate.long_context) and name == long.built_name:
            asked, usual, where = long.length, DEFAULT_LONG_LENGTH, "evaluate.long_context"
        length = asked or min(usual, context or usual)
        if context and length > context:
            raise QuantmillError(
                f"{where}.length: {length} tokens is more than the {context} of {model}'s context; lower it"
            )
        # Without its defaults a setting keeps its fingerprint when a later version adds a key.
        described = corpus.model_dump(exclude_defaults=True)
        if digest := self._pins.carried.get((model, name)):
            settings = {"corpus": described, "length": length, "carried": [self._config.carried, digest]}
            vocabulary = {"engine": self._engine} if self._pins.models[model].is_gguf else {}
            return self._add("corpus", [model, name], settings, weights=weights, **vocabulary)
        drawn = {"corpus": described, "commits": self._pins.commits[name], "contents": self._pins.contents[name]}
        documents = self._add("documents", [name], drawn)
        generates = any(source.builtin == "generated" for source in corpus.sources)
        generator = proven if generates or self._pins.models[model].is_gguf else {}
        settings = {"corpus": described, "length": length}
        return self._add("corpus", [model, name], settings, documents=documents, weights=weights, **generator)
