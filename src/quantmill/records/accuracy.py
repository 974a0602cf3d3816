"""Task scores, long-context figures and chat checks. Fields may be added with a default, never renamed or removed."""

from pathlib import Path
from typing import Any

from quantmill.records.results import EngineInfo
from quantmill.schema import Strict

PROGRAM_MEMORY_BYTES = 2**31  # that the sandbox lets a generated program take, and its job asks for

FORMAT_VERSION = 1


class TaskDataResult(Strict):
    sha256: str  # of the items and their prompts
    items: int
    warnings: list[str]


class Protocol(Strict):
    """Scores compare only where this is equal."""

    task: str
    lm_eval: str
    data_sha256: str
    num_fewshot: int
    chat_template: bool
    bos: str  # the policy
    max_tokens: int | None


class Run(Strict):
    protocol: Protocol
    bos_added: bool  # what the policy came to for this model
    truncated: int  # items whose prompts lost their start
    engine: EngineInfo
    warnings: list[str]


class Score(Strict):
    metric: str
    score: float
    stderr: float | None
    n: int
    higher_is_better: bool
    chance: float | None  # what guessing scores, where the score is a share
    metrics: dict[str, float]  # all that lm-eval reports, as `metric,filter`


class TaskResult(Run, Score):
    item_scores: list[float] | None  # None where the score is not their mean


class Item(Strict):
    task: str
    index: int
    responses: list[Any]  # texts, or for each choice its log-likelihood and whether it was the likeliest text
    score: float | None = None
    programs: list[list[str]] = []  # one for each response, as parts to run in order
    outcomes: list[str] = []


class Items(Strict):
    format_version: int = FORMAT_VERSION
    items: list[Item]

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(exclude={"items": {"__all__": self._unused()}}), encoding="utf-8")

    def _unused(self) -> set[str]:
        return {name for name in ("programs", "outcomes") if not any(getattr(item, name) for item in self.items)}


class Difference(Strict):
    """From the reference, item by item."""

    mean: float
    low: float  # of the 95% interval
    high: float
    flipped: float  # the share of items that score otherwise, either way
    verdict: str  # better, worse, or no measurable difference


class TaskEntry(Score):
    protocol: Protocol
    bos_added: bool
    truncated: int
    engine: EngineInfo
    items: str  # the path of the results of each item
    at_chance: bool
    difference: Difference | None
    rank: int | None  # among the model's rows with the same protocol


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
    skipped: str | None = None  # why the engine cannot give this model such a cache
    kld: float | None = None
    kld_stderr: float | None = None
    positions: list[Span] = []
    retrieval: list[Retrieval] = []
    engine: EngineInfo


class Sample(Strict):
    prompt: str
    answer: str
    stopped: bool


class ChatResult(Strict):
    has_template: bool  # of the source. Without one there is nothing to check.
    prompt_problem: str | None = None
    stop_problem: str | None = None
    samples: list[Sample] = []
