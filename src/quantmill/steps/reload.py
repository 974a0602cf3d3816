"""Load a safetensors variant in this fresh process, and check it against the model that was saved."""

from quantmill.records.checkpoints import ReloadResult
from quantmill.records.results import FileResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> ReloadResult:
    from transformers import AutoTokenizer  # torch reads its thread count, which `main` sets, on import

    from quantmill.evaluate import reloading
    from quantmill.model import loading
    from quantmill.model.tokenizer import Tokenizer
    from quantmill.steps.running import Subject

    folder, options, before = job.file("file"), Subject(job).options, job.result("file", FileResult).probe
    assert before is not None
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=options["trust_remote_code"]))
    return reloading.check(loading.load(folder, **options), tokenizer, before)


if __name__ == "__main__":
    main(run)
