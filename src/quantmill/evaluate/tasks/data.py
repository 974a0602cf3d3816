"""One job fetches the datasets behind a task into a folder, and later jobs read them only from there."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import datasets
import huggingface_hub.constants
import pyarrow

from quantmill.config.accuracy import Task
from quantmill.corpus import dataset
from quantmill.errors import QuantmillError, one_line
from quantmill.evaluate.tasks import local
from quantmill.evaluate.tasks.index import HUB_FILE, Definition
from quantmill.schema import fingerprint
from quantmill.system import hub


class Request(NamedTuple):
    """These are the arguments of `datasets.load_dataset` for one of lm-eval's tasks."""

    path: str
    name: str | None
    options: dict[str, Any]
    own_loader: Callable[[], Any] | None  # A task may bring Python that loads or makes its data.

    def place(self, folder: Path) -> Path:
        return folder / fingerprint([self.path, self.name, {k: repr(value) for k, value in self.options.items()}])[:16]


Loader = Callable[[Request], Any]


def fetching(task: Task, definition: Definition, commits: Mapping[str, str], folder: Path) -> Loader:
    places, read, scored = local.locations(task, definition), cache(local.read), definition.all("scored_splits")
    dataset.use_endpoint_alone()

    def from_files(path: str, name: str | None) -> Any:
        splits = {}
        for split in definition.all("splits"):
            location = places.get(split) or places[scored[0]]
            rows = read(location, local.lists_for(split, definition), tuple(definition.all("list_columns")))
            try:
                adapted = local.adapt(rows, path, name, several=len(definition.datasets) > 1)
                splits[split] = datasets.Dataset.from_list(adapted)
            except (pyarrow.ArrowException, OverflowError) as error:
                raise QuantmillError(f"{location}: a column mixes types ({one_line(error)}); correct it") from error
        return splits

    def from_hub(request: Request) -> Any:
        path, options = request.path, dict(request.options)
        revision = options.get("revision", "main")
        if request.own_loader and path in commits and hub.dataset_commit(path, revision) != commits[path]:
            raise QuantmillError(
                f"{task.name} loads the latest {path} with its own Python, and the lock file has an older commit; "
                "use `quantmill lock --update`, or name a local file with `data`"
            )
        options |= {"revision": commits[path]} if path in commits else {}
        options |= {"data_files": _pinned(options["data_files"], commits)} if "data_files" in options else {}
        try:
            return request.own_loader() if request.own_loader else datasets.load_dataset(path, request.name, **options)
        except ImportError:
            raise
        except Exception as error:  # Each file format and transport has exceptions of its own.
            fix = "check the network, and HF_TOKEN if it is gated, or name a local file with `data`"
            raise QuantmillError(f"cannot load the dataset {path} {dataset.explanation(error, fix, 'data')}") from error

    def load(request: Request) -> Any:
        if not (place := request.place(folder)).exists():
            found = from_files(request.path, request.name) if places else from_hub(request)
            (datasets.DatasetDict(found) if isinstance(found, dict) else found).save_to_disk(str(place))
        return datasets.load_from_disk(str(place))

    return load


def fetched(folder: Path) -> Loader:
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True

    def load(request: Request) -> Any:
        if not (place := request.place(folder)).exists():
            raise QuantmillError(f"{folder} lacks the dataset {request.path}; delete that folder and run again")
        return datasets.load_from_disk(str(place))

    return load


def _pinned(names: Any, commits: Mapping[str, str]) -> Any:
    """Return a task's `data_files` with the locked commit in each address on the Hub."""
    if isinstance(names, dict):
        return {split: _pinned(name, commits) for split, name in names.items()}
    if isinstance(names, list):
        return [_pinned(name, commits) for name in names]
    if not (found := HUB_FILE.fullmatch(str(names))) or found["repo"] not in commits:
        return names
    return f"hf://datasets/{found['repo']}@{commits[found['repo']]}/{unquote(found['file'])}"
