"""From a task in a config to lm-eval's objects, with its settings applied and its items chosen."""

import hashlib
import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import numpy as np
from lm_eval.tasks import TaskManager, _index

from quantmill.config.accuracy import Task
from quantmill.errors import QuantmillError, one_line
from quantmill.evaluate.tasks import local, saved
from quantmill.evaluate.tasks.data import Loader
from quantmill.evaluate.tasks.index import Definition

SEED = 1234  # lm-eval's


@dataclass
class Loaded:
    task: Task
    tasks: dict[str, Any]  # lm-eval's, by name: one, or the members of a group
    groups: dict[str, Any]
    chosen: dict[str, list[int]]  # the indices of each one's items
    warnings: list[str]

    def requests(self, name: str, lm: Any = None) -> list[Any]:
        """With an `lm`, in its chat template if the task asks for that."""
        chat, task = bool(lm and self.task.chat_template), self.tasks[name]
        task.set_fewshot_seed(SEED)
        template = {"apply_chat_template": chat, "fewshot_as_multiturn": chat}
        task.build_all_requests(
            **template, samples=self.chosen[name], chat_template=lm.apply_chat_template if chat else None
        )
        return list(task.instances)

    def digest(self) -> str:
        """Of every prompt and right answer."""
        found = hashlib.sha256()
        for name, task in self.tasks.items():
            for request in self.requests(name):
                found.update(json.dumps([request.args, task.doc_to_target(request.doc)], default=str).encode())
        return found.hexdigest()


@contextmanager
def explained(task: Task) -> Iterator[None]:
    """A task is templates and Python of any kind, so it can raise anything."""
    try:
        yield
    except (QuantmillError, OSError):
        raise
    except Exception as error:
        sources = [*task.data.values(), *filter(None, [task.include])]
        fix = f"check {' and '.join(sources)} against the task's columns" if sources else "see the job's log"
        if isinstance(error, ImportError):
            fix = "install what it needs"
        raise QuantmillError(
            f"lm-eval cannot run {task.name} ({type(error).__name__}: {one_line(error)}); {fix}"
        ) from error


def load(task: Task, definition: Definition, loader: Loader) -> Loaded:
    """This changes `datasets` and lm-eval for good, so it is for a step's own process."""
    saved.accept()
    datasets.disable_caching()
    datasets.disable_progress_bars()
    datasets.load_dataset = loader
    if definition.executes:  # on import these tasks would download a runner for code, and run it
        sys.modules["evaluate"] = mock.MagicMock()
    random.seed(0)
    np.random.seed(SEED)

    manager = TaskManager(include_defaults=False)
    for name, entry in definition.entries.items():
        path = Path(entry.path) if entry.path else None
        manager.task_index[name] = _index.Entry(name, _index.Kind[entry.kind], path, tags=set(entry.members))
    built = manager.load(task.name)
    loaded = Loaded(task, built["tasks"], built["groups"], {}, [])
    places = local.locations(task, definition)
    for name, member in loaded.tasks.items():
        _configure(member, task, executes=definition.executes)
        if places and member.config.num_fewshot and _draws_on_scored_file(member, places):
            member.fewshot_cfg.split = member.config.test_split  # only then does lm-eval leave the item itself out
            loaded.warnings = [
                f"{task.name}: the solved examples are other items of the scored file, so the score is not comparable "
                f"with published ones; give `data` a file for each of {', '.join(definition.all('splits'))}"
            ]
        count = len(member.eval_docs)
        order = random.Random(SEED).sample(range(count), count) if task.shuffle else range(count)
        loaded.chosen[name] = sorted(order[: task.limit])
    return loaded


def _configure(member: Any, task: Task, *, executes: bool) -> None:
    shots = task.num_fewshot if task.num_fewshot is not None else member.config.num_fewshot or 0
    member.set_config("num_fewshot", shots)
    member.set_fewshot_seed(SEED)
    if member.OUTPUT_TYPE == "generate_until":
        options = member.config.generation_kwargs
        if task.max_tokens:
            options["max_gen_toks"] = task.max_tokens
        if executes and task.chat_template and not member.config.gen_prefix:
            options["until"] = []  # a whole answer starts with the words at which a continuation ends


def _draws_on_scored_file(member: Any, places: dict[str, str]) -> bool:
    config, shots = member.config, member.fewshot_cfg
    if shots.split is None and shots.samples is not None:
        return False
    scored = places[config.test_split or config.validation_split]
    return places.get(shots.split or config.training_split or config.validation_split, scored) == scored
