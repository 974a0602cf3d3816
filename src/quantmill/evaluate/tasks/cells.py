"""A table does not say whether `0` is a number or a text, so each column gets the type that its task works with.

The task is tried on some items with a column as text and as values. The better reading is the one that runs, that
scores the right answers as right, and under which the column makes a difference.
"""

import contextlib
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from quantmill.corpus.values import decoded
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks.local import WHERE, Row

Members = Callable[[list[Row]], Sequence[Any]]  # It builds lm-eval's tasks on these items.
Reading = Mapping[str, Mapping[str, Any]]  # This gives the value of each cell, for the columns that are not text.

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"[-+]?([0-9]{1,18}|[0-9]*\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_DECIMAL_COMMA = re.compile(r"[-+]?(0,[0-9]+|[0-9]+,(?![0-9]{3}$)[0-9]+)")  # 1,200 has two readings, and gets none.
_SAMPLED_VALUES, _MOST_READINGS = 64, 64


class _Outcome(NamedTuple):
    shown: list[str]  # These are the prompts and choices of the items.
    answers: list[str]
    credit: float  # This is what the right answers score.
    picks: bool  # Each answer is the text of one of its choices.


class _Column(NamedTuple):
    values: dict[str, Any]  # The keys are cells.
    kind: type
    strays: list[str]  # These cells spell no value of that kind.


def reading(rows: list[Row], scored: list[Row], members: Members, *, executes: bool) -> Reading:
    """Choose the types of the columns of all `rows`, by trying the task on some of the `scored` ones."""
    names = dict.fromkeys(name for row in scored for name in row if name != WHERE)
    columns = {name: found for name in names if (found := _column([row.get(name) for row in rows]))}
    if not columns:
        return {}
    trial = _TypeTrial(_sample(scored), members, executes)
    chosen = trial.first_that_runs(columns)
    if chosen is None:
        _name_bad_cell(scored, columns, members, executes)
        return {}  # The task fails whatever the types are, and its own error is the one to show.
    for name, column in columns.items():
        others = {other: values for other, values in chosen.items() if other != name}
        chosen = others | {name: column.values} if trial.prefers_values(others, name, column) else others
    for name in chosen:
        for row in (row for row in rows if row.get(name) in columns[name].strays):
            raise _bad_cell(row, name, columns[name])
    return chosen


def _name_bad_cell(rows: list[Row], columns: Mapping[str, _Column], members: Members, executes: bool) -> None:
    """Raise an error for a cell without a value, if the task runs once the items with such cells are left out."""
    typed = {name: column for name, column in columns.items() if column.kind is not str}
    gaps = [[name for name, column in typed.items() if column.values.get(row.get(name, "")) is None] for row in rows]
    whole = [row for row, names in zip(rows, gaps, strict=True) if not names]
    chosen = _TypeTrial(_sample(whole), members, executes).first_that_runs(columns) if whole else None
    for row, names in zip(rows, gaps, strict=True):
        if chosen is not None and names and not _TypeTrial([whole[0], row], members, executes).outcome(chosen):
            raise _bad_cell(row, names[0], columns[names[0]])


def _bad_cell(row: Row, name: str, column: _Column) -> QuantmillError:
    return QuantmillError(
        f'{row[WHERE]}: "{name}" is {row.get(name, "")[:60]!r}, where the other items have values of the type '
        f"{column.kind.__name__}; correct it"
    )


def apply(chosen: Reading, rows: list[Row]) -> list[Row]:
    return [
        row | {name: values[row[name]] for name, values in chosen.items() if isinstance(row.get(name), str)}
        for row in rows
    ]


def _value(cell: str) -> Any:
    text = cell.strip()
    if text.lower() in _MISSING:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return decoded(cell)


def _column(cells: list[Any]) -> _Column | None:
    """Return the values that a column's cells spell, unless it can only be text."""
    values = {cell: _value(cell) for cell in cells if isinstance(cell, str)}
    kinds = [float if type(values[cell]) is int else type(values[cell]) for cell in cells if isinstance(cell, str)]
    filled = [kind for kind in kinds if kind is not type(None)]
    kind = max(dict.fromkeys(filled), key=filled.count, default=str)
    if kind is str:
        return _Column({cell: cell or None for cell in values}, str, []) if "" in values else None
    allowed = (int, float) if kind is float else (kind,)
    strays = [cell for cell, value in values.items() if value is not None and type(value) not in allowed]
    values |= dict.fromkeys(strays)
    if kind is float:  # A spreadsheet or pandas may write a whole number as 1.0.
        kind = int if all(value == int(value) and abs(value) < 2**63 for value in values.values() if value) else float
        values = {cell: None if value is None else kind(value) for cell, value in values.items()}
    return _Column(values, kind, strays)


