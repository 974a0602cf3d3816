"""From a config and its pins to the jobs of the DAG."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantmill import hardware, paths
from quantmill.config import matrix
from quantmill.config.accuracy import DEFAULT_LONG_LENGTH, Task
from quantmill.config.expansion import Scheme, Variant, variants
from quantmill.config.models import DEFAULT_LENGTH, Config, Model
from quantmill.config.variants import FOLDED_METHODS, STOCK
from quantmill.errors import QuantmillError
from quantmill.pinning import Pins
from quantmill.records.jobs import Link, Manifest, Row, Spec
from quantmill.records.results import EngineRequest, EngineResult
from quantmill.schema import fingerprint

# Raise a step's version when the same settings would now give another result: Snakemake does not notice edits to code.
STEP_VERSIONS = dict.fromkeys(paths.STEP_KEYS, 1) | {"catalog": 3}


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
        self._results = [spec.link for spec in self._jobs.values()]
        content = [[link.fingerprint for link in self._results], [row.model_dump() for row in self._rows]]
        shown = [config.model_dump(include={"catalog", "devices", "gates"}), pins.speeds]
        self.catalog = self._add("catalog", [], {"plan": fingerprint([content, shown])})

    def manifest(self) -> Manifest:
        shown = {key: getattr(self._config, key) for key in ("catalog", "devices", "gates")}
        return Manifest(jobs=list(self._jobs.values()), rows=self._rows, pins=self._pins.models, **shown)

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
        for variant in self._variants:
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
        if evaluate.speed and "reload" in made:
            sizes = evaluate.speed.model_dump(include={"prompt", "generate", "depths", "repetitions"})
            source = {"weights": self._walkable(model, shared["weights"]), "reference": shared["reference"]}
            measured["speed"] = self._add("timing", key, sizes, **run | source)
            measured["source_speed"] = self._add("timing", [model, paths.REFERENCE_NAME], sizes, **source)
        elif evaluate.speed:
            settings = {name: value for name, value in evaluate.speed if value != [] or name == "depths"}
            measured["speed"] = self._add("speed", key, settings, **checked)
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
            return {"file": self._add("stock", key, {"type": variant.type}, **imatrix, **proven), **made}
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
        is_gguf = self._pins.models[model].is_gguf
        return self._add("unpack", [model], engine=self._engine, weights=weights) if is_gguf else weights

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
        drawn = {"corpus": described, "commits": self._pins.commits[name], "contents": self._pins.contents[name]}
        documents = self._add("documents", [name], drawn)
        generates = any(source.builtin == "generated" for source in corpus.sources)
        generator = proven if generates or self._pins.models[model].is_gguf else {}
        settings = {"corpus": described, "length": length}
        return self._add("corpus", [model, name], settings, documents=documents, weights=weights, **generator)
