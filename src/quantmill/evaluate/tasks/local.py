"""A task's items are read from local files, into the columns that its lm-eval definition reads."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files as package_files
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2.meta

from quantmill import files
from quantmill.config.accuracy import EVALUATED, Task
from quantmill.corpus import local
from quantmill.corpus.rows import TABLES
from quantmill.corpus.rows import read as read_rows
from quantmill.corpus.values import decoded, field_name
from quantmill.errors import QuantmillError, suggestion
from quantmill.evaluate.tasks.index import HUMANEVAL, MBPP, Definition, define

Row = dict[str, Any]

WHERE = "_where"  # Until it is adapted, an item has its place in the file under this key.

_MBPP_PROBLEMS, _MBPP_TEST_IDS = 974, range(11, 511)
_PLAIN_COLUMNS = {"query", "choices", "gold"}
_LIST_COLUMNS = ("choices", "options", "endings", "test_list")
_NEEDED_COLUMNS = {*_PLAIN_COLUMNS, "instruction", "prompt", "question", "output", "response", "completion", "answer"}
_NEEDED_COLUMNS |= {"text", "label", "target"}
_FOOTER = re.compile(r"(grand )?totals?:?|sum:?|average:?|```", re.IGNORECASE)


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


def own_tables(definition: Definition) -> dict[str, str]:
    """Return the file of each split, if a user's task names one local table for each and says no more about them."""
    named = [dict(entry.tables) for entry in definition.entries.values() if entry.datasets]
    if len(named) != 1 or not named[0].keys() >= set(definition.all("splits")):
        return {}
    return named[0] if all(Path(file).is_file() for file in named[0].values()) else {}


def is_table(location: str) -> bool:
    return all(files.suffix(path) in TABLES for path in local.paths_of(location))


def columns_of(definition: Definition) -> list[str]:
    """Return the columns that the task's templates need."""
    columns, environment = set(), jinja2.Environment()
    for template in definition.all("templates"):
        if template.isidentifier():
            columns.add(template)
        elif not re.search(r"\b(defined|undefined|default)\b", template):
            with suppress(jinja2.TemplateError):  # It may use a filter of lm-eval's.
                columns |= jinja2.meta.find_undeclared_variables(environment.parse(template))
    return sorted(columns)


def check_items(task: Task, definition: Definition) -> None:
    """Read a task's local items while it is planned, and make sure that they have the columns that it needs."""
    places = locations(task, definition) if task.data else own_tables(definition)
    needed = columns_of(definition)
    for split in (split for split in definition.all("scored_splits") if split in places):
        rows = read(places[split], lists_for(split, definition), needed)
        found = {column for row in adapt(rows, definition.datasets[0][0], None, several=False) for column in row}
        if missing := [column for column in needed if column not in found]:
            fix = "; remove any line above the header, or add a header" if is_table(places[split]) else "; add it"
            raise QuantmillError(
                f'{task.name} needs the column "{missing[0]}", and {places[split]} has {", ".join(sorted(found))[:200]}'
                + fix
            )


def read(location: str, lists: Sequence[str] = (EVALUATED,), columns: Sequence[str] = ()) -> list[Row]:
    """Read a file's or a folder's items. A column that is one of `columns` but for its letter case gets that name."""
    items: list[Row] = []
    spelling = {field_name(column): column for column in columns}
    for path in local.paths_of(location):
        for where, row in read_rows(path, splits=lists):
            if not isinstance(row, dict):
                raise QuantmillError(f'{where}: an item must have columns, as in {{"question": "..."}}; correct it')
            row = {str(column).strip(): value for column, value in row.items()}
            names = {column: spelling.get(field_name(column), column) for column in row if column not in columns}
            row = {names[key] if names.get(key, key) not in row else key: value for key, value in row.items()}
            if files.suffix(path) in TABLES:
                row = {column: value or "" for column, value in row.items()}  # A row may end before its empty cells.
                if not items:
                    _refuse_second_header(where, row, {*spelling, *_NEEDED_COLUMNS, *_LIST_COLUMNS})
                row |= {name: decoded(row[name]) for name in row if name.lower() in _LIST_COLUMNS}
            if any(str(value).strip() for value in row.values() if value is not None):
                items.append({WHERE: where} | row)
    if not items:
        raise QuantmillError(f"{location} holds no items; add some")
    for column in (column for column in items[0] if 2 * sum(column in row for row in items) > len(items)):
        if lacking := next((row for row in items if column not in row), None):
            raise QuantmillError(f'{lacking[WHERE]}: it lacks "{column}", which the other items have; add it')
        blank = [at for at, row in enumerate(items) if row[column] in (None, "") and column in _NEEDED_COLUMNS]
        if blank and len(items) > 2 and {*blank} <= {0, len(items) - 1} and files.suffix(path) in TABLES:
            fix = "fill it in, or remove the row if it holds units or totals"
            raise QuantmillError(f'{items[blank[0]][WHERE]}: "{column}" is empty, unlike the other items\'; {fix}')
    where, first_cell, *_ = items[-1].values()
    if files.suffix(path) in TABLES and _FOOTER.fullmatch(str(first_cell).strip()):
        raise QuantmillError(f"{where}: this looks like the table's foot; remove it, or move it up if it is an item")
    return items


def _refuse_second_header(where: str, first: Row, known: set[str]) -> None:
    in_header, in_row = (len(known & set(map(field_name, names))) for names in (first, first.values()))
    if in_row > max(in_header, 1):
        raise QuantmillError(
            f"{where}: this row names the columns, so the table has a header of two rows; remove the row above it"
        )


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
            adapted.append(convert({column: value for column, value in row.items() if column != WHERE}))
        except (ValueError, TypeError, AttributeError) as error:
            raise QuantmillError(f"{row[WHERE]}: {error}; correct that item") from error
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


def count_items(task: Task) -> int | None:
    """Count the rows that a task is scored on, up to its limit. Return None unless they are all in local files."""
    with suppress(QuantmillError):  # The job that fetches the data explains what is wrong with it.
        definition = define(task)
        paths = files_of(task, definition, scored=True)
        if not paths or (definition.hub_datasets and not task.data):
            return None
        lists = lists_for(min(definition.all("scored_splits"), default="test"), definition)
        members = sum(len(entry.datasets) for entry in definition.entries.values())
        found = (row for path in dict.fromkeys(paths) for row in read_rows(path, splits=lists))
        return sum(1 for _ in islice(found, task.limit and task.limit * max(members, 1))) or None
    return None
