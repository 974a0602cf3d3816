"""A model's answers to HumanEval or MBPP problems become programs that test them. Nothing here runs those."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from quantmill.records.accuracy import Item

if TYPE_CHECKING:
    from quantmill.evaluate.tasks.task_loader import LoadedTask

_FENCED = re.compile(r"^([ \t]*)```[^\n`]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)


def program(item: Mapping[str, Any], tests: str, answer: str, *, prose: bool) -> list[str]:
    """Return the parts to run in order. With `prose` the answer is a chat turn, or else it continues the prompt."""
    if "entry_point" not in item:
        return [extract(answer, r"\w+") if prose else answer, item.get("test_setup_code") or "", tests]
    code = extract(answer, re.escape(item["entry_point"])) if prose else answer
    whole = prose and _defines(code, re.escape(item["entry_point"]))
    return [item["prompt"], code, tests] if whole else [item["prompt"] + code, tests]  # The prompt has the imports.


def extract(answer: str, name: str) -> str:
    """Return the first code block that defines a matching function, or else the first block, or else the answer."""
    answer = answer.rpartition("</think>")[2].replace("\r\n", "\n")
    blocks = [re.sub(rf"(?m)^{indent}", "", code) for indent, code in _FENCED.findall(answer)]
    bare = answer.partition("```")[0].partition("[DONE]")[0].replace("[BEGIN]", "")
    return next((code for code in [*blocks, bare] if _defines(code, name)), [*blocks, bare][0])


def _defines(code: str, name: str) -> bool:
    return bool(re.search(rf"(?m)^def {name}\s*\(", code))


def solve(loaded: "LoadedTask", lm: Any) -> list[Item]:
    items = []
    for name, task in loaded.tasks.items():
        requests = loaded.requests(name, lm)
        answers = iter(lm.generate_until([request for request in requests for _ in range(request.repeats)]))
        for index, request in zip(loaded.chosen[name], requests, strict=True):
            doc, responses = request.doc, [next(answers) for _ in range(request.repeats)]
            prefix = task.doc_to_prefix(doc) or ""
            prose = bool(prefix) or loaded.task.chat_template
            programs = [program(doc, task.doc_to_target(doc), prefix + text, prose=prose) for text in responses]
            items.append(Item(task=name, index=index, responses=responses, programs=programs))
    return items