def _sample(rows: list[Row]) -> list[Row]:
    """Choose items so that each column shows its first few values, and an empty cell if it has one."""
    chosen: set[int] = set()
    for name in rows[0]:
        firsts: dict[str, int] = {}
        for index, row in enumerate(rows):
            if len(firsts) < _SAMPLED_VALUES or row.get(name) == "":
                firsts.setdefault(str(row.get(name)), index)
        chosen.update(firsts.values())
    return [rows[index] for index in sorted(chosen)]


def _starts(columns: Mapping[str, _Column]) -> Iterator[Sequence[str]]:
    """Yield sets of columns to read as values, with the likeliest first."""
    yield [name for name, column in columns.items() if column.kind is not str and not column.strays]
    nested = [name for name, column in columns.items() if column.kind in (list, dict)]
    yield nested
    subsets = (names for size in range(len(columns) + 1) for names in itertools.combinations(columns, size))
    yield from itertools.islice(subsets, _MOST_READINGS)


class _TypeTrial:
    def __init__(self, sample: list[Row], members: Members, executes: bool) -> None:
        self._sample, self._members, self._executes = sample, members, executes
        self._outcomes: dict[str, _Outcome | None] = {}

    def first_that_runs(self, columns: Mapping[str, _Column]) -> Reading | None:
        readings = ({name: columns[name].values for name in names} for names in _starts(columns))
        return next((chosen for chosen in readings if self.outcome(chosen)), None)

    def prefers_values(self, others: Reading, name: str, column: _Column) -> bool:
        """Say whether the task is meant for a column's values, and not for its text."""
        text = {cell: cell for cell in column.values}
        as_text, as_values = self.outcome(others), self.outcome({**others, name: column.values})
        if not as_text or not as_values:
            return bool(as_values)
        if not math.isclose(as_text.credit, as_values.credit):
            return as_values.credit > as_text.credit
        is_nested = column.kind in (list, dict) and not column.strays
        if as_text[:2] == as_values[:2]:
            return is_nested
        text_matters, values_matter = (self._matters(others, name, values) for values in (text, column.values))
        if text_matters != values_matter:
            return values_matter
        printed = {cell: str(value) for cell, value in column.values.items()}
        if self.outcome({**others, name: printed}) == as_values:  # The task only prints it, so 007 stays as it is.
            return is_nested or (column.kind is not str and all(cell in ("", own) for cell, own in printed.items()))
        if not (as_text.picks and as_text.shown == as_values.shown):
            return True
        if column.kind is int:
            raise QuantmillError(
                f'{self._sample[0][WHERE]}: "{name}" may hold the right choice itself, or count the choices from 0; '
                "save the items as JSONL, where a text has quotes and a number has none"
            )
        return False

    def _matters(self, others: Reading, name: str, values: Mapping[str, Any]) -> bool:
        """Say whether anything changes when each cell of a column is replaced with another."""
        cells = list(values)
        rotated = {cell: values[other] for cell, other in zip(cells, cells[1:] + cells[:1], strict=True)}
        return self.outcome({**others, name: rotated}) != self.outcome({**others, name: values})

    def outcome(self, chosen: Reading) -> _Outcome | None:
        """Return what the task makes of the sample, or None if it fails."""
        rows = apply(chosen, self._sample)
        if (key := repr(rows)) not in self._outcomes:
            self._outcomes[key] = None
            random.seed(0)  # Some tasks shuffle their choices.
            with contextlib.suppress(Exception):  # A task consists of templates and any Python.
                items = [self._item(member, doc) for member in self._members(rows) for doc in member.eval_docs]
                shown, answers, credits, picks = zip(*items, strict=True)
                self._outcomes[key] = _Outcome(list(shown), list(answers), sum(credits), all(picks))
        return self._outcomes[key]

    def _item(self, member: Any, doc: Row) -> tuple[str, str, float, bool]:
        """Return an item's share of each field of an outcome."""
        text, answer = member.doc_to_text(doc), member.doc_to_target(doc)
        choices = [] if member.config.doc_to_choice is None else member.doc_to_choice(doc)
        if not isinstance(choices, list) or not all(isinstance(choice, str) for choice in choices):
            raise TypeError("the choices are not texts")
        if member.multiple_input:
            text, answer = answer, text
        is_pick = isinstance(answer, str) and answer in choices
        if is_pick:
            answer = choices.index(answer)
        first = answer[0] if isinstance(answer, list) and answer else answer
        if not isinstance(text, str):
            raise TypeError("the prompt is not a text")
        credit = float(first in range(len(choices)) if choices else isinstance(first, str))
        if member.OUTPUT_TYPE == "multiple_choice":
            results: list[Any] = [(-1e-9 if at == first else -99.0, at == first) for at in range(len(choices))]
        else:
            results = [str(first)]
        if callable(member.config.process_results) and not self._executes:
            with contextlib.suppress(Exception):  # It may need the task's filters to have run.
                credit += 1 + sum(
                    float(v) for v in member.process_results(doc, results).values() if isinstance(v, Real)
                )
        answer = int(answer) if choices and isinstance(answer, bool) else answer
        return repr([text, choices]), repr(answer), credit, is_pick
