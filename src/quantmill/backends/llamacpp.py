"""This backend runs GGUF files on libllama."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from quantmill.config.methods import GGUF
from quantmill.jobs.backend import CACHE_TYPES, LLAMA_BENCH, Backend
from quantmill.jobs.costs import Workload
from quantmill.jobs.harness import Job
from quantmill.model import revisions
from quantmill.model.tokenizer import Tokenizer
from quantmill.records.results import EngineInfo
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.runtime import open_runtime, open_scorers
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary
from quantmill.runtimes.runtime import CacheSize, Opener, Runtime


@contextmanager
def open_gguf(
    engine: Engine, path: Path, *, cache_type: str = "f16", template: str | None = None
) -> Iterator[tuple[Opener, Tokenizer, int]]:
    """Open any GGUF as `Backend.open` opens a job's file."""

    def opener(size: CacheSize) -> AbstractContextManager[Runtime]:
        return open_runtime(
            engine, path, length=size.tokens, sequences=size.sequences, shared=True, cache_type=cache_type
        )

    with open_vocabulary(engine, path) as vocabulary:
        yield opener, Tokenizer(vocabulary).with_template(template), vocabulary.context


class LlamaCpp(Backend):
    format, capabilities, inputs = GGUF, frozenset([CACHE_TYPES, LLAMA_BENCH]), ("engine", "file")

    def info(self, job: Job) -> EngineInfo:
        return job.engine.info

    def identity(self, job: Job) -> object:
        arithmetic = "rounded for BLAS" if job.engine.uses_blas else ""
        return job.spec.parents["engine"].fingerprint + (job.spec.header or "") + arithmetic

    def scorers(self, job: Job, length: int) -> AbstractContextManager[Sequence[Runtime]]:
        return open_scorers(job.engine, job.file("file"), length)

    def open(self, job: Job) -> AbstractContextManager[tuple[Opener, Tokenizer, int]]:
        template = None
        if job.spec.header and "variant" not in job.spec.parents["file"].key:  # The reference's header is not edited.
            template = job.edits.template or revisions.templates(job.edits.source).get("default")
        return open_gguf(job.engine, job.file("file"), template=template)

    def memory_bytes(self, work: Workload) -> int:
        return work.file_bytes

    def mapped_bytes(self, work: Workload) -> int:
        return work.file_bytes

    def reading_seconds(self, work: Workload, tokens: float, passes: float) -> float:
        return work.fetching_seconds(work.file_bytes, tokens, passes)

    def gpu_bytes(self, work: Workload) -> int:
        return work.file_bytes


REGISTERED = (LlamaCpp(),)
