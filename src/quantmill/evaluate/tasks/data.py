"""The datasets behind a task: fetched once into a folder, and from then on read only from there.

lm-eval's tasks, and the Python that comes with them, call `datasets.load_dataset` themselves. So it is replaced.
"""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub.constants
import pyarrow

from quantmill.config.accuracy import Task
from quantmill.errors import QuantmillError, one_line
from quantmill.evaluate.tasks import local
from quantmill.evaluate.tasks.index import Definition
from quantmill.schema import fingerprint

Loader = Callable[..., Any]

_LOAD_DATASET = datasets.load_dataset


def fetching(task: Task, definition: Definition, commits: Mapping[str, str], folder: Path) -> Loader:
    places, read = local.locations(task, definition), cache(local.read)
    # Talk to HF_ENDPOINT alone: the dataset viewer knows only the latest commit, and the counter is on another host.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

    def from_files(path: str, name: str | None) -> Any:
        splits, scored = {}, places[definition.all("scored_splits")[0]]
        for split in definition.all("splits"):
            location = places.get(split, scored)
            rows = local.adapt(read(location), path, name, several=len(definition.datasets) > 1)
            try:
                splits[split] = datasets.Dataset.from_list(rows)
            except (pyarrow.ArrowException, OverflowError) as error:
                raise QuantmillError(
                    f"{location}: a column mixes types ({one_line(error)}); make them agree"
                ) from error
        return datasets.DatasetDict(splits)

    def from_hub(path: str, name: str | None, options: dict[str, Any]) -> Any:
        try:
            return _LOAD_DATASET(path, name, **options | ({"revision": commits[path]} if path in commits else {}))
        except Exception as error:  # each file format and transport has exceptions of its own
            raise QuantmillError(
                f"cannot load the dataset {path} ({one_line(error)}); check the network, and HF_TOKEN if it is gated, "
                "or name a local file with `data`"
            ) from error

    def load(path: str, name: str | None = None, **options: Any) -> Any:
        if not (place := _place(folder, path, name, options)).exists():
            (from_files(path, name) if places else from_hub(path, name, options)).save_to_disk(str(place))
        return datasets.load_from_disk(str(place))

    return load


def fetched(folder: Path) -> Loader:
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True

    def load(path: str, name: str | None = None, **options: Any) -> Any:
        if not (place := _place(folder, path, name, options)).exists():
            raise QuantmillError(f"{folder} lacks the dataset {path}; delete that folder and run again")
        return datasets.load_from_disk(str(place))

    return load


def _place(folder: Path, path: str, name: str | None, options: Mapping[str, Any]) -> Path:
    return folder / fingerprint([path, name, {key: repr(value) for key, value in options.items()}])[:16]
