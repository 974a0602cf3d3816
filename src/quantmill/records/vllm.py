"""These models hold what was done with a file in vLLM. Add fields only with a default."""

from collections.abc import Sequence
from typing import Literal

from pydantic import JsonValue

from quantmill.records.results import Divergence, EngineInfo, Speed
from quantmill.schema import Strict

VLLM, LOAD = "vllm", "vllm_load"  # These are the kinds of job that set vLLM up and load a file, and their roles.


class Environment(Strict):
    path: str | None = None  # Without one, quantmill installs the release in `packages`.
    distribution: str = "vllm"  # A build under any other name is not vLLM's own.
    packages: dict[str, str]  # These are the versions of vLLM, and of the libraries that decide its results.
    options: dict[str, JsonValue] = {}  # The config gives vLLM's engine these arguments.


class Card(Strict):
    """This is what vLLM's selection of schemes and kernels gives for one kind of GPU."""

    kernels: list[str] = []
    error: str | None = None


class Check(Strict):
    status: Literal["loaded", "selected", "refused", "unchecked"]  # docs/vllm.md says what each means.
    reason: str | None = None  # This says why vLLM did not run the file here, or why it is refused.
    engine: EngineInfo | None = None
    kernels: list[str] = []  # The file was run with these.
    logit_error: float | None = None
    cards: dict[str, Card] = {}

    def sentence(self) -> str:
        """Say what was really done with the file."""
        if not self.engine:
            return "It has not been run in vLLM."
        name = f"vLLM {self.engine.version} ({self.engine.origin})"
        if self.status == "loaded":
            return f"It was loaded and run in {name}, on the {self.engine.backend} backend."
        if self.status == "selected":
            return f"It has not been run in vLLM, but {name} has kernels for it on the {', '.join(self.cards)}."
        return f"{name} does not run it."


class LoadResult(Check):
    warnings: list[str] = []


class TruncatedDivergence(Divergence):
    """Its KLDs are lower bounds, because the tokens that vLLM does not report count as one."""

    logprobs: int
    covered: float  # The tokens that were compared one by one hold this share of the reference's probability.


class DivergenceResult(Strict):
    found: TruncatedDivergence | None  # It is None if vLLM did not run the file.


class VllmEntry(Check):
    divergence: dict[str, TruncatedDivergence] = {}


class Serving(Speed):
    """Its prefill and decode speeds are those of each request, while all of them are being answered."""

    concurrency: int
    throughput_tps: float  # This counts the tokens that are generated for all requests, over the whole time.
    throughput_stdev_tps: float
    first_token_seconds: float  # This field and the next are medians over the requests.
    latency_seconds: float
    slowest_seconds: float
    cache_type: str = "f16"
    pipeline_stages: int = 1

    def alone(self) -> Speed:
        """Return a run of one request as a speed that stands beside those of other runtimes."""
        note = ". ".join(
            filter(None, ["The speed is that of one request, and its decoding follows the prompt", self.note])
        )
        return Speed.model_validate(self.model_dump(include=set(Speed.model_fields)) | {"note": note})


class ServingResult(Strict):
    runs: list[Serving]


def shallowest(runs: Sequence[Serving]) -> list[Serving]:
    """Return the runs of the first machine with the emptiest context."""
    own = [run for run in runs if run.hardware == runs[0].hardware]
    return [run for run in own if run.depth == min(each.depth for each in own)]
