"""A step describes one Snakemake rule: what its jobs do, what they write and what they cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from quantmill import paths, registry
from quantmill.schema import Strict

if TYPE_CHECKING:
    from quantmill.records.jobs import Manifest, Spec

JobType = TypeVar("JobType")
WorkloadType = TypeVar("WorkloadType")
CostType = TypeVar("CostType")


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
class Step(Generic[JobType, WorkloadType, CostType]):
    """Records know a job kind by this class. `JobKind` adds the types of a running job and of its cost."""

    name: str
    wildcards: tuple[str, ...]  # These tell one job of the kind from another.
    run: Callable[[JobType], Strict]
    result: type[Strict]
    cost: Callable[[WorkloadType], CostType]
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
    retired: bool = False  # Only the plans of earlier releases have such jobs.
    tool: tuple[str, tuple[str, ...]] | None = None  # The job needs this program of llama.cpp with these flags.
    # Given its settings, this says which edits of its `file` parent's header make the job run again.
    reads_header: Callable[[Mapping[str, Any]], HeaderUse] = lambda _settings: HeaderUse.TEMPLATE
    reads_file: bool = True  # The job needs its `file` parent on the disk.
    # A finished job runs again if this says that its result no longer holds, for a reason that its spec cannot show.
    holds: Callable[["Manifest", "Spec"], bool] = lambda _manifest, _spec: True

    def gpu_use(self, spec: "Spec") -> GpuUse:
        return self.gpu if isinstance(self.gpu, GpuUse) else self.gpu(spec)

    @property
    def job_path(self) -> str:
        """Return the template that names one job of the kind, such as `stock/{model}/{variant}`."""
        return "/".join([self.name, *(f"{{{name}}}" for name in self.wildcards)])

    @property
    def record(self) -> str:
        return paths.RECORD.replace("<job>", self.job_path)

    @property
    def failure(self) -> str:
        return paths.FAILURE.replace("<job>", self.job_path)

    @property
    def log(self) -> str:
        return paths.LOG.replace("<job>", self.job_path)


AnyStep = Step[Any, Any, Any]


@cache
def job_kinds() -> dict[str, AnyStep]:
    return {kind.name: kind for kind in registry.registered(Step)}
