"""The catalog's README.md, which is also what a run prints."""

from collections import Counter
from collections.abc import Iterable, Sequence

from quantmill import text
from quantmill.catalog import fit_table, text_tables
from quantmill.jobs.measurement import shown_measurements
from quantmill.records.catalog import Catalog, Entry, ModelEntry
from quantmill.records.results import Speed

_SLOW_MARK = "†"
_PARTIAL_MARK = "‡"
_TRANSFORMERS_MARK = "§"


def render(catalog: Catalog) -> str:
    blocks = ["# Catalog"]
    for model in catalog.models:
        entries = [entry for entry in catalog.variants if entry.model == model.name]
        source = f"Source: {model.source}" + (f" at {model.commit[:12]}" if model.commit else "")
        if adapter := model.adapter:
            source += f", merged with {adapter.source}" + (f" at {adapter.commit[:12]}" if adapter.commit else "")
        blocks += [f"## {text.escape(model.name)}", text.escape(source), *measurements(model, entries)]
        if fit := fit_table.table(entries, [found for found in catalog.recommendations if found.model == model.name]):
            blocks += [f"### {fit.title}", text.table(fit.rows, fit.left), _bullets(fit.notes)]
    if catalog.warnings:
        blocks += ["## Warnings", _bullets(catalog.warnings)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def measurements(model: ModelEntry, entries: Sequence[Entry]) -> list[str]:
    """As blocks of Markdown, of which some may be empty."""
    blocks = [_table(entries), _bullets(_notes(model, entries))]
    for table in [*tables(entries), *text_tables.of(model, entries)]:
        blocks += [
            f"### {table.title}",
            text.table(table.rows, table.left) if table.rows else "",
            _bullets(table.notes),
        ]
    return blocks + _sweeps(entries)


def tables(entries: Sequence[Entry]) -> list[text.Table]:
    """Return the tables that the measurements show for one model's rows."""
    return [table for measurement in shown_measurements() for table in measurement.tables(entries)]


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {text.escape(line)}" for line in lines)


def _table(entries: Sequence[Entry]) -> str:
    titles, quality = text_tables.summary(entries)
    depths = list(dict.fromkeys(speed.depth for entry in entries for speed in entry.headline_speeds()))
    header = ["Variant", "Size", "bpw", *titles]
    for depth in depths:
        header += [f"{title} t/s" + (f" @{depth}" if depths != [0] else "") for title in ("Prefill", "Decode")]
    rows = [[*header, "Status"]]
    for entry in entries:
        name = f"{entry.name} ({entry.type})" if entry.method == "reference" and entry.type else entry.name
        cells = [name, text.size(entry.bytes), f"{entry.bpw:.2f}" if entry.bpw else ""]
        cells += quality[entry.name]
        for depth in depths:
            cells += _speed(next((speed for speed in entry.headline_speeds() if speed.depth == depth), None))
        rows.append([*cells, ", ".join([entry.status, *dict.fromkeys(flag.code for flag in entry.flags)])])
    return text.table(rows, left=(0, -1))


def _sweeps(entries: Sequence[Entry]) -> list[str]:
    """Every run, where there are more than the main table shows, with the machines side by side."""
    if all(entry.speed == entry.headline_speeds() and not entry.skipped_speed for entry in entries):
        return []
    machines = list(dict.fromkeys(run.hardware.describe() for entry in entries for run in entry.speed))
    marks = {machine: f" ({index + 1})" * (len(machines) > 1) for index, machine in enumerate(machines)}
    titles = ("Prefill t/s", "Decode t/s", "Peak memory", "Fastest")
    rows = [["Variant", "Depth", "Settings", *(title + marks[machine] for machine in machines for title in titles)]]
    for entry in entries:
        runs = {(run.depth, run.settings.describe(), run.hardware.describe()): run for run in reversed(entry.speed)}
        for depth, settings in dict.fromkeys((run.depth, run.settings.describe()) for run in entry.speed):
            rows.append([entry.name, str(depth), settings])
            for run in (runs.get((depth, settings, machine)) for machine in machines):
                peaks = {"RAM": run.peak_ram_bytes, "GPU": run.peak_gpu_bytes} if run else {}
                peak = ", ".join(f"{text.memory(size)} {where}" for where, size in peaks.items() if size)
                rows[-1] += [*_speed(run), peak, ", ".join(run.fastest) if run else ""]
    notes = [f"{mark} {machine}." for machine, mark in marks.items() if mark]
    notes += (
        f"Skipped {skip.settings.describe()}: {skip.reason}." for entry in entries for skip in entry.skipped_speed
    )
    return ["### Measured speed", text.table(rows, left=(0, 2)), _bullets(dict.fromkeys(notes))]


def _speed(found: Speed | None) -> list[str]:
    if found is None:
        return [""] * 2
    marks = _SLOW_MARK * bool(found.engine.missing_cpu_features) + _PARTIAL_MARK * bool(found.hardware.offload)
    marks += _TRANSFORMERS_MARK * bool(found.note)
    return [
        f"{found.prefill_tps:.1f} ± {found.prefill_stdev_tps:.1f} {marks}",
        f"{found.decode_tps:.1f} ± {found.decode_stdev_tps:.1f} {marks}",
    ]


def _notes(model: ModelEntry, entries: Sequence[Entry]) -> list[str]:
    notes = text_tables.notes(model, entries)
    if any(entry.name == model.smallest_passing for entry in entries):
        notes.append(f"{model.smallest_passing} is the smallest file that passes the gates.")
    speeds = [speed for entry in entries for speed in entry.headline_speeds()]
    for speed in speeds:
        notes.append(
            f"Speed ± standard deviation of {speed.repetitions} runs, for {speed.prompt} prompt and {speed.generate} "
            f"generated tokens, on {speed.hardware.describe()}."
        )
        if speed.fastest:
            notes.append("Each speed is that of the settings that decode fastest.")
        if missing := speed.engine.missing_cpu_features:
            notes.append(
                f"{_SLOW_MARK} This llama.cpp build lacks the machine's {', '.join(missing)} instructions, so it is "
                "slower than upstream's release (engine.release)."
            )
        if speed.hardware.offload:
            notes.append(f"{_PARTIAL_MARK} Only part of the model fitted on the GPUs; catalog.json has the placement.")
        if speed.note:
            notes.append(f"{_TRANSFORMERS_MARK} In {speed.engine.runtime}. {speed.note}.")
    notes += (
        f"In {run.engine.runtime} the source reads {run.prefill_tps:.1f} t/s and writes {run.decode_tps:.1f} t/s, "
        f"at depth {run.depth}, on {run.hardware.describe()}."
        for entry in entries
        for run in entry.source_speed
    )
    engines = [entry.engine for entry in entries] + [speed.engine for speed in speeds]
    engines += [found.engine for entry in entries for found in entry.divergence.values()]
    for engine in filter(None, engines):
        commit = f", commit {engine.commit}" if engine.commit and engine.commit not in engine.version else ""
        notes.append(f"Engine: {engine.runtime} {engine.version} ({engine.origin}{commit}), {engine.backend} backend.")
    if model.parity and not model.parity.mismatch:
        notes.append(
            f"The conversion has transformers' token ids, and its logits within {100 * model.parity.logit_error:.2g}%."
        )

    affected: dict[str, list[str]] = {}
    for entry in entries:
        remarks = [flag.message for flag in entry.flags]
        for reason, count in Counter(entry.tuning.plain_tensors.values() if entry.tuning else ()).items():
            remarks.append(f"{count} of its matrices got plain rounding, as {reason}")
        for remark in [*remarks, *([f"failed in {entry.error}"] if entry.error else [])]:
            affected.setdefault(remark, []).append(entry.name)
    return [*dict.fromkeys(notes), *(_sentence(names, remark) for remark, names in affected.items())]


def _sentence(names: Sequence[str], remark: str) -> str:
    return f"{', '.join(names)}: {remark}" + ("" if remark.endswith("?") else ".")
