"""This module writes what `quantmill fit` prints."""

import textwrap
from collections.abc import Sequence

from quantmill import text
from quantmill.fit.servers import VLLM
from quantmill.records.fit import Answer, Report


def render(report: Report) -> str:
    asked = [answer for answer in report.variants if not answer.suggestion]
    others, first = report.variants[len(asked) :], asked[0]
    ram = f" and {report.ram_gib:g} GB of RAM" if report.ram_gib else ""
    blocks = [
        f"{report.model} ({report.architecture}, {report.parameters / 1e9:.3g}B parameters) with {first.engine} on "
        f"{first.gpus}{ram}: {first.sequences} x {first.context} tokens, {first.cache_type} cache",
        _table(report, asked),
    ]
    if best := next((answer for answer in asked if answer.name == report.best), None):
        blocks += [f"Run {best.name}, {_reason(report, best, asked)}:\n{best.command}", _devices(best)]
        blocks += [_trade(answer, best) for answer in asked if answer.name in report.trades]
        blocks += ["A larger file fits after any one of these changes:"] * bool(others)
    else:
        smallest = min(asked, key=lambda answer: answer.file_bytes)
        blocks += [f"Nothing asked for surely fits. {smallest.name} would need:", _devices(smallest)]
        blocks.append("Any one of these changes is enough:" if others else "No single change is enough.")
    if others:
        blocks += [_table(report, others), "\n".join(f"# With {other.suggestion}\n{other.command}" for other in others)]
    if not report.ram_gib and any(other.offload for other in others):
        blocks.append("Give --ram to see each type with its least offload, and the best that the whole machine runs.")
    return "\n\n".join([*blocks, _legend(report), *(f"warning: {warning}" for warning in report.warnings)])


def _reason(report: Report, best: Answer, asked: Sequence[Answer]) -> str:
    """Say why a variant is the one to run."""
    offloads = {answer.offload for answer in asked if answer.verdict in ("headroom", "fits")}
    usable = f"{report.min_decode_tps:g} tokens/s (--min-speed)"
    if not report.ram_gib or offloads == {None}:
        return f"the largest of these that surely fits{_need(report, best)}"
    if not best.offload:
        return "the largest of these that the GPU holds alone"
    if best.decode_tps >= report.min_decode_tps:
        return f"with {best.offload}. It is the largest of these that fits and writes {usable}"
    if len(offloads) == 1:
        return f"with {best.offload}. It is the largest of these that surely fits"
    return f"with {best.offload}. None of these writes {usable}, and it is the largest of the fastest"


def _trade(answer: Answer, best: Answer) -> str:
    gain = "Larger and slower" if answer.file_bytes > best.file_bytes else "Smaller and faster"
    rates = [text.rate(each.decode_tps, measured=each.speed_source == "measured") for each in (answer, best)]
    where = f"with {answer.offload}" if answer.offload else "all on the GPU"
    return f"{gain}: {answer.name}, {where}, writes {rates[0]} tokens/s against {rates[1]}:\n{answer.command}"


def _need(report: Report, answer: Answer) -> str:
    """Return the condition on which a verdict rests if the host's RAM was not given."""
    if report.ram_gib or not answer.ram_needed_bytes or answer.verdict == "does not fit":
        return ""
    return f" if {text.memory(answer.ram_needed_bytes)} of RAM is free"


def _table(report: Report, answers: Sequence[Answer]) -> str:
    titles = ["Variant", "File", "Cache", "Memory", "Verdict", "Offload", "Longest context"]
    rows = [[*titles, "Decode, empty", "Decode, full", "Ceiling", "Prefill", "Request"]]
    for answer in answers:
        capped = " (model's limit)" * (answer.longest_context == report.native_context)
        rows.append(
            [
                answer.name + f", {answer.suggestion}" * bool(answer.suggestion),
                "~" * (answer.file_source == "estimated") + text.size(answer.file_bytes),
                text.memory(answer.kv_bytes + answer.recurrent_bytes),
                text.memory(*answer.total_bytes),
                answer.verdict + _need(report, answer),
                answer.offload_flags,
                f"{answer.longest_context or 'none'}{capped}",
                *_speeds(answer),
            ]
        )
    if any(answer.offload for answer in answers):
        return text.table(rows, left=(0, 4, 5))
    return text.table([row[:5] + row[6:] for row in rows], left=(0, 4))


def _speeds(answer: Answer) -> list[str]:
    if answer.empty_decode_tps is None:
        return [""] * 5
    measured = answer.speed_source == "measured"
    return [
        text.rate(answer.empty_decode_tps, measured=answer.empty_speed_source == "measured"),
        text.rate(answer.decode_tps, measured=measured),
        text.rate(answer.ceiling_tps, measured=False),
        text.rate(answer.prefill_tps, measured=measured),
        text.duration(answer.latency_seconds),
    ]


def _devices(answer: Answer) -> str:
    rows = [["Device", "Layers", "Weights", "Cache", "Working memory", "Usable"]]
    gpus = [use for use in answer.devices if use.name != "host"]
    with_head = answer.devices[-1] if answer.gpu_layers == 0 else gpus[-1]
    for use in answer.devices:
        has_head = use is with_head or answer.engine == VLLM
        layers = f"{use.layers - 1} and the head" if has_head else str(use.layers)
        sizes = [text.memory(use.weight_bytes), text.memory(use.cache_bytes), text.memory(*use.working_bytes)]
        rows.append([use.name, layers, *sizes, text.memory(use.capacity_bytes) if use.capacity_bytes else ""])
    return text.table(rows)


def _legend(report: Report) -> str:
    reader = f", read on {report.prefill_gpus}," if report.prefill_gpus else ""
    legend = (
        "~ marks an estimate, and memory always is one. Decode is the speed of writing each answer, with an empty and "
        "a full context, and prefill that of reading a prompt, in tokens/s. The ceiling is what bandwidth alone "
        f"allows. A request has {report.prompt} tokens of prompt{reader} and {report.answer} of answer."
    )
    if any(answer.ram_needed_bytes for answer in report.variants):
        legend += f" The host's RAM is taken to give {report.ram_bandwidth_gbs:g} GB/s (--ram-bandwidth)."
        legend += " A longest context is for the offload beside it."
    return textwrap.fill(legend, 116)
