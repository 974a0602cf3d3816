"""A plan and its records, exported without local paths or private text. The file has the plan, then a line a job."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from quantmill import files, paths
from quantmill.config import matrix
from quantmill.config.gguf_types import shard_names
from quantmill.config.models import Config
from quantmill.errors import QuantmillError
from quantmill.records import stored_json
from quantmill.records.jobs import Manifest, Record, Spec
from quantmill.records.lock import Lock
from quantmill.records.release import CORPORA, SPEEDS
from quantmill.release import audience, inputs

_UNFINISHED = "null"  # This is the line of a job that failed, or that waits for one.
# A relative path may be any word, so it is known by the key that it stands under.
_PATH_KEYS = {"path", "dataset", "source", "adapter", "include", "data", "imatrix", "tensor_types", "chat_template"}
_PATH_KEYS |= {"converter", "git", "card", "files", "speeds", "carried"}
_READING_STEPS = ("documents", "corpus", "task_data")  # Their warnings may quote what they read.


class Portable:
    """This gives each local path its published name, and renews the fingerprints that cover it."""

    def __init__(self, config: Config, lock: Lock, private_datasets: Collection[str]) -> None:
        self.inputs = inputs.published_names(config, lock, private_datasets)
        self.speeds = {path: f"{SPEEDS}/{number}/catalog.json" for number, path in enumerate(config.catalog.speeds, 1)}
        self._names = {path: each.path for path, each in self.inputs.items()} | self.speeds
        self._names |= {config.carried: CORPORA} if config.carried else {}
        self._private_datasets, self._fingerprints = private_datasets, dict[str, str]()
        self._unshared = {
            "corpus": matrix.corpora(config).keys() - audience.carried_corpora(config),
            "task": {name for name, task in matrix.tasks(config).items() if task.include or task.data}
            - set(audience.shared_tasks(config)),
        }
        # These are also replaced inside longer texts.
        self._parts = {str(inputs.located(path)): name for path, name in self._names.items()}
        self._parts |= {path: name for path, name in self._names.items() if inputs.leaves_directory(path)}
        self._parts[f"{Path.cwd()}/"] = ""
        for address in filter(None, (engine.git for engine in inputs.engines(config, lock))):
            if (bare := re.sub(r"(?<=://)[^/@]*@", "", address)) != address:
                self._parts[address] = bare  # The address may hold a password.
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._parts, key=len, reverse=True))))

    def name(self, path: str) -> str:
        return self._names.get(path) or self._pattern.sub(lambda found: self._parts[found[0]], path)

    def __call__(self, value: Any, key: str = "") -> Any:
        """Return JSON data, which stands under this key, as it is published."""
        if isinstance(value, list):
            return [self(item, key if isinstance(item, str) else "") for item in value]
        if isinstance(value, dict):
            return self._mapping(value, key)
        if not isinstance(value, str):
            return value
        if key in _PATH_KEYS:
            return self.name(value)
        return self._fingerprints.get(value) or self._pattern.sub(lambda found: self._parts[found[0]], value)

    def _mapping(self, value: dict[str, Any], key: str) -> dict[str, Any]:
        if key in ("datasets", "commits"):
            return {name: at for name, at in value.items() if name.partition("@")[0] not in self._private_datasets}
        if key == "models":  # The lock has a local model under its path.
            return {self.name(path): self(pin) for path, pin in value.items()}
        if key == "engines":
            parts = ((*name.rpartition("@"), commit) for name, commit in value.items())
            return {self.name(address) + at + ref: commit for address, at, ref, commit in parts}
        found = {name: self(item, key if key == "data" else name) for name, item in value.items()}
        if str(value.get("source")).endswith(".gguf") and isinstance(value.get("files"), dict):
            shards = dict(zip(*(shard_names(Path(pin["source"]).name) for pin in (value, found)), strict=True))
            found["files"] = {shards.get(name, name): file for name, file in found["files"].items()}
        return found

    def _without_quotes(self, spec: Spec, result: dict[str, Any]) -> dict[str, Any]:
        """Replace the warnings of a job that reads text which is not shared."""
        if spec.step not in _READING_STEPS or not result.get("warnings"):
            return result
        kind = "task" if "task" in spec.key else "corpus"
        name = spec.key[kind].partition("@")[0]
        if name not in self._unshared[kind]:
            return result
        return result | {"warnings": [f"the {kind} {name} gave warnings, which are left out as they may quote it"]}

    def export(self, manifest: Manifest, path: Path) -> Manifest:
        jobs, results = [], []
        for spec in (spec for spec in manifest.jobs if spec.key):  # The catalog and the release have no wildcards.
            jobs.append(Spec.model_validate(self(spec.model_dump())))
            self._fingerprints[spec.link.fingerprint] = jobs[-1].link.fingerprint
            if (result := spec.link.find(spec.kind.result)) is None:
                results.append(_UNFINISHED)
                continue
            shown = self(self._without_quotes(spec, result.model_dump(mode="json")))
            record = Record(fingerprint=jobs[-1].link.fingerprint, result=shown)
            results.append(record.model_dump_json(include={"format_version", "fingerprint", "result"}))
        rest = Manifest.model_validate(self(manifest.model_dump(mode="json", exclude={"jobs"})) | {"jobs": []})
        exported = rest.model_copy(update={"jobs": jobs})
        files.write_text(path, "".join(f"{line}\n" for line in [exported.model_dump_json(), *results]))
        return exported


def read_plan(path: Path) -> Manifest:
    with files.open_text(path) as file:
        return stored_json.parse(Manifest, file.readline(), path, "fetch it again")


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
