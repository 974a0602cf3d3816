"""This module has a model write solutions to a code task, from lm-eval's prompts. Nothing here runs them."""

from typing import Any

from quantmill.evaluate.tasks import code
from quantmill.evaluate.tasks.task_loader import LoadedTask
from quantmill.records.accuracy import Item


def solve(loaded: LoadedTask, lm: Any) -> list[Item]:
    items = []
    for name, task in loaded.tasks.items():
        requests = loaded.requests(name, lm)
        answers = iter(lm.generate_until([request for request in requests for _ in range(request.repeats)]))
        for index, request in zip(loaded.chosen[name], requests, strict=True):
            doc, responses = request.doc, [next(answers) for _ in range(request.repeats)]
            prefix = task.doc_to_prefix(doc) or ""
            prose = bool(prefix) or loaded.task.chat_template
            programs = [code.program(doc, task.doc_to_target(doc), prefix + text, prose=prose) for text in responses]
            items.append(Item(task=name, index=index, responses=responses, programs=programs))
    return items
