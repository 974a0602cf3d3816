"""This module writes what `quantmill plan` and `lock --update` print."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from quantmill import paths, text
from quantmill.jobs.costs import Cost
from quantmill.records.jobs import Link, Spec
from quantmill.resources.forecast import File, Forecast
from quantmill.resources.timeline import Outcome


def plan(forecast: Forecast) -> str:
    rows = [["Model", "Variant", "Size", "bpw", "State"]]
    for file in forecast.files:
        mark = "" if file.made else "~"
        size = [mark + text.size(file.size_bytes), f"{mark}{file.bpw:.2f}"] if file.size_bytes else ["", ""]
        state = _state(file) + f": the smallest file is ~{text.size(file.smallest_bytes)}" * file.too_small
        rows.append([file.model, file.name, *size, state])
    steps = [["Step", "Jobs", "Disk", "Peak memory", "Time"]]
    steps += ([name, *_cells(costs)] for name, costs in forecast.steps.items())
    blocks = [text.table(rows, left=(0, 1, -1))]
    if forecast.placed:
        blocks += _on_named_machine(forecast)
    elif costs := [cost for some in forecast.steps.values() for cost in some]:
        disks = (
            f"Disk: ~{text.size(disk.needed_bytes)} in {disk.place}, where {text.size(disk.free_bytes)} is free"
            for disk in forecast.disks
        )
        totals = [
            *disks,
            *_budget(forecast),
            f"Peak memory: ~{text.memory(max(cost.memory_bytes for cost in costs))}",
            f"Time: {text.duration(sum(cost.seconds for cost in costs))} on {forecast.machine}, and the downloads",
        ]
        blocks += [
            text.table(steps),
            *_by_model(forecast),
            "\n".join(totals),
            "~ marks an estimate. Times can be off severalfold.",
        ]
    else:
        blocks.append("Everything is up to date.")
    return "\n\n".join(blocks + [f"warning: {warning}" for warning in forecast.warnings])


def _totals(costs: Sequence[Cost]) -> dict[str, Any]:
    return {
        "jobs": len(costs),
        "disk_bytes": sum(cost.disk_bytes for cost in costs),
        "peak_memory_bytes": max((cost.memory_bytes for cost in costs), default=0),
        "seconds": round(sum(cost.seconds for cost in costs)),
    }


def _cells(costs: Sequence[Cost]) -> list[str]:
    jobs, disk_bytes, memory_bytes, seconds = _totals(costs).values()
    disk = f"~{text.size(disk_bytes)}" if disk_bytes else ""
    return [str(jobs), disk, f"~{text.memory(memory_bytes)}", text.duration(seconds)]


def _by_model(forecast: Forecast) -> list[str]:
    rows = [[name, *_cells(costs)] for name, costs in forecast.models.items()]
    has_several = len({file.model for file in forecast.files}) > 1
    return [text.table([["Model", "Jobs", "Disk", "Peak memory", "Time"], *rows])] if rows and has_several else []


def _budget(forecast: Forecast) -> list[str]:
    if not forecast.budget:
        return []
    return [f"Peak disk: ~{text.size(forecast.peak_disk_bytes)} of max_disk's {text.size(forecast.budget.limit_bytes)}"]


def plan_json(
    forecast: Forecast, due: Sequence[Spec], outdated: Mapping[str, Sequence[Link]], audience: Sequence[str]
) -> str:
    """Return the plan for programs. docs/commands.md lists its fields."""
    files = [
        {"model": file.model, "name": file.name, "bytes": file.size_bytes, "bpw": file.bpw, "state": _state(file)}
        for file in forecast.files
    ]
    models = dict.fromkeys(file.model for file in forecast.files)
    placed = {
        job.spec.link.fingerprint: job.cost._asdict() | {"gpu_bytes": job.gpu_bytes, "verdict": job.outcome.words}
        for job in forecast.placed
    }
    content = {
        "schema_version": 1,
        "machine": forecast.machine,
        "files": files,
        "jobs": [{"step": spec.step, **spec.key, **placed.get(spec.link.fingerprint, {})} for spec in due],
        "outdated": [
            {"why": why, "jobs": [{"step": job.step, **job.key} for job in jobs]} for why, jobs in outdated.items()
        ],
        "steps": [{"name": name, **_totals(costs)} for name, costs in forecast.steps.items()],
        "models": [{"name": name, **_totals(forecast.models.get(name, []))} for name in models],
        "total": _totals([cost for costs in forecast.steps.values() for cost in costs]),
        "disks": [disk._asdict() for disk in forecast.disks],
        "peak_disk_bytes": forecast.peak_disk_bytes,
        "elapsed_seconds": forecast.elapsed_seconds,
        "audience": audience,
        "warnings": forecast.warnings,
    }
    return json.dumps(content, indent=2)


def _state(file: File) -> str:
    return "too small" if file.too_small else "made" if file.made else "to make"


def _on_named_machine(forecast: Forecast) -> list[str]:
    """Give each step the figures of its largest job and the outcome of its worst."""
    rows = [["Step", "Jobs", "GPUs", "GPU memory", "RAM", "Longest job", "Disk", "Verdict"]]
    for name in forecast.steps:
        own = [job for job in forecast.placed if job.spec.step == name]
        gpu_bytes, disk_bytes = max(job.gpu_bytes for job in own), sum(job.cost.disk_bytes for job in own)
        gpus = [str(max(job.gpus for job in own)), f"~{text.memory(gpu_bytes)}"] if gpu_bytes else ["", ""]
        ram, seconds = text.memory(max(job.cost.memory_bytes for job in own)), max(job.cost.seconds for job in own)
        disk, verdict = f"~{text.size(disk_bytes)}" if disk_bytes else "", max(job.outcome for job in own).words
        rows.append([name, str(len(own)), *gpus, f"~{ram}", text.duration(seconds), disk, verdict])
    fits = max(job.outcome for job in forecast.placed) <= Outcome.SPILLS
    totals = [
        f"{'Every job fits' if fits else 'Not every job fits'} {forecast.machine}.",
        f"Disk: ~{text.size(sum(disk.needed_bytes for disk in forecast.disks))}, with the downloads",
        f"Time: {text.duration(forecast.elapsed_seconds or 0)} with jobs side by side, and the downloads",
    ]
    caveat = "All of this is estimated, and the rates of a GPU are assumed. Times can be off severalfold."
    return [text.table(rows, left=(0, -1)), "\n".join(totals), caveat]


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
