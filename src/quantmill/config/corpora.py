"""These are the keys of a corpus and of its sources."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from quantmill.config.fields import (
    Count,
    Encoding,
    Location,
    Text,
    Tokens,
)
from quantmill.config.sizes import MOST_TOKENS
from quantmill.schema import Strict

BUILTIN_CALIBRATION = "builtin-calibration"
BUILTIN_HELDOUT = "builtin-heldout"
DEFAULT_EVALUATION = [
    f"builtin-{name}" for name in ("chat", "reasoning", "coding", "tools", "languages", "prose", "long-chat")
]
DEFAULT_LENGTH = 512
CONVERSATION_LENGTH = 16384  # This is the default `length` with `score: replies`.
WRITTEN_SHARE = 1 / 8  # With `score: replies`, the model writes at most this much of `length` in a generated window.
_USUAL_PROMPT_TOKENS = 160
_SPLIT = re.compile(r"(?P<name>[\w.-]+)(?:\[(?P<start>\d*):(?P<stop>\d*)\])?")

Domain = Literal["chat", "reasoning", "coding", "tools", "languages", "documents", "long"]


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """Divide a whole number by weights, rounding by largest remainder."""
    exact = [count * weight / sum(weights) for weight in weights]
    counts = [int(share) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda index: counts[index] - exact[index])
    for index in by_remainder[: count - sum(counts)]:
        counts[index] += 1
    return counts


def parse_split(split: str) -> tuple[str, int, int | None]:
    """`train[10:50]` as ("train", 10, 50)."""
    if not (match := _SPLIT.fullmatch(split)):
        raise ValueError(f'split "{split}" cannot be streamed; write a name and row numbers, such as train[:512]')
    return match["name"], int(match["start"] or 0), int(match["stop"]) if match["stop"] else None


class CorpusSource(Strict):
    path: Text | None = Field(None, description="A text, JSON, JSONL, CSV, TSV or Parquet file, or a folder of them.")
    dataset: Location | None = Field(
        None, description="A Hub dataset id or URL, `id@revision`, or a local dataset folder."
    )
    builtin: Literal["mix", "generated", "code", "docs", "prose"] | None = Field(
        None, description="A kind of [built-in text](corpora.md#built-in-text)."
    )
    domain: Domain | None = Field(None, description="What `generated` text is about. Default: all but `long`.")
    subset: Text | None = Field(None, description="The configuration of a `dataset`.")
    revision: Text | None = Field(None, description="A branch, tag or commit of a `dataset`. Default: `main`.")
    split: Text | None = Field(
        None,
        description="`train` or `test`, which share no document, or a `dataset`'s own, such as `test[:512]`. "
        "Default: `train`, or all of a `path`.",
    )
    field: Text | None = Field(
        None, description="The column with the text, or a path such as `a.b`. Default: a usual name."
    )
    encoding: Encoding | None = Field(None, description="The encoding of a `path`, such as `cp1250`. Default: UTF-8.")
    quotes: bool | None = Field(
        None, description="Whether quotes enclose cells of a CSV or TSV `path`. With `false` they are part of the text."
    )
    min_chars: int = Field(1, ge=0, description="Skip documents shorter than this.")
    weight: float = Field(1.0, gt=0, le=1e9, description="This source's share of the windows, relative to the others.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in ("path", "dataset", "builtin") if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError("give exactly one of path, dataset and builtin")
        unused = {"path": ["subset", "revision"], "dataset": ["encoding", "quotes"]}
        unused["builtin"] = ["subset", "revision", "field", *unused["dataset"]]
        for key in unused[kinds[0]]:
            if getattr(self, key) != CorpusSource.model_fields[key].default:
                raise ValueError(f"{key} does not apply to a {kinds[0]} source; remove it")
        if not self.dataset and self.split not in (None, "train", "test"):
            raise ValueError(f'a {kinds[0]} source has the splits train and test, not "{self.split}"')
        if self.domain and self.builtin != "generated":
            raise ValueError("domain applies only to `builtin: generated`; remove it")
        if (self.builtin == "prose" or self.domain == "long") and self.split != "test":
            raise ValueError(f"{self.domain or self.builtin} is kept for evaluation; add `split: test`")
        parse_split(self.split_name)
        return self

    @field_validator("split")
    @classmethod
    def _without_default(cls, split: str | None, info: ValidationInfo) -> str | None:
        """Give `train` one spelling where it is the default, so that writing it out redoes nothing."""
        is_default = split == "train" and not info.data.get("path")
        return cls.model_fields["split"].default if is_default else split

    @property
    def split_name(self) -> str:
        """Return the split of a dataset or of built-in text. A `path` whose `split` is None is read whole."""
        return self.split or "train"

    @property
    def label(self) -> str:
        return self.path or self.dataset or f"builtin {self.builtin} ({self.split_name})"


class Corpus(Strict):
    sources: list[CorpusSource] = Field(min_length=1, description="What to mix.")
    samples: Count = Field(128, description="The number of windows, or with `replies` of conversations.")
    length: Annotated[Tokens, Field(ge=8)] | None = Field(
        None, description="Tokens in a window. Default: 512, with `replies` up to 16k, and at most the model's context."
    )
    seed: int = Field(0, ge=0, description="Decides which text is drawn and what is generated.")
    score: Literal["all", "replies"] = Field(
        "all", description="With `replies`, conversations stay whole and only the assistant's tokens are scored."
    )

    @model_validator(mode="after")
    def _not_endless(self) -> Self:
        if (tokens := self.samples * (self.length or DEFAULT_LENGTH)) > MOST_TOKENS:
            raise ValueError(f"its windows have {tokens} tokens, and the limit is {MOST_TOKENS}; lower `samples`")
        return self

    def quotas(self) -> list[int]:
        """Each source's number of windows: its share by weight, rounded by largest remainder."""
        return apportion(self.samples, [source.weight for source in self.sources])

    def expected_tokens(self, length: int) -> int:
        """Estimate the corpus's size. With `score: replies`, `length` is only a limit."""
        if self.score == "all":
            return self.samples * length
        written = _USUAL_PROMPT_TOKENS + int(WRITTEN_SHARE * length)
        tokens = 0
        for source, quota in zip(self.sources, self.quotas(), strict=True):
            usual = {"generated": written, "prose": _USUAL_PROMPT_TOKENS}.get(source.builtin or "", DEFAULT_LENGTH)
            tokens += quota * (length if source.domain == "long" else min(usual, length))
        return tokens
