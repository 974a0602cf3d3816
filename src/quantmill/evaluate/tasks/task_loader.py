"""This module loads a config's task in lm-eval, applies its settings and chooses its items."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantmill.config.accuracy import Task
from quantmill.config.fields import as_list
from quantmill.errors import QuantmillError, one_line, suggestion
from quantmill.evaluate.tasks import local, task_objects
from quantmill.evaluate.tasks.index import Definition
from quantmill.evaluate.tasks.task_objects import Loader

SEED = 1234  # This is lm-eval's default.


@dataclass
class LoadedTask:
    task: Task
    tasks: dict[str, Any]  # These are lm-eval's objects by name, for one task or for the members of a group.
    groups: dict[str, Any]
    chosen: dict[str, list[int]]  # These are the indices of each task's items.
    warnings: list[str]

    def requests(self, name: str, lm: Any = None) -> list[Any]:
        """Build a task's requests. With an `lm` they are in its chat template, if the task asks for that."""
        chat, task = bool(lm and self.task.chat_template), self.tasks[name]
        task.set_fewshot_seed(SEED)
        template = {"apply_chat_template": chat, "fewshot_as_multiturn": chat}
        task.build_all_requests(
            **template, samples=self.chosen[name], chat_template=lm.apply_chat_template if chat else None
        )
        return list(task.instances)

    def digest(self) -> str:
        """Return a hash of every prompt and right answer."""
        found = hashlib.sha256()
        for name, task in self.tasks.items():
            for request in self.requests(name):
                found.update(json.dumps([request.args, task.doc_to_target(request.doc)], default=str).encode())
        return found.hexdigest()


@contextmanager
def explained(task: Task) -> Iterator[None]:
    """Explain whatever a task raises. It consists of templates and any Python, so that can be anything."""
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


def load(task: Task, definition: Definition, loader: Loader) -> LoadedTask:
    """Build a task on the loader's data. This seeds the global random generators, as lm-eval does."""
    random.seed(0)
    np.random.seed(SEED)

    built = task_objects.build(task.name, definition, loader)
    loaded = LoadedTask(task, built["tasks"], built["groups"], {}, [])
    places = local.locations(task, definition)
    for name, member in loaded.tasks.items():
        _configure(member, task, executes=definition.executes)
        if task.num_fewshot and not member.config.num_fewshot:
            loaded.warnings.append(
                f"{name} is defined with 0 solved examples, so as in lm-eval `num_fewshot` is ignored"
            )
        if places and member.config.num_fewshot and _draws_on_scored_file(member, places):
            member.fewshot_cfg.split = member.config.test_split  # Only then does lm-eval leave the item itself out.
            loaded.warnings.append(
                f"{task.name}: the solved examples are other items of the scored file, so the score is not comparable "
                f"with published ones; give `data` a file for each of {', '.join(definition.all('splits'))}"
            )
        if task.data or not definition.hub_datasets:
            _check_items(name, member)
        count = len(member.eval_docs)
        order = random.Random(SEED).sample(range(count), count) if task.shuffle else range(count)
        loaded.chosen[name] = sorted(order[: task.limit])
    loaded.warnings = list(dict.fromkeys(loaded.warnings))
    return loaded


def _configure(member: Any, task: Task, *, executes: bool) -> None:
    own = member.config.num_fewshot
    member.set_config("num_fewshot", own or 0 if own == 0 or task.num_fewshot is None else task.num_fewshot)
    member.set_fewshot_seed(SEED)
    if member.OUTPUT_TYPE == "generate_until":
        options = member.config.generation_kwargs
        if task.max_tokens:
            options["max_gen_toks"] = task.max_tokens
        if executes and task.chat_template and not member.config.gen_prefix:
            options["until"] = []  # A whole answer starts with the words at which a continuation ends.


def _check_items(name: str, member: Any) -> None:
    """lm-eval would take a missing column's name for the prompt, and score an answer that is no choice as wrong."""
    prompt = member.config.doc_to_text
    if isinstance(prompt, str) and prompt.isidentifier() and prompt not in member.features:
        raise QuantmillError(f'the items of {name} have no column "{prompt}"; {suggestion(prompt, member.features)}')
    if member.OUTPUT_TYPE != "multiple_choice" or callable(member.config.process_results):
        return
    for number, doc in enumerate(member.eval_docs, 1):
        answer = member.doc_to_text(doc) if member.multiple_input else member.doc_to_target(doc)
        choices = member.doc_to_choice(doc)
        if any(one not in choices and one not in range(len(choices)) for one in as_list(answer)):
            raise QuantmillError(
                f"data: the answer {answer!r} of item {number} of {name} is neither one of its choices nor a number "
                "that counts them from 0; correct it"
            )


def _draws_on_scored_file(member: Any, places: dict[str, str]) -> bool:
    config, shots = member.config, member.fewshot_cfg
    if shots.split is None and shots.samples is not None:
        return False
    scored = config.test_split or config.validation_split
    drawn = shots.split or config.training_split or config.validation_split or scored
    same_file = places.get(drawn, places[scored]) == places[scored]  # A JSON file may still hold a list for each.
    return same_file and bool(member.dataset[drawn].data.equals(member.dataset[scored].data))
