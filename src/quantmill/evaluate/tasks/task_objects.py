"""This module has lm-eval build a task's objects, as subclasses that get their data from one of `data`'s loaders."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

from quantmill.evaluate.tasks.index import Definition
from quantmill.schema import fingerprint


class DatasetRequest(NamedTuple):
    """These are the arguments of `datasets.load_dataset` for one of lm-eval's tasks."""

    path: str
    name: str | None
    options: dict[str, Any]
    own_loader: Callable[[], Any] | None  # A task may bring Python that loads or makes its data.

    def place(self, folder: Path) -> Path:
        return folder / fingerprint([self.path, self.name, {k: repr(value) for k, value in self.options.items()}])[:16]


Loader = Callable[[DatasetRequest], Any]


def build(name: str, definition: Definition, loader: Loader) -> Any:
    """Return what `TaskManager.load` does. Only the definition's entries are indexed, as lm-eval has thousands."""
    manager = TaskManager(include_defaults=False)

    def register(name: str, config: dict[str, Any]) -> None:
        manager.task_index[name] = Entry(
            name, Kind.PY_TASK, None, config | {"class": _on_loader(config.get("class", ConfigurableTask), loader)}
        )

    def with_members(name: str, group: dict[str, Any]) -> dict[str, Any]:
        """Register the tasks that a group defines in its own YAML, under the names that lm-eval gives them."""
        members = []
        for member in group["task"] if isinstance(group.get("task"), list) else ():
            config = member if isinstance(member, dict) else {"task": member}
            if (own := config.get("group") or config["task"]) in definition.entries:
                members.append(member)
            elif "group" in config:
                members.append(with_members(f"{name}::{own}", config))
            else:
                register(f"{name}::{own}", {})
                members.append(config | {"task": f"{name}::{own}"})
        return group | {"task": members}

    for key, entry in definition.entries.items():
        with _without_code_runner(needed=definition.executes):
            config = load_yaml(Path(entry.path)) if entry.path else {}
        if entry.kind in (Kind.TAG.name, Kind.GROUP.name):
            manager.task_index[key] = Entry(key, Kind[entry.kind], None, with_members(key, config), set(entry.members))
        else:
            register(key, config)
    return manager.load(name)


def _on_loader(base: Any, loader: Loader) -> type:
    class OnLoader(base):  # type: ignore[misc]
        def __init__(self, config: dict[str, Any]) -> None:
            own = {key: value for key, value in config.items() if key != "class" or base is not ConfigurableTask}
            self.stored_name = config["task"]
            super().__init__(**{"config": own} if "config" in signature(base.__init__).parameters else {})

        def download(self, dataset_kwargs: Any = None, *arguments: Any, **named: Any) -> None:
            def own_loader() -> Any:
                base.download(self, dataset_kwargs, *arguments, **named)
                return self.dataset

            options = {key: value for key, value in (dataset_kwargs or {}).items() if key != "trust_remote_code"}
            loads_itself = base.download is not ConfigurableTask.download or callable(self.config.custom_dataset)
            options |= {"task": self.stored_name} if loads_itself else {}
            request = DatasetRequest(
                self.DATASET_PATH, self.DATASET_NAME, options, own_loader if loads_itself else None
            )
            self.dataset: Any = loader(request)

    return OnLoader


@contextmanager
def _without_code_runner(*, needed: bool) -> Iterator[None]:
    """Hide `evaluate` while a code task is imported, which would download a runner and run it outside the sandbox."""
    if not needed:
        yield
        return
    before, sys.modules["evaluate"] = sys.modules.get("evaluate"), mock.MagicMock()
    try:
        yield
    finally:
        del sys.modules["evaluate"]
        sys.modules |= {"evaluate": before} if before else {}
