"""A job gets the tokenizer of its source model from a folder or from a GGUF."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from quantmill.jobs.harness import Job
from quantmill.model import folder, tokenizer
from quantmill.records.results import WeightsResult
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary


def hide_torch() -> None:
    """Keep transformers from importing torch in this process, which would take it seconds."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


@contextmanager
def source_tokenizer(job: Job, *, uses_torch: bool = False) -> Iterator[tokenizer.Tokenizer]:
    """Yield the tokenizer. Unless the job uses torch, that is hidden.

    A job that checks a file with an edited header gets the tokenizer that those edits describe.
    """
    model, template = job.result("weights", WeightsResult), None
    if job.spec.header:
        template = job.edits.template
        model = model.model_copy(update={"pin": job.edits.source}) if job.edits.is_revised else model
    if not (uses_torch or model.trust_remote_code):
        hide_torch()
    if model.pin.is_gguf:
        with open_vocabulary(job.engine, folder.gguf_of(model.pin)) as vocabulary:
            yield tokenizer.Tokenizer(vocabulary).with_template(template)
    else:
        yield tokenizer.load(model, job.spec.key["model"]).with_template(template)
