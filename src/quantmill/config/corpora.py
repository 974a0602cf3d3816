"""These are the keys of a corpus and of its sources."""

import re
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
DEFAULT_LENGTH = 512
_SPLIT = re.compile(r"(?P<name>[\w.-]+)(?:\[(?P<start>\d*):(?P<stop>\d*)\])?")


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
    builtin: Literal["generated", "code", "docs"] | None = Field(
        None, description="Text that the model generates, or code or docs of Python's standard library."
    )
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
    samples: Count = Field(128, description="The number of windows.")
    length: Annotated[Tokens, Field(ge=8)] | None = Field(
        None, description="Tokens in a window. Default: 512, or the model's context if that is shorter."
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
        total = sum(source.weight for source in self.sources)
        exact = [self.samples * source.weight / total for source in self.sources]
        counts = [int(share) for share in exact]
        by_remainder = sorted(range(len(exact)), key=lambda index: counts[index] - exact[index])
        for index in by_remainder[: self.samples - sum(counts)]:
            counts[index] += 1
        return counts
