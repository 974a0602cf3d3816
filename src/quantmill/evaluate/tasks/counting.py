"""The plan estimates a task's time from its number of items, which this module finds without importing lm-eval."""

from contextlib import suppress
from itertools import islice

from quantmill.config.accuracy import Task
from quantmill.corpus import rows
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks import index, local


def local_items(task: Task) -> int | None:
    """Count the rows that a task is scored on, up to its limit. Return None unless they are all in local files."""
    with suppress(QuantmillError):  # The job that fetches the data explains what is wrong with it.
        definition = index.define(task)
        if not (paths := local.files_of(task, definition, scored=True)) or (definition.hub_datasets and not task.data):
            return None
        lists = local.lists_for(min(definition.all("scored_splits"), default="test"), definition)
        members = sum(len(entry.datasets) for entry in definition.entries.values())
        found = (row for path in dict.fromkeys(paths) for row in rows.read(path, splits=lists))
        return sum(1 for _ in islice(found, task.limit and task.limit * max(members, 1))) or None
    return None
