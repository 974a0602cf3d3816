"""This measurement checks that a file is prompted as its source is, and stops at the end of its turn."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pydantic import Field
from tqdm import tqdm

from quantmill.evaluate import completion
from quantmill.evaluate.likelihood import common_length
from quantmill.jobs.backend import TORCH
from quantmill.jobs.costs import LIBRARY_BYTES, PYTHON_BYTES, Cost, Workload
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.jobs.tokenizers import source_tokenizer
from quantmill.model.tokenizer import Messages, RejectedConversationError, Tokenizer
from quantmill.records.accuracy import ENDLESS, OTHER_TOKENS, ChatResult, Sample
from quantmill.records.catalog import Entry, Flag
from quantmill.records.jobs import Row
from quantmill.runtimes.runtime import Runtime

QUESTIONS = (
    "What is the capital of France? Answer in one sentence.",
    "Translate into German: The weather is nice today.",
    "What is 12 times 11? Answer briefly.",
)
_MOST_TOKENS = 512
_CONVERSATIONS: list[Messages] = [
    [{"role": "user", "content": QUESTIONS[0]}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTIONS[1]}],
    [
        {"role": "user", "content": "Wie heißt 東京 auf Englisch?"},
        {"role": "assistant", "content": "Tokyo."},
        {"role": "user", "content": "And this?\n\n    x = 1"},
    ],
]


def prompt_problem(source: Tokenizer, file: Tokenizer) -> str | None:
    if not file.has_template:
        return "it has no chat template, though its source has one"
    for turns in _CONVERSATIONS:
        try:
            text, tokens = source.render(turns, prompt=True), source.conversation(turns, prompt=True)
        except RejectedConversationError:  # Some templates take no system turn.
            continue
        try:
            own_text, own_tokens = file.render(turns, prompt=True), file.conversation(turns, prompt=True)
        except RejectedConversationError as error:
            return f"its chat template fails on a conversation that the source's takes ({error})"
        if own_tokens == tokens:
            continue
        if source.encode(own_text, special=False) != source.encode(text, special=False):
            at = next((i for i, (a, b) in enumerate(zip(own_text, text, strict=False)) if a != b), -20)
            return f"its chat template writes {own_text[at:][:30]!r} where the source's writes {text[at:][:30]!r}"
        at = common_length(own_tokens, tokens)
        where = source.decode(tokens[at : at + 4])
        cause = _cause(source, file, own_text)
        return f"a chat prompt {OTHER_TOKENS} than from the source, from {where!r} on, {cause}"
    return None


def _cause(source: Tokenizer, file: Tokenizer, text: str) -> str:
    """Say why two tokenizers split a prompt differently, and what cures it."""

    def space_after(tokenizer: Tokenizer, token: str) -> int:
        return tokenizer.decode(tokenizer.encode(f"{token}a", special=False)).count(" ")

    for token in source.stripping_tokens():
        before, after = rf"\s{re.escape(token.content)}", rf"{re.escape(token.content)}\s"
        if (token.lstrip and re.search(before, text)) or (token.rstrip and re.search(after, text)):
            return (
                f"since {token.content} has {'rstrip' if token.rstrip else 'lstrip'} in tokenizer.json and swallows "
                "whitespace, which llama.cpp keeps; give the model a `chat_template` without whitespace beside it"
            )
    markers = [token for token in source.added_tokens().values() if token in text]
    if any(space_after(file, token) > space_after(source, token) for token in markers):
        return (
            "since llama.cpp puts a space after each special token; if the file is only for chats, set "
            "`metadata: {tokenizer.ggml.add_space_prefix: false}` on the model"
        )
    return "since the tokenizers differ; check that the model's tokenizer files belong together, or try a newer engine"


def prompts(tokenizer: Tokenizer, context: int) -> list[completion.Prompt]:
    """Return the questions as chat prompts. A model that can reason before it answers is asked not to."""
    texts = [tokenizer.render([{"role": "user", "content": q}], prompt=True, enable_thinking=False) for q in QUESTIONS]
    encoded = [tokenizer.encode(text, special=True) for text in texts]
    return [completion.Prompt(tokens, max(1, min(_MOST_TOKENS, context - len(tokens)))) for tokens in encoded]


def converse(runtime: Runtime, tokenizer: Tokenizer, asked: Sequence[completion.Prompt]) -> list[Sample]:
    size, ends = completion.cache_size_for(asked), runtime.end_tokens()
    with tqdm(desc="Answering", total=max(prompt.max_tokens for prompt in asked), unit="token") as progress:
        answers = dict(completion.complete(runtime, asked, size, ends, progress.update))
    return [
        Sample(prompt=question, answer=tokenizer.decode(answers[index].tokens), stopped=answers[index].ended)
        for index, question in enumerate(QUESTIONS)
    ]


def stop_problem(source: Tokenizer, ends: Collection[int], samples: Sequence[Sample]) -> str | None:
    if (markers := source.turn_ends()) and not set(markers) & set(ends):
        return f"the engine does not stop at {source.decode(markers[:1])}, which ends a turn"
    if missed := [token for token in source.stop_tokens() if token not in ends]:
        return f"the engine does not stop at {source.decode(missed[:1])}, at which the source's settings end generation"
    if endless := sum(not sample.stopped for sample in samples):
        return f"{endless} of {len(samples)} answers to short questions {ENDLESS}"
    return None


def _check(job: Job) -> ChatResult:
    with source_tokenizer(job, uses_torch=TORCH in job.backend.capabilities) as source:
        if not source.has_template:
            return ChatResult(has_template=False)
        with job.backend.open(job) as (opener, own, context):
            problem = prompt_problem(source, own)
            try:
                asked = prompts(source if problem else own, context)
                with opener(completion.cache_size_for(asked)) as runtime:
                    samples = [] if runtime.walks else converse(runtime, own, asked)
                    stopping = stop_problem(source, runtime.end_tokens(), samples)
            except RejectedConversationError as error:
                problem = f"the chat template refuses a plain question ({error})"
                return ChatResult(has_template=True, prompt_problem=problem)
    return ChatResult(has_template=True, prompt_problem=problem, stop_problem=stopping, samples=samples)


def _cost(work: Workload) -> Cost:
    """The answers are assumed to take half of the tokens that they may, each as long as six tokens of a prompt."""
    seconds = 3 + work.running_seconds(3 * _MOST_TOKENS, passes=_MOST_TOKENS // 2)
    return Cost(0, PYTHON_BYTES + LIBRARY_BYTES + work.backend.memory_bytes(work), seconds)


def _checks_reference(file: PlannedFile) -> bool:
    """Say whether the reference is checked. It always is before a release or beside edited headers.

    A variant is rejected for a fault only if its reference is known to lack it.
    """
    model = file.model
    is_edited = model.config.metadata or model.config.chat_template
    return bool(dict(file.evaluate)["run_reference"] or model.plan.config.publish or is_edited)


class Chat(Measurement):
    name, position = "chat", 3
    new_keys = {
        name: (
            bool,
            Field(True, description="Check that each file of a chat model is prompted and stops as it should."),
        )
    }

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        if not (file.variant or _checks_reference(file)):
            return {}
        source = {"weights": file.model.weights, "engine": file.model.proven["engine"]}
        return {self.name: file.add("chat", [], **file.proven_inputs | source)} if self.setting(file) else {}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        results = (row.chat.find(ChatResult) if row.chat else None for row in rows)
        return [{self.name: result if result and result.has_template else None} for result in results]

    def flags(self, entry: Entry) -> Iterator[Flag]:
        if entry.chat and entry.chat.prompt_problem:
            yield Flag(code="chat-prompt", message=entry.chat.prompt_problem)
        if entry.chat and entry.chat.stop_problem:
            yield Flag(code="chat-stop", message=entry.chat.stop_problem)


REGISTERED = (
    Chat(),
    JobKind("chat", ("model", "variant"), _check, ChatResult, _cost, gpu=GpuUse.WHOLE_MODEL, reads_weights=False),
)
