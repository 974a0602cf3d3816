"""This module says what a task's name stands for. Only `survey`, in a process of its own, imports lm-eval for that."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from quantmill import files
from quantmill.config.accuracy import Task
from quantmill.errors import QuantmillError
from quantmill.schema import fingerprint

CODE_METRIC = "pass@1"
HUMANEVAL, MBPP = "openai/openai_humaneval", "google-research-datasets/mbpp"
_CODE_DATASETS = {HUMANEVAL, MBPP, "evalplus/humanevalplus", "evalplus/mbppplus"}
_FILE_FORMATS = {"json", "csv", "parquet", "text", "arrow"}
_INDEX_VERSION = 4
HUB_FILE = re.compile(
    r"(?:hf:/|https://huggingface\.co)/datasets/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:(?:@|/resolve/)(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?/(?P<file>[^?]+)(?:\?.*)?"
)


class IndexEntry(NamedTuple):
    """An entry of the index describes a task, a group or a tag."""

    kind: str
    path: str | None
    members: Sequence[str] = ()
    datasets: Sequence[
        Sequence[str]
    ] = ()  # Each has a name, a subset and a revision, of which the last two may be empty.
    scored_splits: Sequence[str] = ()
    splits: Sequence[str] = ()
    code_files: Sequence[str] = ()  # Only a user's task has these.
    data_files: Sequence[str] = ()  # Of lm-eval's own tasks, these are only the files on the Hub.
    scored_files: Sequence[str] = ()  # These are the `data_files` of the scored split.
    templates: Sequence[str] = ()  # These read the items as they are in the file. A bare name is a column.
    tables: Sequence[tuple[str, str]] = ()  # Each is a split and its CSV file, which a user's task names.
    executes: bool = False
    generates: bool = False


@dataclass(frozen=True)
class Definition:
    entries: dict[str, IndexEntry]  # These are the name's own entry and all that it refers to.

    def all(self, field: str) -> list[str]:
        return sorted({value for entry in self.entries.values() for value in getattr(entry, field)})

    @property
    def datasets(self) -> list[tuple[str, ...]]:
        return sorted({tuple(dataset) for entry in self.entries.values() for dataset in entry.datasets})

    @property
    def hub_datasets(self) -> dict[str, str]:
        """Return the revision of each dataset that is read from the Hub. HumanEval's problems are installed."""
        names = {name: revision or "main" for name, _, revision in self.datasets}
        for found in filter(None, map(HUB_FILE.fullmatch, self.all("data_files"))):
            names[found["repo"]] = unquote(found["revision"] or "main")
        remote = names.keys() - _FILE_FORMATS - {HUMANEVAL}
        return {name: names[name] for name in sorted(remote) if not Path(name).exists()}

    @property
    def executes(self) -> bool:
        return any(entry.executes for entry in self.entries.values())

    @property
    def generates(self) -> bool:
        return any(entry.generates for entry in self.entries.values())

    @property
    def identity(self) -> str:
        return fingerprint([version("lm-eval"), sorted(files.digests([*map(Path, self.all("code_files"))]))])


def define(task: Task) -> Definition:
    own, broken = _surveyed(task.include) if task.include else ({}, [])
    known = _surveyed(None)[0] | own
    if broken and (task.name not in own or any(member not in known for member in own[task.name].members)):
        raise QuantmillError(broken[0])
    if task.name not in known:
        near = get_close_matches(task.name.lower(), known, n=1, cutoff=0.75)
        fix = f"did you mean {near[0]}?" if near else "`lm-eval ls tasks` lists them, and `include` adds your own"
        raise QuantmillError(f'"{task.name}" is not a task; {fix}')
    entries, waiting = {}, [task.name]
    while waiting:
        if (name := waiting.pop()) in known and name not in entries:
            entries[name] = known[name]
            waiting += known[name].members
    found = Definition(entries)
    if found.executes and not {name for name, *_ in found.datasets} <= _CODE_DATASETS:
        raise QuantmillError(f"{task.name} runs generated code outside the sandbox; use a HumanEval or MBPP task")
    return found


def builtin_folder() -> Path:
    return Path(str(getattr(find_spec("lm_eval"), "origin", None))).parent / "tasks"


def yaml_files(include: Path) -> list[Path]:
    if not include.exists():
        raise QuantmillError(f"{include} does not exist; name a task YAML, or a folder of them")
    return [path for path in files.walk(include) if path.suffix in (".yaml", ".yml")] if include.is_dir() else [include]


@cache
def _surveyed(include: str | None) -> tuple[dict[str, IndexEntry], list[str]]:
    """Return the entries, and what is wrong with the files that gave none. Both are cached, as reading is slow."""
    root = Path(include).expanduser().absolute() if include else builtin_folder()
    listed = yaml_files(root) if include else []
    key = [_INDEX_VERSION, version("lm-eval"), str(root), [str(path) for path in listed], files.digests(listed)]
    path = files.cache_dir() / "tasks" / f"{fingerprint(key)[:32]}.json"
    stored = None
    with suppress(OSError, ValueError):
        found = json.loads(path.read_bytes())
        if not found["broken"] and files.digests([*map(Path, found["read"])]) == list(found["read"].values()):
            stored = found
    if stored is None:
        with tempfile.TemporaryDirectory() as scratch:
            fresh = Path(scratch) / path.name
            command = [sys.executable, "-P", "-m", f"{__package__}.survey", str(fresh), *[str(root)] * bool(include)]
            if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
                raise QuantmillError(f"lm-eval cannot list tasks ({done.stderr.strip()[-300:]}); reinstall quantmill")
            stored = json.loads(fresh.read_bytes())
            with suppress(OSError, QuantmillError):  # The cache may be read-only or full, which costs only time.
                files.copy(fresh, path)
    return {name: IndexEntry(*fields) for name, fields in stored["entries"].items()}, stored["broken"]
