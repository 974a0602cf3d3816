"""The file that a job measures, on the runtime that users load it with."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from quantmill.evaluate.tasks import backends
from quantmill.jobs.harness import Job
from quantmill.model import folder, tokenizer
from quantmill.model.tokenizer import Tokenizer
from quantmill.records.results import EngineInfo, FileResult, WeightsResult
from quantmill.runtimes.llamacpp.runtime import open_scorers
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary
from quantmill.runtimes.runtime import Opener, Runtime


@dataclass
class EvaluatedModel:
    job: Job

    @property
    def is_gguf(self) -> bool:
        return self.job.spec.parents["file"].step != "checkpoint"

    @cached_property
    def options(self) -> dict[str, Any]:
        """For transformers."""
        from quantmill.runtimes.transformers import loading

        dtype = loading.measuring_dtype(self.job.result("file", FileResult).parameters)
        return {"dtype": dtype, "trust_remote_code": self.job.result("weights", WeightsResult).trust_remote_code}

    @cached_property
    def info(self) -> EngineInfo:
        if self.is_gguf:
            return self.job.engine.info
        from quantmill.runtimes.transformers import loading

        return loading.engine_info(self.options["dtype"])

    @contextmanager
    def scorers(self, length: int) -> Iterator[Sequence[Runtime]]:
        if self.is_gguf:
            with open_scorers(self.job.engine, self.job.file("file"), length) as runtimes:
                yield runtimes
        else:
            from quantmill.runtimes.transformers import loading
            from quantmill.runtimes.transformers.runtime import TransformersRuntime

            yield [TransformersRuntime(loading.load(self.job.file("file"), **self.options))]

    def backend(self) -> AbstractContextManager[tuple[Opener, Tokenizer, int]]:
        """What opens a runtime, the file's own tokenizer, and its context."""
        if self.is_gguf:
            return backends.on_llama(self.job.engine, self.job.file("file"))
        return backends.on_transformers(str(self.job.file("file")), **self.options)


@contextmanager
def source_tokenizer(job: Job, *, alone: bool = True) -> Iterator[Tokenizer]:
    """`alone`, the job has no further use for torch, which transformers takes seconds to import if it sees it."""
    model = job.result("weights", WeightsResult)
    if alone and not model.trust_remote_code:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    if model.pin.is_gguf:
        with open_vocabulary(job.engine, folder.gguf_of(model.pin)) as vocabulary:
            yield Tokenizer(vocabulary)
    else:
        yield tokenizer.load(model, job.spec.key["model"])
