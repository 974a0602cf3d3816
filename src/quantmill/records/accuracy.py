"""These models hold task scores, long-context figures and chat checks. Add fields only with a default."""

from pathlib import Path
from typing import Any

from quantmill.records.results import EngineInfo
from quantmill.schema import Strict

PROGRAM_MEMORY_BYTES = 2**31  # The sandbox allows a generated program this much, and its job asks for it.

FORMAT_VERSION = 1


class TaskDataResult(Strict):
    sha256: str  # This is the hash of the items and their prompts.
    items: int
    warnings: list[str]


class Protocol(Strict):
    """This says how a task was run. Two scores can be compared only if their protocols are equal."""

    task: str
    lm_eval: str
    data_sha256: str
    num_fewshot: int
    chat_template: bool
    bos: str  # This is the rule for starting a prompt with BOS.
    max_tokens: int | None


class Run(Strict):
    protocol: Protocol
    bos_added: bool  # This says whether that rule added BOS for this model.
    truncated: int  # This many prompts lost their start to fit the context.
    engine: EngineInfo
    warnings: list[str]


class Score(Strict):
    metric: str
    score: float
    stderr: float | None
    n: int
    higher_is_better: bool
    chance: float | None  # This is what guessing scores, if the score is a share.
    metrics: dict[str, float]  # These are all that lm-eval reports, keyed `metric,filter`.


class TaskResult(Run, Score):
    item_scores: list[float] | None  # It is None if the score is not a mean over items.


class Item(Strict):
    task: str
    index: int
    responses: list[Any]  # Each is a text, or a choice's log-likelihood and whether greedy decoding gives it.
    score: float | None = None
    programs: list[list[str]] = []  # Each response has a program, whose parts run in order.
    outcomes: list[str] = []


class Items(Strict):
    format_version: int = FORMAT_VERSION
    items: list[Item]

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(exclude={"items": {"__all__": self._unused()}}), encoding="utf-8")

    def _unused(self) -> set[str]:
        return {name for name in ("programs", "outcomes") if not any(getattr(item, name) for item in self.items)}


class Difference(Strict):
    """This is a variant's difference from the reference on a task, with the items paired."""

    mean: float
    low: float  # This field and the next bound the 95% interval.
    high: float
    flipped: float  # This share of the items scores differently, in either direction.
    verdict: str  # It is "better", "worse" or "no measurable difference".


class TaskEntry(Score):
    protocol: Protocol
    bos_added: bool
    truncated: int
    engine: EngineInfo
    items: str  # This is the path of the file with each item's result.
    at_chance: bool
    difference: Difference | None
    rank: int | None  # The rank is among the model's rows with the same protocol.


class Span(Strict):
    start: int
    end: int
    kld: float
    kld_stderr: float | None
    top1: float


class Retrieval(Strict):
    depth: float
    score: float
    n: int


class LongContextResult(Strict):
    cache_type: str
    length: int
    skipped: str | None = None  # This says why the engine cannot give this model such a cache.
    kld: float | None = None
    kld_stderr: float | None = None
    positions: list[Span] = []
    retrieval: list[Retrieval] = []
    engine: EngineInfo


# The messages of two faults have these words. Each is the last that its chat check looks for.
OTHER_TOKENS, ENDLESS = "gets other tokens", "did not end"


class Sample(Strict):
    prompt: str
    answer: str
    stopped: bool


class ChatResult(Strict):
    has_template: bool  # If the source has no chat template, there is nothing to check.
    prompt_problem: str | None = None
    stop_problem: str | None = None
    samples: list[Sample] = []

    @property
    def is_broken(self) -> bool:
        """An answer that runs on does not count if most end, as the original too may run on in one."""
        mostly_ends = 2 * sum(sample.stopped for sample in self.samples) > len(self.samples)
        only_runs_on = mostly_ends and ENDLESS in (self.stop_problem or "")
        return bool(self.prompt_problem or (self.stop_problem and not only_runs_on))
