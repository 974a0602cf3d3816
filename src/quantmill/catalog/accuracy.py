"""Task scores beside the reference's, and the flags and rejections that follow from a row's measurements."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from quantmill.config.accuracy import Gates
from quantmill.maths import statistics
from quantmill.records.accuracy import ChatResult, Difference, TaskEntry, TaskResult
from quantmill.records.catalog import Flag
from quantmill.records.jobs import Row
from quantmill.records.results import Divergence

SAME = "no measurable difference"


def task_entries(rows: Sequence[Row]) -> list[dict[str, TaskEntry]]:
    """For each row. A score is set against those of the same model and protocol only."""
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


def flags(tasks: Mapping[str, TaskEntry], chat: ChatResult | None) -> Iterator[Flag]:
    if guessed := [name for name, task in tasks.items() if task.at_chance]:
        yield Flag(code="chance", message=f"its score on {', '.join(guessed)} is not measurably above chance")
    if chat and chat.prompt_problem:
        yield Flag(code="chat-prompt", message=chat.prompt_problem)
    if chat and chat.stop_problem:
        yield Flag(code="chat-stop", message=chat.stop_problem)


def rejections(gates: Gates, divergence: Mapping[str, Divergence], tasks: Mapping[str, TaskEntry]) -> Iterator[str]:
    """A gate goes by the measured figure. Its interval would let more pass the fewer items there are."""
    for corpus, found in divergence.items():
        if gates.max_kld is not None and found.kld > gates.max_kld:
            yield f"its KLD on {corpus} is {found.kld:.3g}, above gates.max_kld of {gates.max_kld:g}"
    for name, task in tasks.items():
        if gates.max_task_drop is not None and task.difference and task.chance is not None:
            drop = task.difference.mean * (-1 if task.higher_is_better else 1)
            if round(drop, 9) > gates.max_task_drop:
                yield f"it loses {drop:.3g} on {name}, above gates.max_task_drop of {gates.max_task_drop:g}"
