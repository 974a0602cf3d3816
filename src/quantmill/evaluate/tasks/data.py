"""One job fetches the datasets behind a task into a folder, and later jobs read them only from there."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import datasets
import huggingface_hub.constants
import pyarrow

from quantmill.config.accuracy import Task
from quantmill.corpus import dataset
from quantmill.errors import QuantmillError, one_line
from quantmill.evaluate.tasks import cells, local, task_objects
from quantmill.evaluate.tasks.index import HUB_FILE, Definition
from quantmill.evaluate.tasks.task_objects import DatasetRequest, Loader
from quantmill.system import hub


def fetching(task: Task, definition: Definition, commits: Mapping[str, str], folder: Path) -> Loader:
    dataset.use_endpoint_alone()
    _work_quietly()
    places = local.locations(task, definition) or local.own_tables(definition)
    items = _local_items(task, definition, places) if places else {}

    def from_files(path: str, name: str | None) -> Any:
        splits = {}
        for split, rows in items.items():
            try:
                adapted = local.adapt(rows, path, name, several=len(definition.datasets) > 1)
                splits[split] = _dataset(adapted)
            except (pyarrow.ArrowException, OverflowError) as error:
                raise QuantmillError(
                    f"{', '.join(dict.fromkeys(places.values()))}: a column mixes types ({one_line(error)}); correct it"
                ) from error
        return splits

    def from_hub(request: DatasetRequest) -> Any:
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

    def load(request: DatasetRequest) -> Any:
        if not (place := request.place(folder)).exists():
            found = from_files(request.path, request.name) if places else from_hub(request)
            (datasets.DatasetDict(found) if isinstance(found, dict) else found).save_to_disk(str(place))
        return datasets.load_from_disk(str(place))

    return load


def _local_items(task: Task, definition: Definition, places: Mapping[str, str]) -> dict[str, list[local.Row]]:
    """Read each split's items, and give the cells of tables the types that the task works with."""
    read, scored = cache(local.read), definition.all("scored_splits")[0]
    files = {split: places.get(split) or places[scored] for split in definition.all("splits")}
    columns = tuple(local.columns_of(definition))
    items = {split: read(file, local.lists_for(split, definition), columns) for split, file in files.items()}
    if not (tables := [split for split, file in files.items() if local.is_table(file)]):
        return items

    def members(rows: list[local.Row]) -> list[Any]:
        def load(request: DatasetRequest) -> Any:
            sample = _dataset(local.adapt(rows, request.path, request.name, several=False))
            return datasets.DatasetDict(dict.fromkeys(items, sample))

        return list(task_objects.build(task.name, definition, load)["tasks"].values())

    every = [row for split in tables for row in items[split]]
    tried = items[scored if scored in tables else tables[0]]
    chosen = cells.reading(every, tried, members, executes=definition.executes)
    return items | {split: cells.apply(chosen, items[split]) for split in tables}


def _dataset(rows: list[local.Row]) -> Any:
    """`from_list` alone would take the columns of the first row, and drop any other."""
    columns = dict.fromkeys(column for row in rows for column in row)
    return datasets.Dataset.from_list([columns | row for row in rows])


def _work_quietly() -> None:
    datasets.disable_caching()
    datasets.disable_progress_bars()


def fetched(folder: Path) -> Loader:
    _work_quietly()
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True

    def load(request: DatasetRequest) -> Any:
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
