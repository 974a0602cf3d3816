"""These keys of a config ask for task scores, long-context measurements and quality gates."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from quantmill.config.fields import CacheType, Count, Depth, Name, Text, Texts, Tokens, listed
from quantmill.errors import QuantmillError
from quantmill.schema import Strict

BUILTIN_LONG = "builtin-long"
DEFAULT_LONG_LENGTH = 8192
EVALUATED = "test"  # In `data`, this stands for whichever split the task is scored on.

Share = Annotated[float, Field(ge=0, le=1)]


def _as_task(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _as_splits(value: Any) -> Any:
    if not isinstance(value, str | dict):
        raise ValueError("give a file, or a file for each split, such as {test: a.jsonl, train: b.jsonl}")
    return {EVALUATED: value} if isinstance(value, str) else value


class Task(Strict):
    name: Name = Field(description="An lm-eval task or group, such as `arc_easy`. `lm-eval ls tasks` lists them.")
    alias: Name | None = Field(
        None, description="The name in the catalog, for running one task in several ways. Default: `name`."
    )
    limit: Count | None = Field(None, description="Score only this many items, of each task in a group.")
    shuffle: bool = Field(False, description="Draw the `limit` items at random, and not from the start.")
    num_fewshot: Depth | None = Field(
        None, description="Solved examples before each item, unless the task fixes them at 0. Default: the task's own."
    )
    chat_template: bool = Field(False, description="Put the prompts through the model's chat template.")
    data: Annotated[dict[Text, Text], BeforeValidator(_as_splits, json_schema_input_type=str | dict[str, str])] = Field(
        {}, description="A local file in place of the task's dataset, or a file for each split."
    )
    include: Text | None = Field(
        None, description="Your own task YAML, or a folder of them. Python that they name is run."
    )
    metric: Text | None = Field(
        None, description="The headline metric, such as `acc` or `exact_match,strict-match`. Default: the accuracy."
    )
    max_tokens: Tokens | None = Field(None, description="The longest answer to generate. Default: the task's own.")


NamedTask = Annotated[Task, BeforeValidator(_as_task, json_schema_input_type=str | Task)]


class LongContext(Strict):
    length: Annotated[Tokens, Field(ge=256)] | None = Field(
        None, description="Tokens, such as `32k`. Default: 8192, or the model's context if that is shorter."
    )
    cache_types: Annotated[list[CacheType], listed(CacheType)] = Field(
        ["f16", "q8_0", "q4_0"], min_length=1, description="The types of KV cache to measure each file with."
    )
    corpus: Text = Field(BUILTIN_LONG, description="The corpus whose sources give the text.")
    samples: Count = Field(4, description="The number of texts of that length.")
    depths: Annotated[list[Share], listed(Share)] = Field(
        [0.0, 0.25, 0.5, 0.75, 1.0], description="Where to hide the facts to retrieve, from 0 (the start) to 1."
    )

    @property
    def built_name(self) -> str:
        """Return the name of the corpus that is cut to this length. No name in a config has an @."""
        return f"{self.corpus}@long"


class Assistant(Strict):
    max_tokens: Annotated[Tokens, Field(ge=32)] = Field(
        256, description="An answer that is longer counts as not stopping. Raise it for a model that always reasons."
    )


ASSISTANT_GATES = ("min_agreement", "max_loop_rate", "min_stop_rate", "min_tool_calls")


class Draft(Strict):
    draft: Text = Field(description="The name of another of the `models`, or `self` for a model's prediction layers.")
    variant: Text | None = Field(
        None, description="Which of that model's GGUFs drafts. Default: its `Q8_0`, or else its first."
    )
    models: Texts = Field([], description="The models that it drafts for. Default: all that are no draft themselves.")
    tokens: int | None = Field(None, ge=1, le=64, description="The most tokens in one draft. Default: the engine's.")
    generate: int = Field(128, ge=8, le=4096, description="The most tokens of each answer that is timed.")


DIVERGENCE_GATES = ("max_kld", "max_kld_p99", "min_top1")


def _is_unset(value: Any) -> bool:
    """An upload's settings hold the gates, so a newer key is left out of them until it is used."""
    return value is None or value is False


class Gates(Strict):
    max_kld: Annotated[float, Field(gt=0)] | None = Field(None, description="The largest KLD on any corpus.")
    max_kld_p99: Annotated[float, Field(gt=0)] | None = Field(
        None, exclude_if=_is_unset, description="The largest `kld_p99`."
    )
    min_top1: Share | None = Field(None, exclude_if=_is_unset, description="The lowest `top1`.")
    corpus: Text | None = Field(None, exclude_if=_is_unset, description="Apply those three to this corpus alone.")
    max_task_drop: Share | None = Field(
        None, description="The largest fall below the reference on any task: `0.02` is two points."
    )
    min_agreement: Share | None = Field(None, description="The lowest `agreement` as an assistant.")
    max_loop_rate: Share | None = Field(None, description="The largest share of answers that loop.")
    min_stop_rate: Share | None = Field(None, description="The lowest share of answers that end.")
    min_tool_calls: Share | None = Field(
        None, description="The lowest share of the reference's tool calls that are made too."
    )
    require: bool = Field(False, exclude_if=_is_unset, description="Fail the run if no variant of a model passes.")

    def check_corpus(self, measured: Sequence[str]) -> None:
        """Refuse a `corpus` that would leave a gate with nothing to judge, or that no gate uses."""
        if self.corpus is None:
            return
        if all(getattr(self, gate) is None for gate in DIVERGENCE_GATES):
            raise QuantmillError(f"gates.corpus: no gate uses it; add one of {', '.join(DIVERGENCE_GATES)}")
        if self.corpus not in measured:
            raise QuantmillError(
                f"gates.corpus: {self.corpus} is not in evaluate.divergence; choose one of {', '.join(measured)}"
            )
