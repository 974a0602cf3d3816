"""The catalog's README.md, which is also what a run prints. Columns are padded so that it reads in a terminal."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from quantmill.catalog.models import Catalog, Entry, ModelEntry
from quantmill.records.results import Divergence, Speed

_SLOW_MARK = "†"
_PARTIAL_MARK = "‡"


def render(catalog: Catalog) -> str:
    blocks = ["# Catalog"]
    for model in catalog.models:
        entries = [entry for entry in catalog.variants if entry.model == model.name]
        source = f"Source: {model.source}" + (f" at {model.commit[:12]}" if model.commit else "")
        blocks += [f"## {_escape(model.name)}", _escape(source), _table(entries), _bullets(_notes(model, entries))]
    if catalog.warnings:
        blocks += ["## Warnings", _bullets(catalog.warnings)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape(text: str) -> str:
    """An underscore inside a word, as in Q4_K_M, means nothing to Markdown."""
    return re.sub(r"[\\*|<]|\](?=[(\[])|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(line)}" for line in lines)


def _table(entries: Sequence[Entry]) -> str:
    corpora = list(dict.fromkeys(corpus for entry in entries for corpus in entry.divergence))
    depths = list(dict.fromkeys(speed.depth for entry in entries for speed in entry.speed))
    header = ["Variant", "Size", "bpw"]
    for corpus in corpora:
        header += [f"{title} {corpus}" if len(corpora) > 1 else title for title in ("KLD", "KLD p99", "Top-1", "PPL")]
    for depth in depths:
        header += [f"{title} t/s" + (f" @{depth}" if depths != [0] else "") for title in ("Prefill", "Decode")]
    rows = [[*header, "Status"]]
    for entry in entries:
        name = f"{entry.name} ({entry.type})" if entry.method == "reference" and entry.type else entry.name
        cells = [name, _size(entry.bytes), f"{entry.bpw:.2f}" if entry.bpw else ""]
        for corpus in corpora:
            cells += _quality(entry.divergence.get(corpus))
        for depth in depths:
            cells += _speed(next((speed for speed in entry.speed if speed.depth == depth), None))
        rows.append([*cells, ", ".join([entry.status, *(flag.code for flag in entry.flags)])])

    rows = [[_escape(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    text_columns = (0, len(widths) - 1)
    rows.insert(1, ["-" * width if i in text_columns else ":".rjust(width, "-") for i, width in enumerate(widths)])
    padded = (
        [cell.ljust(widths[i]) if i in text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        for row in rows
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def _size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return ""
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def _quality(found: Divergence | None) -> list[str]:
    if found is None:
        return [""] * 4
    kld = f"{found.kld:.3g}" + (f" ± {found.kld_stderr:.2g}" if found.kld_stderr else "")
    perplexity = f"{found.perplexity:.2f}" if found.perplexity < 1e6 else f"{found.perplexity:.2e}"
    return [kld, f"{found.kld_p99:.3g}", f"{found.top1:.1%}", perplexity]


def _speed(found: Speed | None) -> list[str]:
    if found is None:
        return [""] * 2
    marks = _SLOW_MARK * bool(found.engine.missing_cpu_features) + _PARTIAL_MARK * bool(found.hardware.offload)
    return [
        f"{found.prefill_tps:.1f} ± {found.prefill_stdev_tps:.1f} {marks}",
        f"{found.decode_tps:.1f} ± {found.decode_stdev_tps:.1f} {marks}",
    ]


def _notes(model: ModelEntry, entries: Sequence[Entry]) -> list[str]:
    notes = []
    scored = {corpus: found.tokens for entry in entries for corpus, found in entry.divergence.items()}
    if scored:
        sets = ", ".join(f"{tokens:,} tokens of {corpus}" for corpus, tokens in scored.items())
        notes.append(f"KLD from the reference, in nats ± standard error, on {sets}.")
    speeds = [speed for entry in entries for speed in entry.speed]
    for speed in speeds:
        notes.append(
            f"Speed ± standard deviation of {speed.repetitions} runs, for {speed.prompt} prompt and {speed.generate} "
            f"generated tokens, on {speed.hardware.describe()}."
        )
        if missing := speed.engine.missing_cpu_features:
            notes.append(
                f"{_SLOW_MARK} This llama.cpp build lacks the machine's {', '.join(missing)} instructions, so it is "
                "slower than one built here (engine.git or engine.source)."
            )
        if speed.hardware.offload:
            notes.append(f"{_PARTIAL_MARK} Only part of the model fitted on the GPUs; catalog.json has the placement.")
    engines = [entry.engine for entry in entries] + [speed.engine for speed in speeds]
    engines += [found.engine for entry in entries for found in entry.divergence.values()]
    for engine in filter(None, engines):
        commit = f", commit {engine.commit}" if engine.commit and engine.commit not in engine.version else ""
        notes.append(f"Engine: llama.cpp {engine.version} ({engine.origin}{commit}), {engine.backend} backend.")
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
