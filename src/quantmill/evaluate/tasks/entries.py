"""This module sets each task score beside the reference's, and lays the scores out as a table."""

from collections.abc import Sequence
from statistics import fmean

from quantmill import text
from quantmill.maths import statistics
from quantmill.records.accuracy import Difference, TaskEntry, TaskResult
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Row
from quantmill.records.vllm import VLLM

SAME = "no measurable difference"


def task_entries(rows: Sequence[Row]) -> list[dict[str, TaskEntry]]:
    """Return each row's scores. A score is compared only with those of the same model and protocol."""
    results = [{name: found for name, link in row.tasks.items() if (found := link.find(TaskResult))} for row in rows]
    entries: list[dict[str, TaskEntry]] = [{} for _ in rows]
    for row, own, entry in zip(rows, results, entries, strict=True):
        for name, result in own.items():
            peers = [
                (other, theirs[name])
                for other, theirs in zip(rows, results, strict=True)
                if other.model == row.model and name in theirs and comparable(theirs[name], result)
            ]
            reference = next((theirs for other, theirs in peers if other.variant is None and row.variant), None)
            entry[name] = task_entry(result, reference, [theirs for _, theirs in peers], str(row.tasks[name].artifact))
    return entries


def comparable(one: TaskResult, other: TaskResult) -> bool:
    return (one.protocol, one.metric, one.bos_added) == (other.protocol, other.metric, other.bos_added)


def task_entry(result: TaskResult, reference: TaskResult | None, peers: Sequence[TaskResult], items: str) -> TaskEntry:
    sign = 1 if result.higher_is_better else -1
    return TaskEntry(
        **{field: value for field, value in result if field in TaskEntry.model_fields},
        items=items,
        at_chance=result.chance is not None and not statistics.beats_chance(result.score, result.n, result.chance),
        difference=_difference(result.item_scores, reference.item_scores, sign) if reference else None,
        rank=1 + sum(sign * peer.score > sign * result.score for peer in peers) if len(peers) > 1 else None,
    )


def _difference(scores: Sequence[float] | None, reference: Sequence[float] | None, sign: int) -> Difference | None:
    if not (scores and reference and (interval := statistics.paired_interval(scores, reference))):
        return None
    (low, high), changes = interval, [ours - theirs for ours, theirs in zip(scores, reference, strict=True)]
    return Difference(
        mean=fmean(changes),
        low=low,
        high=high,
        flipped=fmean(change != 0 for change in changes),
        verdict=SAME if low <= 0 <= high else "better" if sign * low > 0 else "worse",
    )


def table(entries: Sequence[Entry]) -> text.Table:
    rows = [["Task", "Variant", "Score", "Rank", "From the reference (95%)", "Flipped", "Verdict"]]
    notes = ["A score has its standard error. Differences are in points, and pair each item with the reference's."]
    for name in dict.fromkeys(name for entry in entries for name in entry.tasks):
        for entry in entries:
            if found := entry.tasks.get(name):
                rows.append([name, entry.name, _score(found), str(found.rank or ""), *_difference_cells(found)])
                notes.append(f"{name}: {_protocol(found)}.")
    if served := [e.name for e in entries if any(task.engine.runtime == VLLM for task in e.tasks.values())]:
        notes.append(f"vLLM gave the answers of {', '.join(served)}.")
    return text.Table("Tasks", rows, (0, 1, 6), list(dict.fromkeys(notes)))


def _score(task: TaskEntry) -> str:
    if task.chance is None:
        return f"{task.score:.4g}" + (f" ± {task.stderr:.2g}" if task.stderr else "")
    return f"{task.score:.1%}" + (f" ± {100 * task.stderr:.1f}" if task.stderr is not None else "")


def _difference_cells(task: TaskEntry) -> list[str]:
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
