"""This module writes small task files, in the forms that users bring."""

import json

import numpy as np

from quantmill.records.accuracy import Protocol, TaskResult
from quantmill.records.results import EngineInfo
from support import tiny

ENGINE = EngineInfo(origin="conda", version="1", commit=None, backend="CPU", cpu_features=[], missing_cpu_features=[])
PROTOCOL = Protocol(
    task="t", lm_eval="1", data_sha256="a", num_fewshot=0, chat_template=False, bos="tokenizer", max_tokens=None
)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def choices(count, lead="Question: "):
    def words(seed, most):
        return " ".join(tiny.prose(seed, 1).split()[:most])

    return [
        {
            "query": lead + words(item, 9),
            "choices": [words(100 * item + k + 1000, 3) for k in range(4)],
            "gold": item % 4,
        }
        for item in range(count)
    ]


def sums(count):
    return [{"question": f"What is {item} plus 2?", "answer": f"Add them.\n#### {item + 2}"} for item in range(count)]


def result(scores, **changes):
    figures = {
        "metric": "acc",
        "score": np.mean(scores),
        "stderr": None,
        "n": len(scores),
        "chance": 0.25,
        "metrics": {},
    }
    run = {"protocol": PROTOCOL, "bos_added": False, "truncated": 0, "engine": ENGINE, "warnings": []}
    return TaskResult(**figures, **run | changes, higher_is_better=True, item_scores=scores)
