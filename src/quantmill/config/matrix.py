"""This module resolves the names in a config, and checks the rules that involve several keys."""

import itertools
import re
from collections.abc import Collection, Iterable

from quantmill import paths
from quantmill.config import builtin_corpora, hardware
from quantmill.config.accuracy import ASSISTANT_GATES, DEFAULT_LONG_LENGTH, DIVERGENCE_GATES, Draft, Task
from quantmill.config.corpora import Corpus
from quantmill.config.expansion import Variant, variants, variants_of
from quantmill.config.fields import check_name
from quantmill.config.gguf_types import with_recipes
from quantmill.config.models import Config, Model
from quantmill.errors import QuantmillError, suggestion

# The pinned engines offer these types. Any other engine is asked for its own.
PINNED_TYPES = [
    "Q4_0",
    "Q4_1",
    "MXFP4_MOE",
    "Q5_0",
    "Q5_1",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "IQ2_M",
    "IQ1_S",
    "IQ1_M",
    "TQ1_0",
    "TQ2_0",
    "Q2_K",
    "Q2_K_S",
    "IQ3_XXS",
    "IQ3_S",
    "IQ3_M",
    "Q3_K",
    "IQ3_XS",
    "Q3_K_S",
    "Q3_K_M",
    "Q3_K_L",
    "IQ4_NL",
    "IQ4_XS",
    "Q4_K",
    "Q4_K_S",
    "Q4_K_M",
    "Q5_K",
    "Q5_K_S",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
    "F16",
    "BF16",
    "F32",
]
MOST_ROWS, MOST_MEASUREMENTS, MOST_FIT_TABLES = 20_000, 200_000, 1000
_TYPE_SHAPE = re.compile(r"[A-Z]+\d+(_[A-Z0-9]+)*")


def corpora(config: Config) -> dict[str, Corpus]:
    """Return the config's corpora and the built-in ones, which a config may redefine."""
    return builtin_corpora.all_corpora() | config.corpora


def used_corpora(config: Config, wanted: Iterable[Variant] | None = None) -> dict[str, Corpus]:
    """Return the corpora that the measurements and these variants use. By default those are all the models'."""
    if wanted is None:
        wanted = itertools.chain(*variants_of(config).values())
    names = [name for variant in wanted for name in variant.corpora] + config.evaluate.divergence
    known = corpora(config)
    used = {name: known[name] for name in names}
    if long := config.evaluate.long_context:
        sizes = {"samples": long.samples, "length": long.length or DEFAULT_LONG_LENGTH, "score": "all"}
        used[long.built_name] = known[long.corpus].model_copy(update=sizes)
    return used


def tasks(config: Config) -> dict[str, Task]:
    named = [(task.alias or task.name, task) for task in config.evaluate.tasks]
    _check_distinct(((f"evaluate.tasks[{i}]", name) for i, (name, _) in enumerate(named)), "give one an `alias`")
    return dict(named)


def models(config: Config) -> dict[str, Model]:
    named = [(model.catalog_name, model) for model in config.models]
    _check_distinct(((f"models[{index}]", name) for index, (name, _) in enumerate(named)), "give one a `name`")
    return dict(named)


def check(config: Config) -> None:
    """Check the rules that involve several keys of a config."""
    known = corpora(config)
    _check_distinct(((f"corpora.{name}", name) for name in known), "rename one")
    if config.calibration:
        _check_choice("calibration", config.calibration, known, "a corpus")
    for index, name in enumerate(config.evaluate.divergence):
        _check_choice(f"evaluate.divergence[{index}]", name, known, "a corpus")
    if long := config.evaluate.long_context:
        _check_choice("evaluate.long_context.corpus", long.corpus, known, "a corpus")
    _check_gates(config)
    named = models(config)
    for key in ("share", "withhold") if config.publish else ():
        for index, name in enumerate(getattr(config.publish, key)):
            _check_choice(f"publish.{key}[{index}]", name, [*known, *tasks(config)], "a corpus or a task")
    _check_drafts(config, named)
    if config.evaluate.gpu_types and not config.evaluate.speed:
        raise QuantmillError("evaluate.gpu_types: no speed is measured; turn evaluate.speed on, or remove it")
    tasks(config)
    _check_devices(config)

    engine, expanded, by_model = config.engine, variants(config), variants_of(config)
    _check_size(config, sum(1 + len(own) for own in by_model.values()))
    pinned = engine.is_packaged
    check_types([v for v in expanded if pinned or not _TYPE_SHAPE.fullmatch(v.recipe or "")], PINNED_TYPES)
    for variant in expanded:
        key = variant.key
        for name in variant.corpora:
            _check_choice(f"{key}.calibration", name, known, "a corpus")
            if known[name].score == "replies":
                raise QuantmillError(
                    f"corpora.{name}.score: {variant.name} is calibrated on this corpus, but `replies` is for "
                    "evaluation; remove the key, or calibrate on another corpus"
                )
        if variant.model:
            _check_choice(f"{key}.model", variant.model, named, "one of the models")
        elif variant.source and len(named) > 1:
            raise QuantmillError(f"{key}: there are several models; say which it is of, as `model: {min(named)}`")
        elif variant.imatrix_file and len(named) > 1:
            raise QuantmillError(f"{key}.imatrix: a matrix is of one model; move the entry to that model's `variants`")
        try:
            check_name(variant.name)
        except ValueError as error:
            raise QuantmillError(f"{key}.name: {error}") from error
    for own in by_model.values():
        _check_distinct(
            [("the unquantized model", paths.REFERENCE_NAME), *((variant.key, variant.name) for variant in own)],
            "remove one, or set a `name` that differs, such as `my-{type}`",
        )


