"""A backend runs the files of one format, in the program that users load them with."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from quantmill import registry

if TYPE_CHECKING:
    from quantmill.jobs.costs import Workload
    from quantmill.jobs.harness import Job
    from quantmill.model.tokenizer import Tokenizer
    from quantmill.records.results import EngineInfo
    from quantmill.runtimes.runtime import Opener, Runtime

# These are the capabilities that a measurement can require.
CACHE_TYPES = "It can quantize the KV cache."
LLAMA_BENCH = "llama-bench can time its files."
TORCH = "It runs the model in torch, inside the job's own process."


class Runner(ABC):
    """This is any program that runs files. The methods that take a job act on the file that is its `file` parent."""

    format: str  # A server, which is not the backend of any format, has its own name here.

    @abstractmethod
    def info(self, job: "Job") -> "EngineInfo":
        """Describe the program that runs the file."""

    @abstractmethod
    def identity(self, job: "Job") -> object:
        """Return a JSON value that changes whenever the same file could give other answers."""

    @abstractmethod
    def memory_bytes(self, work: "Workload") -> int:
        """Estimate the host memory that the loaded file takes."""

    @abstractmethod
    def mapped_bytes(self, work: "Workload") -> int:
        """Return the part of that memory which is a mapped file, and which the system can page out."""

    @abstractmethod
    def reading_seconds(self, work: "Workload", tokens: float, passes: float) -> float:
        """Estimate the time to bring the weights to the processor, for these tokens in this many batches."""

    @abstractmethod
    def gpu_bytes(self, work: "Workload") -> int:
        """Estimate the GPU memory that the weights of the loaded file take."""

    def gpu_count(self, work: "Workload", growth: int) -> int:
        """Return how many of the machine's GPUs a job takes, if the weights are `growth` times their estimate."""
        most = len(work.machine.gpu_bytes)
        return min(math.ceil(growth * self.gpu_bytes(work) * most / work.machine.gpu_room_bytes), most)


class Backend(Runner):
    """A backend gives whole logits, so every measurement can use it."""

    capabilities: frozenset[str]
    inputs: Sequence[str]  # A job needs the parents with these roles to run a file.

    @abstractmethod
    def scorers(self, job: "Job", length: int) -> AbstractContextManager[Sequence["Runtime"]]:
        """Open one or more runtimes that can score windows of this length side by side."""

    @abstractmethod
    def open(self, job: "Job") -> AbstractContextManager[tuple["Opener", "Tokenizer", int]]:
        """Yield a function that opens a runtime, the file's own tokenizer, and the length of its context."""


def backend_for(file_format: str | None) -> Backend:
    """Return the backend that runs files of this format."""
    backends: list[Backend] = registry.registered(Backend)
    return next(backend for backend in backends if backend.format == file_format)


def runner_for(name: str) -> Runner:
    """Return the backend of this format, or the server of this name."""
    runners: list[Runner] = registry.registered(Runner)
    return next(runner for runner in runners if runner.format == name)
