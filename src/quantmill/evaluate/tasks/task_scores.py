"""This module runs a loaded task through lm-eval, and reads its headline score and each item's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate

from quantmill.errors import QuantmillError, suggestion
from quantmill.evaluate.tasks.task_loader import LoadedTask
from quantmill.maths import statistics
from quantmill.records.accuracy import Item, Score

_ACCURACIES = ("acc_norm", "acc", "exact_match", "em", "f1")
_STDERR_RESAMPLES = 1000


class _Blank(LM):  # type: ignore[misc]
    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return ["?"] * len(requests)


def rehearse(loaded: LoadedTask) -> None:
    """Score blank answers, so that a missing column or metric is found before any model runs."""
    output = evaluate(_Blank(), {"tasks": loaded.tasks}, samples=loaded.chosen, bootstrap_iters=0, log_samples=False)
    _headline([output["results"][name] for name in loaded.tasks], loaded.task.metric)


def run(loaded: LoadedTask, lm: Any) -> tuple[Score, list[Item]]:
    chat = loaded.task.chat_template
    output = evaluate(
        lm,
        {"tasks": loaded.tasks, "groups": loaded.groups},
        samples=loaded.chosen,
        bootstrap_iters=_STDERR_RESAMPLES,
        apply_chat_template=chat,
        fewshot_as_multiturn=chat,
    )
    results = {name: _figures(output["results"][name]) for name in loaded.tasks}
    first = next(iter(loaded.tasks))
    key = _headline(list(results.values()), loaded.task.metric)
    metric, _, kept = key.partition(",")
    samples = [(name, s) for name in loaded.tasks for s in output["samples"][name] if s["filter"] == kept]

    values = [sample.get(metric) for _, sample in samples]
    pooled = fmean([results[name][key] for name, _ in samples])
    scores = [float(v) for v in values if isinstance(v, Real | np.bool_)]
    is_mean = len(scores) == len(values) and math.isclose(fmean(scores), pooled, abs_tol=1e-9)
    overall = _figures(output["results"].get(loaded.task.name, {}))
    if not is_mean and key not in overall:
        raise QuantmillError(f"{loaded.task.name} has no overall {metric}; list its tasks one by one")
    is_share = is_mean and all(0 <= score <= 1 for score in scores)
    score = Score(
        metric=metric,
        score=fmean(scores) if is_mean else overall[key],
        stderr=statistics.stderr(scores) if is_mean else overall.get(f"{metric}_stderr,{kept}"),
        n=len(samples),
        higher_is_better=loaded.tasks[first].higher_is_better().get(metric) is not False,
        chance=fmean(_chance(loaded.tasks[name], sample) for name, sample in samples) if is_share else None,
        metrics=overall,
    )
    items = [
        Item(task=name, index=s["doc_id"], responses=_responses(s), score=scores[at] if is_mean else None)
        for at, (name, s) in enumerate(samples)
    ]
    return score, items


def _headline(results: Sequence[Mapping[str, Any]], wanted: str | None) -> str:
    """Return the wanted one of lm-eval's `metric,filter` keys, or else the first that is most like an accuracy."""
    keys = [key for key in results[0] if "," in key and "_stderr," not in key and all(key in r for r in results)]
    metrics = [key.partition(",")[0] for key in keys]
    if wanted and wanted not in [*keys, *metrics]:
        raise QuantmillError(f'metric: the task reports no "{wanted}"; {suggestion(wanted, [*metrics, *keys])}')
    if not keys:
        raise QuantmillError("the task reports no finite metric that all its members share; list them one by one")
    if wanted in keys:
        return str(wanted)
    preferred = [wanted, *_ACCURACIES, *(metric for metric in metrics if "acc" in metric), metrics[0]]
    return keys[metrics.index(next(metric for metric in preferred if metric and metric in metrics))]


def _figures(reported: Mapping[str, Any]) -> dict[str, float]:
    return {k: float(v) for k, v in reported.items() if "," in k and isinstance(v, Real) and math.isfinite(v)}


def _responses(sample: Mapping[str, Any]) -> list[Any]:
    repeated: Iterable[Any] = (response for responses in sample["resps"] for response in responses)
    return [list(response) if isinstance(response, tuple) else response for response in repeated]


def _chance(task: Any, sample: Mapping[str, Any]) -> float:
    """Return what guessing scores on an item. A task that generates a letter lists its choices in the item."""
    if task.OUTPUT_TYPE == "multiple_choice":
        return 1 / len(task.doc_to_choice(sample["doc"]))
    choices = sample["doc"].get("options") or sample["doc"].get("choices")
    return 1 / len(choices) if isinstance(choices, list) else 0
