"""A job kind describes one Snakemake rule: what its jobs do, what they write and what they cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any

from quantmill import paths
from quantmill.schema import Strict

if TYPE_CHECKING:
    from quantmill.jobs.costs import Cost, Workload
    from quantmill.jobs.harness import Job
    from quantmill.records.jobs import Manifest, Spec


class GpuUse(Enum):
    NONE = "The job runs on the CPU."
    ONE = "The job takes one GPU, because it holds one block of the model at a time."
    WHOLE_MODEL = "The job takes as many GPUs as the model needs."


class HeaderUse(IntEnum):
    """This says how much of a file's header a measurement reads. Each use includes those before it."""

    ARCHITECTURE = 1
    TOKENIZER = 2
    TEMPLATE = 3


@dataclass(frozen=True)
class JobKind:
    name: str
    wildcards: tuple[str, ...]  # These tell one job of the kind from another.
    run: Callable[["Job"], Strict]
    result: type[Strict]
    cost: Callable[["Workload"], "Cost"]
    version: int = 1
    outputs: tuple[str, ...] = ()  # These are the path templates of what the job writes besides its record.
    format: str | None = None  # It is set if the job makes the file of a catalog row.
    runs: str | None = None  # The job runs a model of this format. By default that is the format of its `file` parent.
    gpu: GpuUse | Callable[["Spec"], GpuUse] = GpuUse.NONE
    most_cores: int | None = None  # Without a GPU, the job has no use for more cores than this.
    exclusive: bool = False  # The job measures speed, so nothing else may run beside it.
    local: bool = False  # On a cluster, the job runs on the submit host.
    downloads: bool = False  # What the job writes goes to the Hugging Face cache.
    installs: bool = False  # What the job writes goes to quantmill's cache.
    reads_weights: bool = True  # If it has a `weights` parent, the job reads more of that than the tokenizer.
    intermediate: bool = False  # The output serves only other jobs, so `prune` may delete it.
    share: bool = False  # The job does part of another's work, whose fingerprint does not depend on the division.
    restorable: bool = False  # Running the job again leaves valid whatever was made from its first result.
    after_all: bool = False  # The job reads every earlier job of the plan, which are too many to name in its spec.
    editable: bool = False  # People may edit the output, so the job updates it, and nothing deletes it.
    tool: tuple[str, tuple[str, ...]] | None = None  # The job needs this program of llama.cpp with these flags.
    # Given its settings, this says which edits of its `file` parent's header make the job run again.
    reads_header: Callable[[Mapping[str, Any]], HeaderUse] = lambda _settings: HeaderUse.TEMPLATE
    reads_file: bool = True  # The job needs its `file` parent on the disk.
    # A finished job runs again if this says that its result no longer holds, for a reason that its spec cannot show.
    holds: Callable[["Manifest", "Spec"], bool] = lambda _manifest, _spec: True

    def gpu_use(self, spec: "Spec") -> GpuUse:
        return self.gpu if isinstance(self.gpu, GpuUse) else self.gpu(spec)

    @property
    def record(self) -> str:
        return self._per_job("records", ".json")

    @property
    def failure(self) -> str:
        return self._per_job("failures", ".json")

    @property
    def log(self) -> str:
        return self._per_job("logs", ".log")

    def _per_job(self, folder: str, suffix: str) -> str:
        return "/".join([paths.RESULTS, folder, self.name, *(f"{{{name}}}" for name in self.wildcards)]) + suffix
