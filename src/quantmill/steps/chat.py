"""Check that a file of a chat model is prompted as its source is, and stops at the end of its turn."""

from quantmill.engine.runtime import open_runtime
from quantmill.engine.vocabulary import open_vocabulary
from quantmill.evaluate import chat, completion
from quantmill.model import tokenizer
from quantmill.records.accuracy import ChatResult
from quantmill.records.results import WeightsResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> ChatResult:
    source = tokenizer.load(job.result("weights", WeightsResult), job.spec.key["model"])
    if not source.has_template:
        return ChatResult(has_template=False)
    with open_vocabulary(job.engine, job.file("file")) as vocabulary:
        own = tokenizer.Tokenizer(vocabulary)
        problem = chat.prompt_problem(source, own)
        try:
            asked = chat.prompts(source if problem else own, vocabulary.context)
            room = completion.room_for(asked)
            with open_runtime(
                job.engine, job.file("file"), length=room.tokens, sequences=room.sequences, shared=True
            ) as runtime:
                samples = chat.converse(runtime, own, asked)
                stopping = chat.stop_problem(source, runtime.end_tokens(), samples)
        except tokenizer.RejectedConversationError as error:
            return ChatResult(has_template=True, prompt_problem=f"the chat template refuses a plain question ({error})")
    return ChatResult(has_template=True, prompt_problem=problem, stop_problem=stopping, samples=samples)


if __name__ == "__main__":
    main(run)
