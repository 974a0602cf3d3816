"""This module chooses the draft to run beside a recommended file, from those that were measured with it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean

from quantmill.fit import advice, memory
from quantmill.fit.advice import Companion, Offer
from quantmill.fit.setup import Setup
from quantmill.records.catalog import Entry
from quantmill.records.speculative import Pair, Speculation

_LEAST_SPEEDUP = 1.05


def best_pair(entry: Entry, offers: Mapping[str, Offer], setup: Setup) -> Pair | None:
    """Return the draft that gains most on average, of those that gain at all and surely fit beside the file."""
    by_flags: dict[tuple[str, ...], list[Speculation]] = {}
    for run in entry.speculative:
        by_flags.setdefault(tuple(run.flags), []).append(run)
    own = offers[entry.model]
    for runs in sorted(by_flags.values(), key=_speedup, reverse=True):
        if _speedup(runs) >= _LEAST_SPEEDUP and (needed := _memory_bytes(runs[0], entry, offers, setup)):
            paired = own.candidates[entry.name].beside(Companion(needed, tuple(runs[0].flags)))
            if memory.fits(own.anatomy, paired.sizes, setup):
                command = advice.assess(own.anatomy, paired, setup).command
                names = runs[0].model_dump(include={"draft", "draft_variant"})
                return Pair(**names, speedup=_speedup(runs), command=command)
    return None


def _speedup(runs: Sequence[Speculation]) -> float:
    return geometric_mean(run.speedup for run in runs)


def _memory_bytes(run: Speculation, entry: Entry, offers: Mapping[str, Offer], setup: Setup) -> tuple[int, int] | None:
    """Estimate what a draft takes: its weights, a cache as long as the model's, and working memory of its own."""
    alone = replace(setup, devices=setup.devices[:1], cache_type="f16")
    if run.draft_variant is None:
        own = offers[entry.model]
        outline, sizes = own.outline, own.outline.tensor_bytes(own.tensor_types[entry.name])
        fixed_bytes = sum(sizes[t.name] for t in outline.tensors if (t.layer or 0) >= outline.loaded_layers)
        fixed_bytes += outline.number("nextn_predict_layers") * max(memory.kv_bytes(own.anatomy, alone))
        low, high = memory.working_bytes(own.anatomy, alone, head=True)
        return fixed_bytes + low, fixed_bytes + high
    draft = offers.get(run.draft)
    if not draft or run.draft_variant not in draft.candidates:
        return None
    file = draft.candidates[run.draft_variant]
    return memory.place(draft.anatomy, replace(file.sizes, companion_bytes=(0, 0)), alone)[0].total_bytes
