"""Resolving a config against its lock file, and checking its inputs, without fetching any weights."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from quantmill import files, paths
from quantmill.config import expansion, matrix
from quantmill.config.accuracy import Task
from quantmill.config.corpora import DEFAULT_LENGTH, CorpusSource
from quantmill.config.expansion import Variant
from quantmill.config.gguf_types import shard_names
from quantmill.config.metadata import AUTHOR_KEY, Value
from quantmill.config.models import Config, Model
from quantmill.config.variants import names_gguf
from quantmill.config.vllm import Vllm
from quantmill.corpus import carried, local
from quantmill.errors import QuantmillError, suggestion
from quantmill.evaluate.tasks import index as task_index
from quantmill.evaluate.tasks import local as task_files
from quantmill.formats import gguf_header
from quantmill.jobs.method import method_of
from quantmill.jobs.pins import Pins, TaskPin
from quantmill.methods import custom, existing
from quantmill.model import adapters, experts, file_selection, folder, provisional, revisions
from quantmill.plan import engine_pins, extras, kept_models
from quantmill.records import lock
from quantmill.records.catalog import Catalog
from quantmill.records.headers import Edits
from quantmill.records.lock import ADAPTER_CONFIG, GGUF_SHAPE, Lock, ModelPin
from quantmill.records.vllm import VLLM, Environment
from quantmill.runtimes.vllm import environment
from quantmill.schema import fingerprint
from quantmill.system import hub, hub_headers
from quantmill.system.machine import this_machine

_HUB_GGUF = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)/(?P<file>.+\.gguf)(?P<revision>@.+)?")
_SNIFF_CHARS = 4096
_Entry = TypeVar("_Entry")


def resolve(
    config: Config,
    lock_path: Path,
    *,
    update: bool = False,
    planning: bool = False,
    move: Collection[str] = (),
    cluster_gpus: bool = False,
) -> Pins:
    """Pin what the lock lacks, or with `update` everything afresh. Entries that the config does not use are kept.

    In `planning`, a model's config.json is enough. Then no dataset or engine is looked up, and the lock is left alone.
    The models in `move` go to the config's engine. `cluster_gpus` says that the jobs go to a cluster with GPUs.
    """
    stored = lock.read(lock_path)
    known, pins = Lock() if update else stored.model_copy(deep=True), Pins()
    models = matrix.models(config)
    for index, (name, model) in enumerate(models.items() if planning else ()):
        with _at(f"models[{index}]"):
            if pin := _provisional(model, known):
                pins.models[name] = pin
    sketch = bool(pins.models)
    pin_dataset = (lambda _repo, revision: revision) if sketch else partial(_pin_dataset, known=known)
    variants = expansion.variants_of(config)
    pins.variants = {name: [_pin_variant(variant) for variant in own] for name, own in variants.items()}
    used = {name: matrix.used_corpora(config, own) for name, own in pins.variants.items()}
    corpora = {name: corpus for own in used.values() for name, corpus in own.items()}
    with _at("carried"):
        pins.carried = carried.hashes(config.carried, models, corpora) if config.carried else {}
    for name, corpus in corpora.items():
        if all((model, name) in pins.carried for model in models if name in used[model]):
            continue
        commits, contents = pins.commits.setdefault(name, {}), pins.contents.setdefault(name, {})
        quotas = corpus.quotas()
        for index, source in enumerate(corpus.sources):
            with _at(f"corpora.{name}.sources[{index}]"):
                if source.dataset and not is_local(source.dataset):
                    commits[str(index)] = pin_dataset(*repo_and_revision(source.dataset, source.revision))
                elif not source.builtin:
                    contents[str(index)] = _hash_text(source, quotas[index] * (corpus.length or DEFAULT_LENGTH))
    for index, (name, task) in enumerate(matrix.tasks(config).items()):
        with _at(f"evaluate.tasks[{index}]"):
            pins.tasks[name] = _pin_task(task, pin_dataset, may_execute=config.evaluate.execute_code)
    for index, (name, model) in enumerate(models.items()):
        with _at(f"models[{index}]"):
            pin = pins.models.get(name) or _pin_model(model, known)
            if pin.is_adapter and not model.adapter:
                pins.adapters[name], pin = pin, _pin_base(pin, known, publishes=bool(config.publish))
            elif model.adapter and not pin.provisional:
                pins.adapters[name] = _pin_adapter(model.adapter, pin, known)
            pins.models[name] = pin
        for variant in variants[name]:
            with _at(f"{variant.key}, for {name}"):
                method_of(variant).check_model(variant, pins.models[name])
                if variant.pruning:
                    experts.of_variant(pins.models[name], variant.pruning)
        pins.variants[name] = [_pin_sources(variant, name, pins, known) for variant in pins.variants[name]]
    pins.models = {name: pins.models[name] for name in models}
    pins.engine = (
        (engine_pins.locked(config.engine, known) or "") if sketch else engine_pins.pin(config.engine, known, stored)
    )
    pins.vllm = _pin_vllm(config.vllm, known) if config.vllm else None
    for index, name in enumerate(config.catalog.speeds):
        with _at(f"catalog.speeds[{index}]"):
            pins.speeds.append(_hash_catalog(Path(name).expanduser()))
    if config.publish:
        with _at("publish"):
            pins.extras = extras.hashes(config.publish)

    if unknown := next((name for name in move if name not in models), None):
        raise QuantmillError(f'--move: "{unknown}" is not the name of a model; {suggestion(unknown, models)}')
    last, wanted = kept_models.last_plan(), engine_pins.request(config.engine, pins.engine, known)
    held = kept_models.engines(models, wanted, stored.held_engines | dict.fromkeys(move, wanted), last)
    author: dict[str, Value] = {AUTHOR_KEY: config.publish.owner} if config.publish else {}
    for index, (name, model) in enumerate(models.items()):
        adapter = pins.adapters.get(name)  # Its tokenizer may replace the base's, whose changes then say nothing.
        with _at(f"models[{index}]"):
            kept = None if adapter else kept_models.source(name, pins.models[name], stored.kept_sources.get(name))
        with _at(f"models[{index}].chat_template"):
            template = model.chat_template and revisions.read_template(Path(model.chat_template).expanduser())
        pin = (kept.revised or kept).pin if kept and kept.pin.commit else pins.models[name]
        metadata = author | model.metadata
        pins.edits[name] = Edits(metadata=metadata, template=template, kept=kept, source=pin, adapter=adapter)

    fits_gpus = this_machine().gpu_room_bytes > max(pin.weight_bytes for pin in pins.models.values())
    merged = Lock(
        models=stored.models | known.models,
        datasets=stored.datasets | known.datasets,
        engines=stored.engines | known.engines,
        releases=stored.releases | known.releases,
        text_budget=config.text_budget or stored.text_budget or ("gpu" if cluster_gpus or fits_gpus else "cpu"),
        held_engines=_others(stored.held_engines, models) | held,
        kept_sources=_others(stored.kept_sources, models) | {name: e.kept for name, e in pins.edits.items() if e.kept},
    )
    if merged != stored and not sketch:
        added = {"format_version": lock.FORMAT_VERSION, "text_budget": merged.text_budget}
        has_same_pins = merged == stored.model_copy(update=added)
        with suppress(QuantmillError) if has_same_pins else nullcontext():  # A lock of an earlier format still serves.
            lock.write(lock_path, merged)
    pins.lock = _used(merged, pins, config)
    pins.models |= {name: kept.pin for name, kept in pins.lock.kept_sources.items() if kept.pin.commit}
    return pins


def _pin_variant(variant: Variant) -> Variant:
    with _at(variant.key):
        return variant.maker.read_files(variant)


def _pin_sources(variant: Variant, name: str, pins: Pins, known: Lock) -> Variant:
    """Pin the files of other people that a variant of this model names, and return it with what they show."""
    if source := variant.source:
        with _at(f"{variant.key}.source"):
            pins.existing[source] = _pin_gguf(source, None, known) if names_gguf(source) else _pin_folder(source, known)
            return existing.pinned(variant, pins.existing[source], name, pins.models[name])
    if (source := variant.tensor_types) and names_gguf(source):
        with _at(f"{variant.key}.tensor_types"):
            if gguf_on_hub(source):
                pin = pins.existing[source] = _pin_gguf(source, None, known)
                shards = [hub_headers.start_of(pin, shard, gguf_header.is_decided) for shard in sorted(pin.files)]
            else:
                shards = [Path(shard).expanduser() for shard in _local_shards(source)]
            return custom.with_types_of(variant, shards, pins.models[name])
    return variant


def _pin_folder(source: str, known: Lock) -> ModelPin:
    if is_local(source):
        known.models[source] = file_selection.pin_local(source, is_variant=True)
        return known.models[source]
    repo, revision = repo_and_revision(source, None)
    if (key := f"{repo}@{revision}") not in known.models:
        known.models[key] = file_selection.pin_hub(repo, revision, is_variant=True)
    return known.models[key]


def _others(entries: dict[str, _Entry], models: Collection[str]) -> dict[str, _Entry]:
    return {name: entry for name, entry in entries.items() if name not in models}


def _used(whole: Lock, pins: Pins, config: Config) -> Lock:
    models = [*pins.models.values(), *pins.adapters.values(), *pins.existing.values()]
    commits = [*pins.commits.values(), *(task.commits for task in pins.tasks.values())]
    engines = [engine_pins.key(config.engine), *[VLLM] * bool(pins.vllm and not pins.vllm.path)]
    return Lock(
        models={key: pin for key, pin in whole.models.items() if pin in models},
        datasets={key: at for key, at in whole.datasets.items() if any(at in some.values() for some in commits)},
        engines={key: at for key, at in whole.engines.items() if key in engines},
        releases={key: found for key, found in whole.releases.items() if key in engines},
        text_budget=whole.text_budget,
        held_engines={name: engine for name, engine in whole.held_engines.items() if name in pins.models},
        kept_sources={name: kept for name, kept in whole.kept_sources.items() if name in pins.models},
    )


@contextmanager
def _at(key: str) -> Iterator[None]:
    try:
        yield
    except (QuantmillError, OSError) as error:
        raise QuantmillError(f"{key}: {error}") from error


def is_local(source: str) -> bool:
    if "://" in source:
        raise QuantmillError(f"{source} is a URL; give the Hub id, such as org/name")
    return source.startswith((".", "/", "~")) or source.partition("@")[0].count("/") > 1 or Path(source).exists()


def repo_and_revision(source: str, revision: str | None) -> tuple[str, str]:
    repo, _, inline = source.partition("@")
    if inline and revision:
        raise QuantmillError(f"{source} already names a revision; remove `revision`")
    return repo, inline or revision or "main"


def _provisional(model: Model, known: Lock) -> ModelPin | None:
    if path := provisional.lone_config(model.source):
        return provisional.pin(model.source, folder.read_json(path))
    if not model.config or Path(model.source).expanduser().exists():
        return None
    locked = "@".join(repo_and_revision(model.source, model.revision)) in known.models
    return None if locked else provisional.pin(model.source, model.config)


def _pin_model(model: Model, known: Lock) -> ModelPin:
    if gguf_on_hub(model.source) or (model.source.endswith(".gguf") and not Path(model.source).is_dir()):
        return _pin_gguf(model.source, model.revision, known)
    if model.source.endswith(".json") and provisional.lone_config(model.source):
        raise QuantmillError(f"{model.source} is enough for `quantmill plan` only; name the model's folder or Hub id")
    if is_local(model.source):
        if model.revision:
            raise QuantmillError(f"{model.source} is a local folder, which has no revisions; remove `revision`")
        is_adapter = file_selection.is_adapter([path.name for path in Path(model.source).expanduser().glob("*")])
        known.models[model.source] = (file_selection.pin_local_adapter if is_adapter else file_selection.pin_local)(
            model.source
        )
        return known.models[model.source]
    repo, revision = repo_and_revision(model.source, model.revision)
    if (key := f"{repo}@{revision}") not in known.models:
        known.models[key] = file_selection.pin_hub(repo, revision)
    return known.models[key]


def _pin_adapter(source: str, base: ModelPin, known: Lock) -> ModelPin:
    if base.is_gguf or base.is_adapter:
        what = "a GGUF" if base.is_gguf else "an adapter itself"
        raise QuantmillError(f"{base.source} is {what}; name the base of {source} in the transformers format")
    if is_local(source):
        known.models[source] = pin = file_selection.pin_local_adapter(source)
    elif not (pin := _pin_model(Model.model_validate({"source": source}), known)).is_adapter:
        raise QuantmillError(f"adapter: {source} is a whole model; name it as `source`, with no `adapter`")
    adapters.read_settings(pin.source, folder.locate(pin, [ADAPTER_CONFIG]))
    return pin


def _pin_base(adapter: ModelPin, known: Lock, *, publishes: bool) -> ModelPin:
    """Pin the model that an adapter names. A folder must be in the config if others chose it or will reproduce it."""
    settings = adapters.read_settings(adapter.source, folder.locate(adapter, [ADAPTER_CONFIG]))
    fix = f"To name its base yourself, write `{{source: BASE, adapter: {adapter.source}}}`"
    if not (base := settings.base_model_name_or_path):
        raise QuantmillError(f"{adapter.source} is an adapter that names no base. {fix}")
    try:
        if is_local(base) and (adapter.commit or publishes):
            raise QuantmillError("that is a local path, which the config has to name")
        revision = None if is_local(base) else settings.revision
        pin = _pin_model(Model.model_validate({"source": base, "revision": revision}), known)
        if pin.is_adapter or pin.is_gguf:
            raise QuantmillError("that is not a model in the transformers format")
    except QuantmillError as error:
        raise QuantmillError(f"{adapter.source} is an adapter of {base}: {error}. {fix}") from error
    return pin


def base_of(adapter: str) -> ModelPin:
    """Pin the base of the adapter at this source, without a lock file."""
    return _pin_base(_pin_model(Model.model_validate({"source": adapter}), Lock()), Lock(), publishes=False)


def gguf_on_hub(source: str) -> re.Match[str] | None:
    return None if Path(source.partition("/")[0]).exists() else _HUB_GGUF.fullmatch(source)


def _pin_gguf(source: str, revision: str | None, known: Lock) -> ModelPin:
    """With all its shards."""
    if named := gguf_on_hub(source):
        return _pin_hub_gguf(named["repo"] + (named["revision"] or ""), named["file"], revision, known)
    if revision:
        raise QuantmillError(f"{source} is a local file, which has no revisions; remove `revision`")
    shards = _local_shards(source)
    hashed = {name: file for shard in shards for name, file in file_selection.pin_local(shard).files.items()}
    known.models[source] = ModelPin(source=source, commit=None, files=hashed, shape=GGUF_SHAPE)
    return known.models[source]


def _local_shards(source: str) -> list[str]:
    shards = [str(Path(source).with_name(name)) for name in shard_names(Path(source).name)]
    if lost := next((shard for shard in shards if not Path(shard).expanduser().is_file()), None):
        raise QuantmillError(f"{lost} does not exist; relative paths start from {Path.cwd()}")
    return shards


def _pin_hub_gguf(source: str, name: str, revision: str | None, known: Lock) -> ModelPin:
    repo, revision = repo_and_revision(source, revision)
    if (key := f"{repo}/{name}@{revision}") not in known.models:
        commit, listing = hub.gguf_listing(repo, revision)
        if lost := next((shard for shard in shard_names(name) if shard not in listing), None):
            fix = suggestion(lost, listing) if listing else "it holds no GGUF, so name the repository alone"
            raise QuantmillError(f"{repo} has no {lost}; {fix}")
        shards = {shard: listing[shard] for shard in shard_names(name)}
        known.models[key] = ModelPin(source=repo, commit=commit, files=shards, shape=GGUF_SHAPE)
    return known.models[key]


def _pin_task(task: Task, pin_dataset: Callable[[str, str], str], *, may_execute: bool) -> TaskPin:
    definition = task_index.define(task)
    if definition.executes and not may_execute:
        raise QuantmillError(
            f"{task.name} is scored by running code that the model wrote; to allow that, in a sandbox, "
            "set `evaluate.execute_code: true`"
        )
    if definition.executes and task.metric not in (None, task_index.CODE_METRIC):
        raise QuantmillError(f"metric: {task.name} reports only {task_index.CODE_METRIC}; remove it")
    try:
        remote = {} if task.data else definition.hub_datasets
        commits = {repo: pin_dataset(repo, revision) for repo, revision in remote.items()}
    except QuantmillError as error:
        raise QuantmillError(f"{error}. Without the Hub, name a local file with `data`") from error
    task_files.check_items(task, definition)
    identity = fingerprint([definition.identity, files.digests(task_files.files_of(task, definition))])
    return TaskPin(identity=identity, commits=commits, executes=definition.executes, generates=definition.generates)


def _pin_dataset(repo: str, revision: str, known: Lock) -> str:
    if (key := f"{repo}@{revision}") not in known.datasets:
        known.datasets[key] = hub.dataset_commit(repo, revision)
    return known.datasets[key]


def _hash_text(source: CorpusSource, needed_tokens: int) -> str:
    """Hash a local source. Its first document is read, so that a wrong format is found before any download."""
    found = local.paths_of(source.label)
    shortage = f"Its windows need {needed_tokens} tokens, and it has 0"
    try:
        empty = source.path and not any("messages" in d or d["text"].strip() for d in local.read(source, _SNIFF_CHARS))
    except files.BinaryFileError as error:
        raise QuantmillError(f"{error}. {shortage}") from error
    if empty:
        raise QuantmillError(
            f"{source.path} holds no text of at least {source.min_chars} characters; add some. {shortage}"
        )
    return fingerprint([[path.name for path in found], files.digests(found)])


def _hash_catalog(path: Path) -> str:
    if path.resolve() == Path(paths.CATALOG_JSON).resolve():
        raise QuantmillError(f"{path} is written by this run; name a copy of it")
    Catalog.load(path)
    return files.sha256(path)


def _pin_vllm(wanted: Vllm, known: Lock) -> Environment:
    """A project stays on the release that it first installed, unless its config names another."""
    with _at("vllm.path" if wanted.path else "vllm"):
        if wanted.path:
            found = environment.named(wanted.path)
        else:
            known.engines[VLLM] = wanted.version or known.engines.get(VLLM, environment.RELEASE)
            found = environment.official(known.engines[VLLM])
    return found.model_copy(update={"options": wanted.options})
