"""Load a safetensors variant in this fresh process, and check it against the model that was saved."""

from quantmill.jobs.harness import Job, main
from quantmill.records.checkpoints import ReloadResult
from quantmill.records.results import FileResult


def run(job: Job) -> ReloadResult:
    from transformers import AutoTokenizer  # torch reads its thread count, which `main` sets, on import

    from quantmill.evaluate import reloading
    from quantmill.jobs.running import EvaluatedModel
    from quantmill.model.tokenizer import Tokenizer
    from quantmill.runtimes.transformers import loading

    folder, options, before = job.file("file"), EvaluatedModel(job).options, job.result("file", FileResult).probe
    assert before is not None
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=options["trust_remote_code"]))
    return reloading.check(loading.load(folder, **options), tokenizer, before)


if __name__ == "__main__":
    main(run)
