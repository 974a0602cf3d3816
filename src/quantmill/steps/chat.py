"""Check that a file of a chat model is prompted as its source is, and stops at the end of its turn."""

from quantmill.evaluate import chat, completion
from quantmill.jobs.harness import Job, main
from quantmill.jobs.running import EvaluatedModel, source_tokenizer
from quantmill.model import tokenizer
from quantmill.records.accuracy import ChatResult


def run(job: Job) -> ChatResult:
    with source_tokenizer(job, alone=EvaluatedModel(job).is_gguf) as source:
        return _check(job, source)


def _check(job: Job, source: tokenizer.Tokenizer) -> ChatResult:
    if not source.has_template:
        return ChatResult(has_template=False)
    with EvaluatedModel(job).backend() as (opener, own, context):
        problem = chat.prompt_problem(source, own)
        try:
            asked = chat.prompts(source if problem else own, context)
            with opener(completion.cache_size_for(asked)) as runtime:
                samples = chat.converse(runtime, own, asked)
                stopping = chat.stop_problem(source, runtime.end_tokens(), samples)
        except tokenizer.RejectedConversationError as error:
            return ChatResult(has_template=True, prompt_problem=f"the chat template refuses a plain question ({error})")
    return ChatResult(has_template=True, prompt_problem=problem, stop_problem=stopping, samples=samples)


if __name__ == "__main__":
    main(run)
