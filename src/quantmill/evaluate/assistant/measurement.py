"""This measurement compares each file's answers to chat and tool prompts with the reference's."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from tqdm import tqdm

from quantmill import text
from quantmill.config.accuracy import ASSISTANT_GATES, Gates
from quantmill.errors import QuantmillError
from quantmill.evaluate import completion
from quantmill.evaluate.assistant import answer_checks, prompts
from quantmill.evaluate.likelihood import common_length
from quantmill.jobs.backend import TORCH
from quantmill.jobs.costs import LIBRARY_BYTES, Cost, Workload
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.jobs.tokenizers import hide_torch
from quantmill.maths import statistics
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer
from quantmill.records.accuracy import Sample
from quantmill.records.assistant import AssistantEntry, AssistantResult, Rate, Reply
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Row
from quantmill.runtimes.runtime import Opener

_OPENING_TOKENS, _SHOWN_FAULTS = 32, 3
_TITLES = {"agreement": "Agreement", "loop_rate": "Loops", "stop_rate": "Stops", "tool_calls": "Tool calls"}
_NOTE = (
    f"Agreement: how much of the reference's first {_OPENING_TOKENS} greedy tokens is matched before one differs. "
    "Tool calls: the share of the reference's calls that are made whole, and of the same tool. Intervals are 95%."
)


def interview(opener: Opener, tokenizer: Tokenizer, context: int, max_tokens: int) -> AssistantResult:
    """Put all the questions to a file. A model that can reason before it answers is asked not to."""
    if not tokenizer.has_template:
        return AssistantResult(note="it has no chat template")

    def rendered(question: str, tools: Any = None) -> str:
        return tokenizer.render(
            [{"role": "user", "content": question}], tools=tools, prompt=True, enable_thinking=False
        )

    try:
        texts = {question: rendered(question) for question in prompts.CHAT}
    except RejectedConversationError as error:
        return AssistantResult(note=f"its chat template refuses a plain question ({error})")
    try:
        offers = {question: rendered(question, prompts.TOOLS) for question in prompts.TOOL_REQUESTS}
    except RejectedConversationError:
        offers = {}
    texts |= {question: offer for question, offer in offers.items() if prompts.TOOLS[0]["function"]["name"] in offer}
    asked = [completion.Prompt(tokenizer.encode(each, special=True), max_tokens) for each in texts.values()]
    if (room := context - max(len(prompt.tokens) for prompt in asked)) < max_tokens:
        raise QuantmillError(
            f"evaluate.assistant.max_tokens: the model's context of {context} leaves {max(room, 0)} tokens after the "
            "longest prompt; lower it to that, or turn the measurement off"
        )
    with opener(size := completion.cache_size_for(asked)) as runtime:
        if runtime.walks:
            return AssistantResult(note="it is too large to generate with on this hardware")
        finished = completion.complete(runtime, asked, size, runtime.end_tokens())
        answers = dict(tqdm(finished, "Answering", len(asked), unit="answer"))
    replies = [_reply(question, answers[index], tokenizer) for index, question in enumerate(texts)]
    chat, tools = replies[: len(prompts.CHAT)], replies[len(prompts.CHAT) :]
    return AssistantResult(chat=chat, tools=tools, note=None if tools else "its chat template takes no tools")


def _reply(question: str, answer: completion.Completion, tokenizer: Tokenizer) -> Reply:
    written = tokenizer.decode(answer.tokens)
    return Reply(
        prompt=question,
        answer=written,
        stopped=answer.ended,
        opening=answer.tokens[:_OPENING_TOKENS],
        loops=not answer.ended and answer_checks.loops(answer.tokens),
        tool=answer_checks.called_tool(written),
    )


def compare(own: AssistantResult, reference: AssistantResult | None) -> AssistantEntry:
    """Give a file's figures. Without the reference's answers, it has only its loops and stops."""
    replies, theirs = [*own.chat, *own.tools], reference or AssistantResult()
    openings = {reply.prompt: reply.opening for reply in (*theirs.chat, *theirs.tools)}
    calls = {reply.prompt: reply.tool for reply in theirs.tools if reply.tool}
    agreed = [_agreement(reply.opening, openings[reply.prompt]) for reply in replies if reply.prompt in openings]
    faulty = (reply for reply in replies if not reply.stopped or reply.tool != calls.get(reply.prompt, reply.tool))
    no_calls = "the reference makes no tool call that can be read" if theirs.tools and not calls else None
    return AssistantEntry(
        agreement=_rate(agreed),
        loop_rate=_rate([reply.loops for reply in replies]),
        stop_rate=_rate([reply.stopped for reply in replies]),
        tool_calls=_rate([reply.tool == calls[reply.prompt] for reply in own.tools if reply.prompt in calls]),
        faults=[Sample(**reply.model_dump(include=set(Sample.model_fields))) for reply in faulty][:_SHOWN_FAULTS],
        note=own.note or no_calls,
    )


def _agreement(ours: Sequence[int], theirs: Sequence[int]) -> float:
    return 1.0 if ours == theirs else common_length(ours, theirs) / max(len(ours), len(theirs))


def _rate(scores: Sequence[float]) -> Rate | None:
    if not scores:
        return None
    low, high = statistics.share_interval(scores)
    return Rate(value=fmean(scores), low=low, high=high, n=len(scores))


def _rates(entry: Entry) -> dict[str, Rate]:
    return {name: rate for name in _TITLES if (rate := getattr(entry.assistant, name, None))}


class AssistantMeasurement(Measurement):
    name, position = "assistant", 3

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        if not (wanted := file.evaluate.assistant):
            return {}
        settings = {"max_tokens": wanted.max_tokens, "generates": True}
        return {self.name: [file.add(self.name, [], settings, **file.proven_inputs)]}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        results = [next((link.find(AssistantResult) for link in getattr(row, self.name, ())), None) for row in rows]
        references = {row.model: result for row, result in zip(rows, results, strict=True) if not row.variant}
        return [
            {self.name: own and compare(own, references[row.model])} for row, own in zip(rows, results, strict=True)
        ]

    def rejections(self, entry: Entry, gates: Gates) -> Iterator[str]:
        for gate in ASSISTANT_GATES:
            side, _, name = gate.partition("_")
            limit, rate = getattr(gates, gate), _rates(entry).get(name)
            if rate and limit is not None and (rate.value < limit if side == "min" else rate.value > limit):
                where = "below" if side == "min" else "above"
                yield f"its assistant's {name} is {rate.value:.3g}, {where} gates.{gate} of {limit:g}"

    def columns(self, entry: Entry) -> dict[str, Any]:
        return {f"assistant.{name}.{key}": value for name, rate in _rates(entry).items() for key, value in rate}

    def tables(self, entries: Sequence[Entry]) -> list[text.Table]:
        rows = [
            [entry.name, *(_cell(rates.get(name)) for name in _TITLES)] for entry in entries if (rates := _rates(entry))
        ]
        limited: dict[str, list[str]] = {}
        for entry in entries:
            if entry.assistant and entry.assistant.note:
                limited.setdefault(entry.assistant.note, []).append(entry.name)
        notes = [_NOTE] * bool(rows) + [f"{', '.join(names)}: {note}." for note, names in limited.items()]
        table = [["Variant", *_TITLES.values()], *rows] if rows else []
        return [text.Table("As an assistant", table, (0,), notes)] if notes else []

    def figures(self, entry: Entry) -> dict[str, tuple[float, float | None]]:
        return {f"assistant's {name}": (r.value, (r.high - r.low) / 4) for name, r in _rates(entry).items()}


def _cell(rate: Rate | None) -> str:
    return f"{rate.value:.0%} ({rate.low:.0%}-{rate.high:.0%})" if rate else ""


def _measure(job: Job) -> AssistantResult:
    """Have a file answer the chat and tool prompts."""
    if TORCH not in job.backend.capabilities:
        hide_torch()
    with job.backend.open(job) as (opener, tokenizer, context):
        return interview(opener, tokenizer, context, job.spec.settings["max_tokens"])


def _cost(work: Workload) -> Cost:
    """The answers are assumed to take a third of the tokens that they may, each as long as two tokens of a prompt."""
    most = work.spec.settings["max_tokens"]
    tokens = (len(prompts.CHAT) + len(prompts.TOOL_REQUESTS)) * (30 + 2 * most / 3)
    return Cost(0, LIBRARY_BYTES + work.loaded_bytes, 3 + work.running_seconds(tokens, passes=1.5 * most))


REGISTERED = (
    AssistantMeasurement(),
    JobKind(
        "assistant", ("model", "variant"), _measure, AssistantResult, _cost, gpu=GpuUse.WHOLE_MODEL, reads_weights=False
    ),
)