def _check_size(config: Config, rows: int) -> None:
    evaluate = config.evaluate
    caches = evaluate.long_context.cache_types if evaluate.long_context else []
    each = len([*evaluate.divergence, *evaluate.tasks, *evaluate.gpu_types, *evaluate.speculative, *caches])
    tables = len(config.catalog.gpus) * (len(config.catalog.contexts) or 1)
    limits = {
        "rows, one for each model and variant": (rows, MOST_ROWS),
        "measurements of its rows": (rows * each, MOST_MEASUREMENTS),
        "fit tables, one for each of catalog.gpus and catalog.contexts": (tables, MOST_FIT_TABLES),
    }
    for what, (found, limit) in limits.items():
        if found > limit:
            raise QuantmillError(f"the catalog would have {found} {what}, and the limit is {limit}; split the config")


def _check_gates(config: Config) -> None:
    """Refuse a gate whose measurement is turned off, because it would pass every variant."""
    measurements = dict.fromkeys(DIVERGENCE_GATES, "divergence") | {"max_task_drop": "tasks"}
    measurements |= dict.fromkeys(ASSISTANT_GATES, "assistant")
    for gate, measurement in measurements.items():
        if getattr(config.gates, gate) is not None and not getattr(config.evaluate, measurement):
            raise QuantmillError(f"gates.{gate}: nothing measures this; fill in evaluate.{measurement}, or remove it")
    config.gates.check_corpus(config.evaluate.divergence)


def drafted_for(config: Config, entry: Draft) -> list[str]:
    """Return the names of the models that an entry of `evaluate.speculative` applies to."""
    drafts = {other.draft for other in config.evaluate.speculative}
    return entry.models or [model.catalog_name for model in config.models if model.catalog_name not in drafts]


def _check_drafts(config: Config, named: Collection[str]) -> None:
    for index, entry in enumerate(config.evaluate.speculative):
        key = f"evaluate.speculative[{index}]"
        _check_choice(f"{key}.draft", entry.draft, [*named, "self"], "one of the models")
        for name in entry.models:
            _check_choice(f"{key}.models", name, named, "one of the models")
        if entry.draft == "self" and entry.variant:
            raise QuantmillError(f"{key}.variant: each file has its own prediction layers; remove the key")
        if not drafted_for(config, entry):
            raise QuantmillError(f"{key}: every model is a draft; add the one to speed up, or name it with `models`")


def _check_devices(config: Config) -> None:
    named = [(f"catalog.gpus[{index}]", names) for index, names in enumerate(config.catalog.gpus)]
    named += [(f"{v.key}.fit.gpu", v.target.fit.gpu) for v in variants(config) if v.target and v.target.fit]
    for key, names in named:
        try:
            hardware.resolve(names, hardware.table(config.devices))
        except QuantmillError as error:
            raise QuantmillError(f"{key}: {error}") from error


def check_types(wanted: Iterable[Variant], offered: Collection[str]) -> None:
    for variant in wanted:
        if variant.recipe:
            key = f"{variant.key}.{'match' if variant.target else 'type'}"
            _check_choice(key, variant.recipe, with_recipes(offered), "a GGUF type that this engine offers")


def _check_choice(key: str, value: str, choices: Collection[str], what: str) -> None:
    if value not in choices:
        raise QuantmillError(f'{key}: "{value}" is not {what}; {suggestion(value, choices)}')


def _check_distinct(named: Iterable[tuple[str, str]], fix: str) -> None:
    """Refuse two names that are the same apart from case, which some file systems ignore."""
    owners: dict[str, str] = {}
    for key, name in named:
        if name.casefold() in owners:
            raise QuantmillError(f'{key}: the name "{name}" is already taken by {owners[name.casefold()]}; {fix}')
        owners[name.casefold()] = key
