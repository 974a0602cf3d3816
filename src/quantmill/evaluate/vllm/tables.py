"""This module lays out what was done in vLLM, for the README, the site and the cards."""

from collections.abc import Iterator, Sequence

from quantmill import text
from quantmill.records.catalog import Entry
from quantmill.records.vllm import Check, Serving, TruncatedDivergence

_WORDS = {"loaded": "loaded and run", "selected": "kernel selection only", "refused": "refused", "unchecked": "not run"}
_SELECTED = (
    "Kernel selection only: vLLM built the model for other GPUs and took the shapes of its tensors, but computed "
    "nothing. Such a file's divergence and task scores are from transformers."
)


def checks(entries: Sequence[Entry]) -> Iterator[text.Table]:
    own = {entry.name: entry.vllm for entry in entries if entry.vllm}
    if all(check.status == "unchecked" for check in own.values()):
        if own:
            yield text.Table("In vLLM", [], (), [f"{', '.join(own)}: not run in vLLM, and not checked by it."])
        return
    corpora = list(dict.fromkeys(name for check in own.values() for name in check.divergence))
    titles = [f"{title} {name}" if corpora[1:] else title for name in corpora for title in ("KLD", "Top-1", "PPL")]
    rows = [["Variant", "Check", "Kernels", *titles]]
    for name, check in own.items():
        cells = (cell for corpus in corpora for cell in _quality(check.divergence.get(corpus)))
        rows.append([name, _WORDS[check.status], _kernels(check), *cells])
    notes = [
        f"KLD on {corpus} is a lower bound. vLLM reports its {found.logprobs} likeliest tokens, of which those that "
        f"could be compared hold {found.covered:.0%} of the reference's probability; all others count as one token."
        for corpus in corpora
        if (measured := [check.divergence[corpus] for check in own.values() if corpus in check.divergence])
        for found in [min(measured, key=lambda each: each.covered)]
    ]
    notes += [_SELECTED] * any(check.status == "selected" for check in own.values())
    notes += [f"{name} was not run: {check.reason}." for name, check in own.items() if check.status == "selected"]
    for engine in (check.engine for check in own.values() if check.engine):
        where = "choosing kernels" if engine.backend == "NONE" else f"{engine.backend} backend"
        notes.append(f"Engine: vLLM {engine.version} ({engine.origin}), {where}.")
    yield text.Table("In vLLM", rows, (0, 1, 2), list(dict.fromkeys(notes)))


def _kernels(check: Check) -> str:
    cards: dict[str, list[str]] = {}
    for name, card in check.cards.items():
        cards.setdefault("refused" if card.error else " + ".join(card.kernels) or "unquantized", []).append(name)
    return " + ".join(check.kernels) or "; ".join(f"{', '.join(names)}: {found}" for found, names in cards.items())


def _quality(found: TruncatedDivergence | None) -> list[str]:
    if found is None:
        return [""] * 3
    return [f"≥ {text.with_error(found.kld, found.kld_stderr)}", f"{found.top1:.1%}", f"{found.perplexity:.4g}"]


def serving(entries: Sequence[Entry]) -> Iterator[text.Table]:
    """Yield a table for each machine."""
    runs = [(entry.name, run) for entry in entries for run in entry.serving]
    for machine in dict.fromkeys(run.hardware.describe() for _, run in runs):
        own = [(name, run) for name, run in runs if run.hardware.describe() == machine]
        deep = any(run.depth for _, run in own)
        titles = ["Requests", "Throughput t/s", "Decode t/s each", "First token", "Whole answer", "Slowest"]
        rows = [[name, *[str(run.depth)] * deep, *_cells(run)] for name, run in own]
        notes = [
            f"On {machine}, in {run.repetitions} rounds of simultaneous requests with {run.prompt} prompt tokens, "
            f"and {run.generate} generated after the first. Throughput is of all requests, ± its standard deviation. "
            "Times are medians, but for the slowest, and leave out HTTP and tokenizing."
            for _, run in own
        ]
        notes += [f"{run.note}." for _, run in own if run.note]
        notes += [
            f"{name} ran in {run.pipeline_stages} pipeline stages." for name, run in own if run.pipeline_stages > 1
        ]
        header = ["Variant", *["Depth"] * deep, *titles]
        yield text.Table("Serving with vLLM", [header, *rows], (0,), list(dict.fromkeys(notes)))


def _cells(run: Serving) -> list[str]:
    times = (f"{seconds:.3g} s" for seconds in (run.first_token_seconds, run.latency_seconds, run.slowest_seconds))
    throughput = f"{run.throughput_tps:.1f} ± {run.throughput_stdev_tps:.1f}"
    return [str(run.concurrency), throughput, f"{run.decode_tps:.1f}", *times]
