"""This module reads a task's items from local files, into the columns that its lm-eval definition reads."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.config.accuracy import EVALUATED, Task
from quantmill.corpus import documents, local
from quantmill.corpus.rows import read as read_rows
from quantmill.errors import QuantmillError, suggestion
from quantmill.evaluate.tasks.index import HUMANEVAL, MBPP, Definition

Row = dict[str, Any]

_MBPP_PROBLEMS, _MBPP_TEST_IDS = 974, range(11, 511)
_PLAIN_COLUMNS = {"query", "choices", "gold"}
_LIST_COLUMNS = ("choices", "options", "endings", "test_list")
_NEEDED_COLUMNS = {*_PLAIN_COLUMNS, *documents.REQUESTS, *documents.REPLIES, "text", "label", "target"}


def locations(task: Task, definition: Definition) -> dict[str, str]:
    """Return the file of each split that has one of its own."""
    scored, names = definition.all("scored_splits"), [name for name, *_ in definition.datasets]
    if not task.data:
        installed = package_files("human_eval") / "data" / "HumanEval.jsonl.gz"
        return dict.fromkeys(scored, str(installed)) if set(names) == {HUMANEVAL} else {}
    if len(set(names)) != 1:
        raise QuantmillError(f"data: {task.name} reads {len(set(names))} datasets; list its tasks one by one")
    for split in task.data.keys() - {EVALUATED, *definition.all("splits")}:
        raise QuantmillError(f'data: {task.name} has no split "{split}"; {suggestion(split, definition.all("splits"))}')
    found = {split: task.data[EVALUATED] for split in scored if EVALUATED in task.data} | task.data
    if missing := [split for split in scored if split not in found]:
        raise QuantmillError(f"data: {task.name} is scored on the split {missing[0]}; give a file for it")
    return found


def lists_for(split: str, definition: Definition) -> tuple[str, ...]:
    """Return the names under which a JSON file may hold a split's items, with the best first."""
    return (split, *definition.all("scored_splits"), EVALUATED)


def read(location: str, lists: Sequence[str] = (EVALUATED,), list_columns: Sequence[str] = ()) -> list[Row]:
    items = []
    for path in local.paths_of(location):
        for where, row in read_rows(path, splits=lists):
            if not isinstance(row, dict):
                raise QuantmillError(f'{where}: an item must have columns, as in {{"question": "..."}}; correct it')
            row = {str(column).strip(): value for column, value in row.items()}
            if files.suffix(path) in (".csv", ".tsv"):
                listed = [name for name in row if name.lower() in _LIST_COLUMNS or name in list_columns]
                row |= {name: documents.decoded(row[name]) for name in listed}
            if any(str(value).strip() for value in row.values() if value is not None):
                items.append({"_where": where} | row)
    if not items:
        raise QuantmillError(f"{location} holds no items; add some")
    for column in (column for column in items[0] if 2 * sum(column in row for row in items) > len(items)):
        if lacking := next((row for row in items if column not in row), None):
            raise QuantmillError(f'{lacking["_where"]}: it lacks "{column}", which the other items have; add it')
        blank = [at for at, row in enumerate(items) if row[column] in (None, "") and column in _NEEDED_COLUMNS]
        if blank and len(items) > 2 and {*blank} <= {0, len(items) - 1} and files.suffix(path) in (".csv", ".tsv"):
            fix = "fill it in, or remove the row if it holds units or totals"
            raise QuantmillError(f'{items[blank[0]]["_where"]}: "{column}" is empty, unlike the other items\'; {fix}')
    return items


def adapt(rows: list[Row], dataset: str, subset: str | None, *, several: bool) -> list[Row]:
    """Give items the columns of their dataset. With `several`, the task reads other subsets of it too."""
    if several:
        if "subject" not in rows[0]:
            raise QuantmillError(
                "data: one file for several subsets needs a `subject` column; or list the tasks singly"
            )
        rows = [row for row in rows if row["subject"] == subset]
    if dataset == MBPP and len(rows) == _MBPP_PROBLEMS:  # This is the authors' file, which holds every split.
        rows = [row for row in rows if row.get("task_id") in _MBPP_TEST_IDS]
    convert, adapted = _CONVERTERS.get(dataset, dict), []
    for row in rows:
        try:
            adapted.append(convert({column: value for column, value in row.items() if column != "_where"}))
        except (ValueError, TypeError, AttributeError) as error:
            raise QuantmillError(f"{row['_where']}: {error}; correct that item") from error
    return adapted


def _plain(row: Row) -> tuple[str, list[str], int] | None:
    """Return the query, the choices and the right one's index, if the item has those columns in any letter case."""
    if not (named := {column.lower(): value for column, value in row.items()}).keys() >= _PLAIN_COLUMNS:
        return None
    query, choices, gold = named["query"], named["choices"], named["gold"]
    if not (isinstance(choices, list) and all(isinstance(text, str) and text for text in [query, *choices])):
        raise ValueError('query must be a text, and choices a list of texts such as ["a", "b"]')
    with suppress(ValueError):
        return query, choices, range(len(choices)).index(float(str(gold)))  # type: ignore[arg-type]
    raise ValueError(f"gold must count from 0 to {len(choices) - 1}, and is {gold!r}")


def _arc(row: Row) -> Row:
    if not (plain := _plain(row)):
        return row
    query, choices, gold = plain
    labels = [chr(ord("A") + index) for index in range(len(choices))]
    question = query.removeprefix("Question: ").removesuffix("\nAnswer:")
    return {"question": question, "choices": {"text": choices, "label": labels}, "answerKey": labels[gold]}


def _hellaswag(row: Row) -> Row:
    """Set the query's unfinished last sentence apart again, because lm-eval capitalizes it."""
    if "endings" in row or not (plain := _plain(row)):
        return row
    query, choices, gold = plain
    activity, colon, context = query.partition(": ")
    if not colon:
        raise ValueError('query must start with the activity, as in "Baking: A man"')
    start, stop, rest = context.rpartition(". ")
    first, second = (start + ".", rest) if stop and rest.islower() and not rest.endswith(".") else (context, "")
    return {"activity_label": activity, "ctx_a": first, "ctx_b": second, "endings": choices, "label": str(gold)}


def _mmlu_pro(row: Row) -> Row:
    """Only the validation split has worked answers. Any other item, as an example, shows its answer alone."""
    return row | {"cot_content": row.get("cot_content") or f"The answer is ({row.get('answer')})."}


_CONVERTERS: dict[str, Callable[[Row], Row]] = {
    "allenai/ai2_arc": _arc,
    "Rowan/hellaswag": _hellaswag,
    "TIGER-Lab/MMLU-Pro": _mmlu_pro,
}


def files_of(task: Task, definition: Definition, *, scored: bool = False) -> list[Path]:
    """Return every local file that the task's items come from, or only those of the split that it is scored on."""
    splits, patterns = definition.all("scored_splits"), definition.all("scored_files" if scored else "data_files")
    named = [name for split, name in locations(task, definition).items() if split in splits or not scored]
    if not named:
        named = [name for name, *_ in definition.datasets if Path(name).is_dir() and not scored]
        for pattern in (name for name in patterns if "://" not in name):
            root, relative = Path(Path(pattern).anchor or "."), pattern.lstrip("/")
            named += sorted(map(str, root.glob(relative))) or [pattern] * (not named and not definition.hub_datasets)
    return [path for location in named for path in local.paths_of(location)]
