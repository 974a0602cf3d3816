"""The tables of task scores and of long contexts, which the README and the site both show."""

from collections.abc import Sequence
from typing import NamedTuple

from quantmill import text
from quantmill.records.accuracy import LongContextResult, TaskEntry
from quantmill.records.catalog import Entry


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    left: tuple[int, ...]  # the columns of text
    notes: list[str]


def of(entries: Sequence[Entry]) -> list[Table]:
    """Of one model's rows."""
    found = [_tasks(entries)] if any(entry.tasks for entry in entries) else []
    return found + ([_long_context(entries)] if any(entry.long_context for entry in entries) else [])


def _tasks(entries: Sequence[Entry]) -> Table:
    rows = [["Task", "Variant", "Score", "Rank", "From the reference (95%)", "Flipped", "Verdict"]]
    notes = ["A score has its standard error. Differences are in points, and pair each item with the reference's."]
    for name in dict.fromkeys(name for entry in entries for name in entry.tasks):
        for entry in entries:
            if found := entry.tasks.get(name):
                rows.append([name, entry.name, _score(found), str(found.rank or ""), *_difference(found)])
                notes.append(f"{name}: {_protocol(found)}.")
    return Table("Tasks", rows, (0, 1, 6), list(dict.fromkeys(notes)))


def _score(task: TaskEntry) -> str:
    if task.chance is None:
        return f"{task.score:.4g}" + (f" ± {task.stderr:.2g}" if task.stderr else "")
    return f"{task.score:.1%}" + (f" ± {100 * task.stderr:.1f}" if task.stderr is not None else "")


def _difference(task: TaskEntry) -> list[str]:
    chance = ["at chance"] * task.at_chance
    if (found := task.difference) is None:
        return ["", "", *(chance or [""])]
    scale = 1 if task.chance is None else 100
    interval = f"{scale * found.mean:+.1f} ({scale * found.low:+.1f} to {scale * found.high:+.1f})"
    return [interval, f"{found.flipped:.1%}", ", ".join([found.verdict, *chance])]


def _protocol(task: TaskEntry) -> str:
    protocol = task.protocol
    parts = [f"{task.metric}{'' if task.higher_is_better else ' (lower is better)'} on {task.n:,} items"]
    parts += [f"{protocol.num_fewshot}-shot", f"{'with' if protocol.chat_template else 'no'} chat template"]
    parts += ["BOS added" if task.bos_added else "no BOS added", f"lm-eval {protocol.lm_eval}"]
    return ", ".join(parts + [f"answers of up to {protocol.max_tokens} tokens"] * bool(protocol.max_tokens))


def _long_context(entries: Sequence[Entry]) -> Table:
    runs = [(entry.name, run) for entry in entries for run in entry.long_context]
    notes = [f"No {run.cache_type} cache: {run.skipped}." for _, run in runs if run.skipped]
    if not (measured := [(name, run) for name, run in runs if not run.skipped]):
        return Table("Long context", [], (), list(dict.fromkeys(notes)))
    first = measured[0][1]
    header = ["Variant", "Cache", "KLD", *(f"KLD {span.start}-{span.end}" for span in first.positions)]
    header += [f"Found at {found.depth:.0%}" for found in first.retrieval]
    notes.append(f"KLD is from the reference with an f16 cache, by position in texts of {first.length:,} tokens.")
    notes += [f"Found: the share of {found.n} facts at that depth that it repeats." for found in first.retrieval]
    rows = [header, *([name, run.cache_type, *_cells(run)] for name, run in measured)]
    return Table("Long context", rows, (0, 1), list(dict.fromkeys(notes)))


def _cells(run: LongContextResult) -> list[str]:
    klds = [text.with_error(run.kld or 0, run.kld_stderr), *(f"{span.kld:.3g}" for span in run.positions)]
    return klds + [f"{found.score:.0%}" for found in run.retrieval]
