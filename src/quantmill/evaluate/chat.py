"""Whether a file is prompted as its source is, and stops at the end of its turn."""

from collections.abc import Collection, Sequence

from quantmill.evaluate import completion
from quantmill.evaluate.likelihood import common_length
from quantmill.model.tokenizer import Messages, RejectedConversationError, Tokenizer
from quantmill.records.accuracy import Sample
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
        except RejectedConversationError:  # some templates take no system turn
            continue
        try:
            own_text, own_tokens = file.render(turns, prompt=True), file.conversation(turns, prompt=True)
        except RejectedConversationError as error:
            return f"its chat template fails on a conversation that the source's takes ({error})"
        if own_tokens == tokens:
            continue
        if own_text != text:
            at = next((i for i, (a, b) in enumerate(zip(own_text, text, strict=False)) if a != b), -20)
            return f"its chat template writes {own_text[at:][:30]!r} where the source's writes {text[at:][:30]!r}"
        at = common_length(own_tokens, tokens)
        return f"a chat prompt gets other tokens than from the source, from {source.decode(tokens[at : at + 4])!r} on"
    return None


def prompts(tokenizer: Tokenizer, context: int) -> list[completion.Prompt]:
    """A model that can reason first is asked not to."""
    texts = [tokenizer.render([{"role": "user", "content": q}], prompt=True, enable_thinking=False) for q in QUESTIONS]
    encoded = [tokenizer.encode(text, special=True) for text in texts]
    return [completion.Prompt(tokens, max(1, min(_MOST_TOKENS, context - len(tokens)))) for tokens in encoded]


def converse(runtime: Runtime, tokenizer: Tokenizer, asked: Sequence[completion.Prompt]) -> list[Sample]:
    answers = dict(completion.complete(runtime, asked, completion.cache_size_for(asked), runtime.end_tokens()))
    return [
        Sample(prompt=question, answer=tokenizer.decode(answers[index].tokens), stopped=answers[index].ended)
        for index, question in enumerate(QUESTIONS)
    ]


def stop_problem(source: Tokenizer, ends: Collection[int], samples: Sequence[Sample]) -> str | None:
    if (markers := source.turn_ends()) and not set(markers) & set(ends):
        return f"the engine does not stop at {source.decode(markers[:1])}, which ends a turn"
    if endless := sum(not sample.stopped for sample in samples):
        return f"{endless} of {len(samples)} answers to short questions did not end"
    return None
