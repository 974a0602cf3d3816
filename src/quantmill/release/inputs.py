"""The local files that a config names, and the names under which a release speaks of them.

A file goes by what it is for, such as `inputs/chats.jsonl` for the text of the corpus `chats`. It keeps its own name
only if it is shared, if it is a program, or if the catalog has a row or a model of that name anyway.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from quantmill import files
from quantmill.config import expansion, matrix
from quantmill.config.accuracy import Task
from quantmill.config.engine import EngineSettings
from quantmill.config.models import Config
from quantmill.corpus import rows
from quantmill.plan import resolver
from quantmill.records.lock import Lock
from quantmill.release import audience


class Input(NamedTuple):
    path: str  # This is as the config has it.
    purpose: str
    stem: str | None = None  # The file is published under this name and its suffix. With None it keeps its own.
    is_shared: bool = False  # A path inside the run's directory is then published whole.


def _is_local(source: str) -> bool:
    return "://" not in source and not resolver.gguf_on_hub(source) and resolver.is_local(source)


def leaves_directory(path: str) -> bool:
    return path.startswith(("/", "~", "file://")) or ".." in Path(path).parts


def located(path: str) -> Path:
    return Path(path.removeprefix("file://")).expanduser().absolute()


def engines(config: Config, lock: Lock) -> list[EngineSettings]:
    """Return the config's engine, and the earlier ones that some of its models stay on."""
    held = (request.config for name, request in lock.held_engines.items() if name in matrix.models(config))
    return [config.engine, *held]


def of_weights_and_programs(config: Config, lock: Lock) -> Iterator[Input]:
    for name, model in matrix.models(config).items():
        if _is_local(model.source):
            yield Input(model.source, f"the weights of {name}", name if model.name or model.adapter else None)
        if model.adapter and _is_local(model.adapter):
            yield Input(model.adapter, f"the adapter of {name}", model.name and f"{name}-adapter")
    for own in expansion.variants_of(config).values():
        for variant in own:
            if variant.source and _is_local(variant.source):
                entries = config.variants if variant.owner is None else config.models[variant.owner].variants or []
                names_its_row = re.search(r"\{(type|target|bits)\}", entries[variant.entry].name or "{type}")
                yield Input(variant.source, f"the file of {variant.name}", None if names_its_row else variant.name)
    if config.vllm and config.vllm.path:
        yield Input(config.vllm.path, "an environment with vLLM")
    for engine in engines(config, lock):
        is_cloned_locally = engine.git and (engine.git.startswith("file://") or Path(engine.git).expanduser().exists())
        for path in filter(None, (engine.source, engine.path, is_cloned_locally and engine.git)):
            yield Input(str(path), "llama.cpp")
        if engine.converter:
            yield Input(engine.converter, "llama.cpp's converter")


def of_corpus(config: Config, name: str, private_datasets: Collection[str] = ()) -> Iterator[Input]:
    sources = matrix.corpora(config)[name].sources
    for number, source in enumerate(sources, 1):
        is_private = source.dataset and source.dataset.partition("@")[0] in private_datasets
        if source.path or is_private or (source.dataset and _is_local(source.dataset)):
            stem = f"{name}-{number}" if len(sources) > 1 else name
            yield Input(source.label, f"text of the corpus {name}, which is not shared", stem)


def local_paths(config: Config, lock: Lock) -> list[str]:
    """List every local file that a config's jobs may read."""
    found = [*of_weights_and_programs(config, lock), *_carried(config)]
    found += (each for name in config.corpora for each in of_corpus(config, name))
    found += (each for name, task in matrix.tasks(config).items() for each in _of_task(name, task))
    return [each.path for each in found]


def published_names(config: Config, lock: Lock, private_datasets: Collection[str]) -> dict[str, Input]:
    """Return each local path of a config as an input whose `path` is the one to publish."""
    found = [*of_weights_and_programs(config, lock), *_of_text(config, private_datasets), *_carried(config)]
    published: dict[str, Input] = {}
    for each in sorted(found, key=lambda each: each.is_shared):  # A file that any key hides is hidden.
        if each.path not in published:
            taken = {other.path for other in published.values()}
            published[each.path] = each._replace(path=_free_name(each, taken))
    return published


def _of_text(config: Config, private_datasets: Collection[str]) -> Iterator[Input]:
    carried, shared = audience.carried_corpora(config), audience.shared_tasks(config)
    for name in config.corpora:
        if name in carried:
            yield from (each._replace(stem=None, is_shared=True) for each in of_corpus(config, name))
        else:
            yield from of_corpus(config, name, private_datasets)
    for name, task in matrix.tasks(config).items():
        yield from (
            each._replace(stem=None, is_shared=True) if name in shared else each for each in _of_task(name, task)
        )


def _of_task(name: str, task: Task) -> Iterator[Input]:
    yield from (Input(path, f"items of the task {name}", f"{name}-{split}") for split, path in task.data.items())
    if task.include:
        yield Input(task.include, f"the YAML of the task {name}", name)


def _carried(config: Config) -> Iterator[Input]:
    """Yield the files of which a release has a copy, so that nobody is asked for them."""
    named = [("chat-template", model.chat_template) for model in config.models]
    if config.publish:
        named.append(("card", config.publish.card))
        yield from (Input(path, "a file of the publisher's") for path in config.publish.files)
    for variant in expansion.variants(config):
        named += [("imatrix", variant.imatrix_file), ("types", variant.tensor_types)]
    yield from (Input(path, f"a given {stem}", stem) for stem, path in named if path)


def _free_name(each: Input, taken: Collection[str]) -> str:
    is_bare = len(Path(each.path).parts) == 1
    if not (each.stem or leaves_directory(each.path)) and (each.is_shared or is_bare):
        return each.path
    place = located(each.path)
    own = place.resolve().name if Path(each.path).name in ("", "..") else place.name
    last = each.stem + _ending(place) if each.stem else own
    name, number = f"./inputs/{last}", 1
    while name in taken:
        number += 1
        name = f"./inputs/{number}/{last}"
    return name


def _ending(path: Path) -> str:
    """Return the end of a file's name that tells how it is read: its format, its compression and its shard's number."""
    if path.is_dir():
        return ""
    if gguf := re.search(r"(-\d{5}-of-\d{5})?\.gguf$", path.name):
        return gguf[0]
    kind = files.suffix(path)
    compression = "" if path.suffix.lower() == kind else path.suffix
    return (kind if kind in (*rows.SUFFIXES, ".txt", ".md", ".yaml", ".yml") else "") + compression
