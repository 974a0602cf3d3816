"""A task's items from local files, in the columns that its lm-eval definition reads."""

from collections.abc import Callable, Mapping
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.config.accuracy import EVALUATED, Task
from quantmill.corpus import local
from quantmill.errors import QuantmillError, suggestion
from quantmill.evaluate.tasks.index import HUMANEVAL, MBPP, Definition

Row = dict[str, Any]

_MBPP_PROBLEMS, _MBPP_TEST_IDS = 974, range(11, 511)
_PLAIN_COLUMNS = {"query", "choices", "gold"}


def locations(task: Task, definition: Definition) -> dict[str, str]:
    """The file of each split that has one of its own."""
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


def read(location: str) -> list[Row]:
    rows = []
    for path in local.paths_of(location):
        if (found := local.rows_of(path)) is None:
            raise QuantmillError(f"{path} is not JSON, JSONL, CSV, TSV or Parquet; give it one of those suffixes")
        for where, row in found:
            if not isinstance(row, dict):
                raise QuantmillError(f'{where}: an item must have columns, as in {{"question": "..."}}; correct it')
            if any(str(value).strip() for value in row.values() if value is not None):
                rows.append({"_where": where} | {str(column).strip(): value for column, value in row.items()})
    if not rows:
        raise QuantmillError(f"{location} holds no items; add some")
    usual = [column for column in rows[0] if 2 * sum(column in row for row in rows) > len(rows)]
    for row in rows:
        if missing := [column for column in usual if column not in row]:
            raise QuantmillError(f'{row["_where"]}: it lacks "{missing[0]}", which the other items have; add it')
    if files.suffix(Path(location)) in (".csv", ".tsv") and len(rows) > 2:
        _check_ends(rows)
    return rows


def _check_ends(rows: list[Row]) -> None:
    """A spreadsheet may have units under its header and totals at its foot, which would be scored as items."""
    for column in rows[0]:
        blank = [row for row in rows if not (row[column] or "").strip()]
        if blank and all(row is rows[0] or row is rows[-1] for row in blank):
            raise QuantmillError(
                f'{blank[0]["_where"]}: "{column}" is empty, though the other items have it; '
                "fill it in, or remove the row if it holds units or totals"
            )


def adapt(rows: list[Row], dataset: str, subset: str | None, *, several: bool) -> list[Row]:
    """With `several`, the task reads other subsets of the dataset too."""
    if several:
        if "subject" not in rows[0]:
            raise QuantmillError(
                "data: one file for several subsets needs a `subject` column; or list the tasks singly"
            )
        rows = [row for row in rows if row["subject"] == subset]
    if dataset == MBPP and len(rows) == _MBPP_PROBLEMS:  # the authors' file, which holds every split
        rows = [row for row in rows if row.get("task_id") in _MBPP_TEST_IDS]
    convert, adapted = _CONVERTERS.get(dataset, dict), []
    for row in rows:
        try:
            adapted.append(convert({column: value for column, value in row.items() if column != "_where"}))
        except (ValueError, TypeError, AttributeError) as error:
            raise QuantmillError(f"{row['_where']}: {error}; correct that item") from error
    return adapted


def _plain(row: Mapping[str, Any]) -> tuple[str, list[str], int]:
    query, choices, gold = row["query"], row["choices"], row["gold"]
    if not (isinstance(query, str) and isinstance(choices, list) and all(isinstance(c, str) and c for c in choices)):
        raise ValueError("query must be a text, and choices a list of texts")
    if (number := str(gold).strip().removesuffix(".0")) not in map(str, range(len(choices))):
        raise ValueError(f"gold must count from 0 to {len(choices) - 1}, and is {gold!r}")
    return query, choices, int(number)


def _arc(row: Row) -> Row:
    if not row.keys() >= _PLAIN_COLUMNS:
        return row
    query, choices, gold = _plain(row)
    labels = [chr(ord("A") + index) for index in range(len(choices))]
    question = query.removeprefix("Question: ").removesuffix("\nAnswer:")
    return {"question": question, "choices": {"text": choices, "label": labels}, "answerKey": labels[gold]}


def _hellaswag(row: Row) -> Row:
    """lm-eval capitalizes the unfinished sentence at the end, which this form no longer sets apart."""
    if not row.keys() >= _PLAIN_COLUMNS or "endings" in row:
        return row
    query, choices, gold = _plain(row)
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


def files_of(task: Task, definition: Definition) -> list[Path]:
    """Every local file that the task's items come from."""
    named = [*locations(task, definition).values()]
    if not named:
        named = [name for name, *_ in definition.datasets if Path(name).is_dir()]
        for pattern in (name for name in definition.all("data_files") if "://" not in name):
            root, relative = Path(Path(pattern).anchor or "."), pattern.lstrip("/")
            named += sorted(map(str, root.glob(relative))) or [pattern] * (not named and not definition.hub_datasets)
    return [path for location in named for path in local.paths_of(location)]
