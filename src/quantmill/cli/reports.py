"""This module writes what `quantmill fit`, `plan` and `lock --update` print."""

from collections import Counter
from collections.abc import Sequence

from quantmill import paths, text
from quantmill.records.fit import Answer, Report
from quantmill.records.jobs import Link
from quantmill.resources.forecast import Forecast


def fit(report: Report) -> str:
    asked = [answer for answer in report.variants if not answer.suggestion]
    others, first = report.variants[len(asked) :], asked[0]
    blocks = [
        f"{report.model} ({report.architecture}, {report.parameters / 1e9:.3g}B parameters) with {first.engine} on "
        f"{first.gpus}: {first.sequences} x {first.context} tokens, {first.cache_type} cache",
        _answers(asked, [answer.name for answer in asked]),
    ]
    fitting = [answer for answer in asked if answer.verdict in ("headroom", "fits")]
    if others:
        labels = [f"{answer.name}, {answer.suggestion}" for answer in others]
        blocks += ["Nothing asked for surely fits. These do:", _answers(others, labels)]
    elif not fitting:
        blocks.append("Nothing asked for surely fits, and no single change makes it fit.")
    shown = max(fitting, key=lambda answer: answer.file_bytes) if fitting else (others or asked)[0]
    rows = [["Device", "Layers", "Weights", "Cache", "Working memory", "Usable"]]
    for use in shown.devices:
        sizes = [text.memory(use.weight_bytes), text.memory(use.cache_bytes), text.memory(*use.working_bytes)]
        rows.append([use.name, str(use.layers), *sizes, text.memory(use.capacity_bytes) if use.capacity_bytes else ""])
    blocks += [", ".join(filter(None, [shown.name, shown.suggestion])) + ":", text.table(rows)]
    blocks.append("\n".join(answer.command for answer in ([shown] if fitting else others or [shown])))
    reader = f", read on {report.prefill_gpus}" if report.prefill_gpus else ""
    blocks.append(
        "~ marks an estimate, and memory always is one. Speeds are in tokens/s with the context full, and the ceiling\n"
        f"is what bandwidth alone allows. A request has {report.prompt} tokens of prompt{reader} "
        f"and {report.answer} of answer."
    )
    return "\n\n".join(blocks + [f"warning: {warning}" for warning in report.warnings])


def _answers(answers: Sequence[Answer], labels: Sequence[str]) -> str:
    rows = [
        ["Variant", "File", "Cache", "Memory", "Verdict", "Longest context", "Decode", "Ceiling", "Prefill", "Request"]
    ]
    for answer, label in zip(answers, labels, strict=True):
        measured = answer.speed_source == "measured"
        rows.append(
            [
                label,
                "~" * (answer.file_source == "estimated") + text.size(answer.file_bytes),
                text.memory(answer.kv_bytes + answer.recurrent_bytes),
                text.memory(*answer.total_bytes),
                answer.verdict,
                str(answer.longest_context or "none"),
                text.rate(answer.decode_tps, measured=measured),
                text.rate(answer.ceiling_tps, measured=False),
                text.rate(answer.prefill_tps, measured=measured),
                text.duration(answer.latency_seconds),
            ]
        )
    return text.table(rows, left=(0, 4))


def plan(forecast: Forecast) -> str:
    rows = [["Model", "Variant", "Size", "bpw", "State"]]
    for file in forecast.files:
        mark = "" if file.made else "~"
        size = [mark + text.size(file.size_bytes), f"{mark}{file.bpw:.2f}"] if file.size_bytes else ["", ""]
        state = "made" if file.made else "to make"
        if file.too_small:
            state = f"too small: the smallest file is ~{text.size(file.smallest_bytes)}"
        rows.append([file.model, file.name, *size, state])
    steps = [["Step", "Jobs", "Disk", "Peak memory", "Time"]]
    for name, costs in forecast.steps.items():
        disk_bytes = sum(cost.disk_bytes for cost in costs)
        peak = "~" + text.memory(max(cost.memory_bytes for cost in costs))
        seconds = text.duration(sum(cost.seconds for cost in costs))
        steps.append([name, str(len(costs)), f"~{text.size(disk_bytes)}" if disk_bytes else "", peak, seconds])
    blocks = [text.table(rows, left=(0, 1, -1))]
    if costs := [cost for some in forecast.steps.values() for cost in some]:
        disks = (
            f"Disk: ~{text.size(disk.needed_bytes)} in {disk.place}, where {text.size(disk.free_bytes)} is free"
            for disk in forecast.disks
        )
        totals = [
            *disks,
            f"Peak memory: ~{text.memory(max(cost.memory_bytes for cost in costs))}",
            f"Time: {text.duration(sum(cost.seconds for cost in costs))} on {forecast.machine}, and the downloads",
        ]
        blocks += [text.table(steps), "\n".join(totals), "~ marks an estimate. Times can be off severalfold."]
    else:
        blocks.append("Everything is up to date.")
    return "\n\n".join(blocks + [f"warning: {warning}" for warning in forecast.warnings])


def rebuilds(jobs: Sequence[Link]) -> str:
    """Describe the finished jobs that the next run does again."""
    if not jobs:
        return "Nothing will be rebuilt."
    lines = ["The next run does these again:"]
    for model in dict.fromkeys(job.key.get("model") for job in jobs):
        own = [job for job in jobs if job.key.get("model") == model]
        made = [job.key.get("variant", paths.REFERENCE_NAME) for job in own if job.kind.format]
        steps = ", ".join(f"{step} ({count})" for step, count in Counter(job.step for job in own).items())
        lines.append(f"- {f'{model}: ' if model else ''}{steps}" + f"; rebuilding {', '.join(made)}" * bool(made))
    return "\n".join(lines)
