"""This measurement pairs each GGUF with the config's drafts, and shows what each pair gains."""

from collections.abc import Sequence
from typing import Any

from quantmill import paths, text
from quantmill.config import matrix
from quantmill.config.accuracy import Draft
from quantmill.config.methods import GGUF
from quantmill.errors import QuantmillError, suggestion
from quantmill.evaluate.speculative import compatibility, server_speed
from quantmill.evaluate.speculative.server_speed import SELF
from quantmill.jobs.backend import LLAMA_BENCH
from quantmill.jobs.graph import PlannedFile, PlannedModel
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Link, Row
from quantmill.records.speculative import Speculation, SpeculativeResult

_USUAL_DRAFT = "Q8_0"


def drafts_of(model: PlannedModel) -> list[tuple[str, Draft]]:
    """Return the entries that apply to a model, each with its place in the config."""
    config = model.plan.config
    named = ((f"evaluate.speculative[{index}]", entry) for index, entry in enumerate(config.evaluate.speculative))
    return [(where, entry) for where, entry in named if model.name in matrix.drafted_for(config, entry)]


def _check(model: PlannedModel, where: str, entry: Draft) -> None:
    pins, fix = model.plan.pins, "name the models that it is for with `models`, or remove it"
    if entry.draft == SELF:
        if not compatibility.may_predict(model.pin):
            raise QuantmillError(f"{where}: {model.name} has no prediction layers; {fix}")
        return
    pair = []
    for name in (model.name, entry.draft):  # An adapter's tokenizer may have grown.
        adapter = pins.adapters.get(name)
        pair.append(adapter if adapter and "tokenizer.json" in adapter.files else pins.models[name])
    if why := compatibility.mismatch(*pair):
        raise QuantmillError(f"{where}: {model.name} and {entry.draft} have different vocabularies, as {why}; {fix}")


def _add_draft(model: PlannedModel, where: str, entry: Draft) -> tuple[str, Link]:
    """Add the jobs that make a draft's file, and return its variant's name and the last of them."""
    draft = model.plan.model(entry.draft)
    made = {variant.name: variant for variant in draft.variants if variant.maker.format == GGUF}
    names = [*made, paths.REFERENCE_NAME]
    name = entry.variant or (_USUAL_DRAFT if _USUAL_DRAFT in made else names[0])
    if name not in names:
        raise QuantmillError(f'{where}.variant: {entry.draft} has no GGUF named "{name}"; {suggestion(name, names)}')
    if name in made and (publish := model.plan.config.publish) and publish.delete_uploaded:
        raise QuantmillError(
            f"{where}: publish.delete_uploaded would delete its draft; remove that key, or set `variant: reference`"
        )
    return name, draft.make(made[name])["file"] if name in made else draft.proven["reference"]


def label(run: Speculation) -> str:
    """Name a draft, with its length if the config gives one."""
    length = [f"({run.flags[-1]} tokens)"] * run.flags[-2].endswith("-max")
    return " ".join(filter(None, [run.draft, run.draft_variant, *length]))


class Speculative(Measurement):
    name, position, requires = "speculative", 5, frozenset([LLAMA_BENCH])

    def add_model_jobs(self, model: PlannedModel) -> dict[str, Any]:
        for where, entry in drafts_of(model):
            _check(model, where, entry)
        return {}

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        jobs = {}
        for where, entry in drafts_of(file.model):
            if entry.draft == SELF and file.variant and (file.variant.pruning or file.variant.prune_if_better):
                continue  # A pruned model has no prediction layers.
            variant, draft = (None, None) if entry.draft == SELF else _add_draft(file.model, where, entry)
            name = "@".join(str(part) for part in (entry.draft, variant, entry.tokens) if part)
            settings = {"variant": variant, "tokens": entry.tokens, "generate": entry.generate}
            jobs[name] = file.add(
                self.name, [name], settings, **file.proven_inputs, **({"draft": draft} if draft else {})
            )
        return {self.name: list(jobs.values())} if jobs else {}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        found = ([link.find(SpeculativeResult) for link in getattr(row, self.name, ())] for row in rows)
        return [{self.name: [run for result in results if result for run in result.runs]} for results in found]

    def columns(self, entry: Entry) -> dict[str, Any]:
        return {
            f"speculative.{label(run)}.{run.text}.{key}": getattr(run, key)
            for run in entry.speculative
            for key in ("acceptance", "speedup")
        }

    def tables(self, entries: Sequence[Entry]) -> list[text.Table]:
        cells: dict[tuple[str, str], dict[str, str]] = {}
        for name, run in ((entry.name, run) for entry in entries for run in entry.speculative):
            cells.setdefault((name, label(run)), {})[run.text] = f"{run.speedup:.2f}x, {run.acceptance:.0%}"
        rows = [[*pair, *(own.get(kind, "") for kind in server_speed.KINDS_OF_TEXT)] for pair, own in cells.items()]
        machines = dict.fromkeys(run.hardware.describe() for entry in entries for run in entry.speculative)
        note = (
            "Each cell gives llama-server's decode speed over that without the draft, and the share of drafted tokens "
            f"that were kept, in greedy decoding on {' and '.join(machines)}."
        )
        titles = ["Variant", "Draft", *map(str.capitalize, server_speed.KINDS_OF_TEXT)]
        return [text.Table("Speculative decoding", [titles, *rows], (0, 1), [note])] if rows else []

    def figures(self, entry: Entry) -> dict[str, tuple[float, float | None]]:
        """A speed-up belongs to a machine, so only acceptance is compared. Half a root bounds a share's error."""
        return {
            f"acceptance of {label(run)} on {run.text}": (run.acceptance, 0.5 / run.drafted**0.5)
            for run in entry.speculative
        }


REGISTERED = (
    Speculative(),
    JobKind(
        "speculative",
        ("model", "variant", "draft"),
        server_speed.measure,
        SpeculativeResult,
        server_speed.cost,
        gpu=GpuUse.WHOLE_MODEL,
        exclusive=True,
    ),
)
