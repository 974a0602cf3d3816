"""This module words how a catalog's files fit its machines, and which one to run, for its README and the cards."""

from collections.abc import Sequence

from quantmill import text
from quantmill.fit.servers import SERVERS
from quantmill.records.catalog import Alternative, Entry, Recommendation
from quantmill.records.fit import Fit


def machine(found: Fit | Recommendation) -> str:
    """Name the hardware, with all but the context that sets it apart from another machine of the catalog."""
    parts = [f"{found.ram_gib:g} GB of RAM"] if found.ram_gib else []
    parts += [f"{found.sequences} sequences"] * (found.sequences > 1)
    parts += [f"a {found.cache_type} cache"] * (found.cache_type != "f16")
    return f"{found.gpus} with {' and '.join(parts)}" if parts else found.gpus


def table(entries: Sequence[Entry], recommendations: Sequence[Recommendation]) -> text.Table | None:
    fitted = [entry for entry in entries if entry.fit]
    if not fitted:
        return None
    places = list(dict.fromkeys((machine(fit), fit.context) for entry in fitted for fit in entry.fit))
    rows = [["Variant", *(f"{name}, {context} tokens" for name, context in places)]]
    for entry in fitted:
        cells = {(machine(fit), fit.context): _cell(fit) for fit in entry.fit}
        name = f"{entry.name} ({SERVERS[entry.fit[0].engine].title})" if entry.quantization else entry.name
        rows.append([name, *(cells.get(place, "") for place in places)])
    notes = ["Memory is estimated, and so is a decode speed that is marked ~."]
    servers = (SERVERS[engine] for engine in dict.fromkeys(fit.engine for entry in fitted for fit in entry.fit))
    notes += [f"{server.caveat[0].upper()}{server.caveat[1:]}." for server in servers if server.caveat]
    notes += [recommendation(one) for found in recommendations for one in (found, *found.other_engines)]
    return text.Table("Fit", rows, tuple(range(len(rows[0]))), notes)


def _cell(fit: Fit) -> str:
    if fit.verdict == "does not fit":
        return fit.verdict
    decode = text.rate(fit.decode_tps, measured=fit.speed_source == "measured")
    return f"{fit.verdict}{' partly in RAM' if fit.offload else ''}, {decode} t/s"


def recommendation(found: Recommendation) -> str:
    """Say which file to run on a machine and what else could be, or that none fits and what would."""
    where = f"With {SERVERS[found.engine].title} on {machine(found)} at {found.context} tokens"
    if not found.variant or found.change:
        ways = "; ".join(_way(other) for other in found.alternatives)
        return f"{where}, nothing fits." + f" Any one of these does: {ways}." * bool(ways)
    said = f"{where}, run {found.variant}"
    if pair := found.speculative:
        draft = f"{pair.draft} {pair.draft_variant}" if pair.draft_variant else "its prediction layers"
        said += f" with {draft} as a draft, which made it {pair.speedup:.2f} times as fast where it was measured"
    elif found.offload or found.trades:
        said += f" with {found.offload}" * bool(found.offload) + _pace(found.decode_tps)
    trades = "; ".join(_way(other) for other in found.trades)
    return f"{said}.{_served(found)}" + f" To trade quality against speed: {trades}." * bool(trades)


def _way(other: Alternative) -> str:
    ram = f", which takes {text.memory(other.ram_needed_bytes)} of RAM" if other.ram_needed_bytes else ""
    return f"{other.variant} with {other.change}{ram}{_pace(other.decode_tps)}"


def _pace(decode_tps: float | None) -> str:
    return f", at {text.rate(decode_tps, measured=False)} t/s" if decode_tps else ""


def _served(found: Recommendation) -> str:
    """Say how fast vLLM served the recommended file, or that it has never run it."""
    if not found.serving:
        return " It has not been run in vLLM." * (found.vllm_status not in (None, "loaded"))
    rates = ", ".join(f"{run.throughput_tps:.1f} t/s for {run.concurrency}" for run in found.serving)
    return f" On {found.serving[0].hardware.describe()}, vLLM was measured to write {rates} requests at once."
