"""This module exports a plan and its records without local paths. The file has the plan, then a line for each job."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantmill import files, paths
from quantmill.config import expansion, matrix
from quantmill.config.models import Config, Engine
from quantmill.errors import QuantmillError
from quantmill.plan import pinning
from quantmill.records.jobs import Manifest, Record, Spec
from quantmill.records.lock import Lock
from quantmill.records.release import CORPORA, SPEEDS

_UNFINISHED = "null"  # This is the line of a job that failed, or that waits for one.


def _is_local(source: str) -> bool:
    return "://" not in source and not pinning.gguf_on_hub(source) and pinning.is_local(source)


def _of_corpora(config: Config, names: list[str]) -> Iterator[str]:
    for source in (source for name in names for source in matrix.corpora(config)[name].sources):
        if source.path or (source.dataset and _is_local(source.dataset)):
            yield source.label


def engines(config: Config, lock: Lock) -> list[Engine]:
    """Return the config's engine, and the earlier ones that some of its models stay on."""
    held = (request.config for name, request in lock.held_engines.items() if name in matrix.models(config))
    return [config.engine, *held]


def local_inputs(config: Config, lock: Lock, corpora: list[str]) -> list[str]:
    """List the local models, engines and text that a config names. Of its corpora, only the given ones count."""
    sources = [variant.source for own in expansion.variants_of(config).values() for variant in own]
    sources += [model.adapter for model in config.models]
    named = [name for name in (*(model.source for model in config.models), *sources) if name and _is_local(name)]
    named += [config.vllm.path] if config.vllm and config.vllm.path else []
    for engine in engines(config, lock):
        named += filter(None, (engine.source, engine.path, engine.converter))
        if engine.git and (engine.git.startswith("file://") or Path(engine.git).expanduser().exists()):
            named.append(engine.git)
    return list(dict.fromkeys([*named, *_of_corpora(config, corpora)]))


def local_paths(config: Config, lock: Lock) -> list[str]:
    """List every local file that a config's jobs may read."""
    named = [path for task in config.evaluate.tasks for path in (*task.data.values(), task.include)]
    named += [path for variant in expansion.variants(config) for path in (variant.imatrix_file, variant.tensor_types)]
    named += [model.chat_template for model in config.models]
    named += [config.publish.card, *config.publish.files] if config.publish else []
    return list(dict.fromkeys([*local_inputs(config, lock, list(config.corpora)), *filter(None, named)]))


def leaves_directory(path: str) -> bool:
    return path.startswith(("/", "~", "file://")) or ".." in Path(path).parts


def located(path: str) -> Path:
    return Path(path.removeprefix("file://")).expanduser().absolute()


class Portable:
    """This renames each path that leaves the run's directory to inputs/NAME, and the fingerprints that cover it."""

    def __init__(self, config: Config, lock: Lock) -> None:
        self.names: dict[str, str] = {}
        for path in local_paths(config, lock):
            if leaves_directory(path):
                last = located(path).resolve().name if Path(path).name in ("", "..") else Path(path).name
                taken = sum(Path(name).name == last for name in self.names.values())
                self.names[path] = f"./inputs/{f'{taken + 1}/' * bool(taken)}{last}"
        self.speeds = {
            path: f"{SPEEDS}/{index + 1}/{Path(path).name}" for index, path in enumerate(config.catalog.speeds)
        }
        self._whole = self.names | self.speeds | ({config.carried: CORPORA} if config.carried else {})
        self._parts = {str(located(path)): name for path, name in self._whole.items()} | self.names
        self._parts[f"{Path.cwd()}/"] = ""
        for address in filter(None, (engine.git for engine in engines(config, lock))):
            if (bare := re.sub(r"(?<=://)[^/@]*@", "", address)) != address:
                self._parts[address] = bare  # The address may hold a password.
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._parts, key=len, reverse=True))))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._whole.get(value) or self._pattern.sub(lambda found: self._parts[found[0]], value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value

    def export(self, manifest: Manifest, path: Path) -> Manifest:
        jobs, results = [], []
        for spec in (spec for spec in manifest.jobs if spec.key):  # The catalog and the release have no wildcards.
            jobs.append(Spec.model_validate(self(spec.model_dump())))
            self._whole[spec.link.fingerprint] = jobs[-1].link.fingerprint
            if (result := spec.link.find(spec.kind.result)) is None:
                results.append(_UNFINISHED)
                continue
            record = Record(fingerprint=jobs[-1].link.fingerprint, result=self(result.model_dump(mode="json")))
            results.append(record.model_dump_json(include={"format_version", "fingerprint", "result"}))
        rest = Manifest.model_validate(self(manifest.model_dump(mode="json", exclude={"jobs"})) | {"jobs": []})
        exported = rest.model_copy(update={"jobs": jobs})
        files.write_text(path, "".join(f"{line}\n" for line in [exported.model_dump_json(), *results]))
        return exported


def read_plan(path: Path) -> Manifest:
    with files.open_text(path) as file:
        line = file.readline()
    try:
        return Manifest.model_validate_json(line)
    except ValueError as error:
        raise QuantmillError(f"{path} is damaged or from a newer quantmill; fetch it again, or upgrade") from error


def unpack(path: Path) -> Manifest:
    """Write the records of an exported plan under the current directory, and return the plan."""
    manifest = read_plan(path)
    with files.open_text(path) as file:
        file.readline()
        for spec, line in zip(manifest.jobs, file, strict=True):
            if not Path(spec.link.record).resolve().is_relative_to(Path(paths.RESULTS).resolve()):
                raise QuantmillError(f"{path} names a record outside {paths.RESULTS}/; do not use this catalog")
            if line.strip() != _UNFINISHED:
                files.write_text(Path(spec.link.record), line)
    return manifest
