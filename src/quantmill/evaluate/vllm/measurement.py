"""These measurements say whether a file loads in vLLM, how far it diverges there, and how fast it is served."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from quantmill import text
from quantmill.backends.vllm import PROCESS_BYTES
from quantmill.config.accuracy import Gates
from quantmill.evaluate.divergence import against_reference, beyond_gates
from quantmill.evaluate.vllm import divergence, load_check, prerequisites, tables, throughput
from quantmill.jobs.costs import PYTHON_BYTES, Cost, Workload, trivial
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, HeaderUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.records.catalog import NO_VLLM, Entry, Flag
from quantmill.records.jobs import Link, Row
from quantmill.records.vllm import LOAD, VLLM, DivergenceResult, Environment, LoadResult, ServingResult, VllmEntry
from quantmill.runtimes.vllm import environment, placement

_DIVERGENCE_COLUMNS = ("kld", "kld_stderr", "top1", "perplexity", "logprobs", "covered")
_SERVING_COLUMNS = ("throughput_tps", "decode_tps", "first_token_seconds", "latency_seconds")
_INSTALLED_BYTES, _INSTALLING_SECONDS = 10**10, 300
_SELECTING_SECONDS, _COMPILING_SECONDS = 60, 120
_LOGPROB_SECONDS = 3e-7  # vLLM takes this long to hand one log-probability over.


class VllmMeasurement(Measurement):
    name, position = VLLM, 5

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        if not ((wanted := file.model.plan.config.vllm) and (inputs := prerequisites.inputs(file))):
            return {}
        scored = [
            file.add(
                "vllm_divergence",
                [name],
                {"logprobs": wanted.logprobs},
                **inputs,
                **against_reference(file.model, name),
            )
            for name in file.evaluate.divergence
        ]
        return {self.name: [inputs[LOAD], *scored]}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{self.name: _entry(row)} for row in rows]

    def flags(self, entry: Entry) -> Iterator[Flag]:
        if entry.vllm and entry.vllm.status == "refused":
            yield Flag(code=NO_VLLM, message=f"vLLM does not run it, as {entry.vllm.reason}")

    def rejections(self, entry: Entry, gates: Gates) -> Iterator[str]:
        return beyond_gates(entry.vllm.divergence if entry.vllm else {}, gates, " in vLLM")

    def columns(self, entry: Entry) -> dict[str, Any]:
        if not entry.vllm:
            return {}
        scored = entry.vllm.divergence.items()
        cells = {f"vllm.{name}.{key}": getattr(found, key) for name, found in scored for key in _DIVERGENCE_COLUMNS}
        return {"vllm.status": entry.vllm.status} | cells

    def tables(self, entries: Sequence[Entry]) -> Iterator[text.Table]:
        return tables.checks(entries)

    def figures(self, entry: Entry) -> dict[str, tuple[float, float | None]]:
        scored = entry.vllm.divergence.items() if entry.vllm else ()
        return {f"KLD on {corpus} in vLLM": (found.kld, found.kld_stderr) for corpus, found in scored}


def _entry(row: Row) -> VllmEntry | None:
    links: list[Link] = getattr(row, VLLM, [])
    if not (links and (load := links[0].find(LoadResult))):
        return VllmEntry(status="unchecked") if links or (row.variant and row.variant.maker.for_vllm) else None
    scored = {link.key["corpus"]: result.found for link in links[1:] if (result := link.find(DivergenceResult))}
    measured = {corpus: found for corpus, found in scored.items() if found}
    return VllmEntry(**load.model_dump(exclude={"warnings"}), divergence=measured)


class ServingMeasurement(Measurement):
    name, position = "serving", 6

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        wanted, speed = file.model.plan.config.vllm, file.evaluate.speed
        if not (wanted and wanted.concurrency and speed and (inputs := prerequisites.inputs(file))):
            return {}
        sizes = speed.model_dump(include={"prompt", "generate", "depths", "repetitions"})
        settings = {"speed": sizes, "concurrency": sorted(set(wanted.concurrency))}
        names = [f"{file.name}@{gpu_type}" for gpu_type in file.evaluate.gpu_types] or [file.name]
        return {self.name: [file.model.add(self.name, [name], settings, **inputs) for name in names]}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{self.name: throughput.runs_of(row)} for row in rows]

    def columns(self, entry: Entry) -> dict[str, Any]:
        own = [run for run in entry.serving if run.hardware == entry.serving[0].hardware]
        return {
            f"serving.depth_{run.depth}.requests_{run.concurrency}.{column}": getattr(run, column)
            for run in own
            for column in _SERVING_COLUMNS
        }

    def tables(self, entries: Sequence[Entry]) -> Iterator[text.Table]:
        return tables.serving(entries)


def _set_up(job: Job) -> Environment:
    """Install vLLM unless the config names an environment, and record the versions that it has."""
    wanted = Environment.model_validate(job.spec.settings)
    return wanted.model_copy(update={"packages": environment.named(str(environment.provide(wanted))).packages})


def _set_up_cost(work: Workload) -> Cost:
    if environment.is_ready(Environment.model_validate(work.spec.settings)):
        return trivial(work)
    return Cost(_INSTALLED_BYTES, 10**9, _INSTALLING_SECONDS)


def _load_cost(work: Workload) -> Cost:
    if not placement.holds(work.file_bytes, work.machine):
        return Cost(0, PYTHON_BYTES + PROCESS_BYTES, _SELECTING_SECONDS)
    return Cost(0, work.loaded_bytes, work.running_seconds(1))


def _if_loaded(cost: Callable[[Workload], Cost]) -> Callable[[Workload], Cost]:
    """A job has nothing to do for a file that vLLM does not run here."""
    return lambda work: cost(work) if work.is_for_vllm else trivial(work)


def _divergence_cost(work: Workload) -> Cost:
    handing_seconds = work.tokens * work.spec.settings["logprobs"] * _LOGPROB_SECONDS
    return Cost(0, work.loaded_bytes, work.running_seconds(work.tokens) + handing_seconds)


def _serving_cost(work: Workload) -> Cost:
    """The engine has processes of its own here, as it has in a server."""
    speed, counts = work.spec.settings["speed"], work.spec.settings["concurrency"]
    rounds = (1 + speed["repetitions"]) * len(speed["depths"])
    tokens = sum(counts) * (rounds * (speed["prompt"] + speed["generate"]) + sum(speed["depths"]))
    seconds = _COMPILING_SECONDS + work.running_seconds(tokens, passes=len(counts) * rounds * (1 + speed["generate"]))
    return Cost(0, work.loaded_bytes + PROCESS_BYTES, seconds)


_PER_FILE = ("model", "variant")
_IN_VLLM: dict[str, Any] = {"runs": VLLM, "gpu": GpuUse.WHOLE_MODEL, "reads_weights": False}
_IN_VLLM["reads_header"] = lambda _settings: HeaderUse.ARCHITECTURE
REGISTERED = (
    VllmMeasurement(),
    ServingMeasurement(),
    JobKind(VLLM, ("build",), _set_up, Environment, _set_up_cost, local=True, restorable=True, installs=True),
    JobKind(LOAD, _PER_FILE, load_check.check, LoadResult, _load_cost, **_IN_VLLM),
    JobKind(
        "vllm_divergence",
        (*_PER_FILE, "corpus"),
        divergence.compare,
        DivergenceResult,
        _if_loaded(_divergence_cost),
        **_IN_VLLM,
    ),
    JobKind(
        "serving", _PER_FILE, throughput.measure, ServingResult, _if_loaded(_serving_cost), exclusive=True, **_IN_VLLM
    ),
)
