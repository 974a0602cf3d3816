"""Generated text starts from these seed prompts. The two splits share none."""

import itertools
from typing import NamedTuple

import numpy as np


class SeedPrompt(NamedTuple):
    text: str
    is_request: bool  # A request goes through the chat template. Any other prompt is an opening to continue.


def _ask(text: str) -> SeedPrompt:
    return SeedPrompt(text, is_request=True)


def _open(text: str) -> SeedPrompt:
    return SeedPrompt(text, is_request=False)


# In each group, every fourth prompt belongs to the test split.
_GROUPS = {
    "prose": [
        _open("The ferry was already an hour late when the harbour master"),
        _open("Glaciers shape a valley in three ways. The first"),
        _ask("Describe how the printing press changed trade and religion in Europe."),
        _open("For most of the nineteenth century, the town lived from"),
        _open("The city council voted on Tuesday to"),
        _ask("Write a short story about a beekeeper who cannot sleep."),
        _open("Abstract. We measured the effect of soil temperature on"),
        _ask("Explain how vaccines train the immune system."),
    ],
    "code": [
        _ask("Write a Python class for a least-recently-used cache, with tests."),
        _open("#include <stdio.h>\n#include <stdlib.h>\n\n/* A ring buffer of bytes. */\n"),
        _ask("Write an SQL query that lists each customer's three largest orders, and explain it."),
        _ask("Write a Go function that merges overlapping intervals."),
        _open("// Fetch a page of results, and retry on failure.\nexport async function"),
        _ask("Show me a Rust program that counts the words in a file."),
        _open("#!/bin/bash\n# Rotate the logs and keep the last 7 days.\n"),
        _open("import java.util.*;\n\npublic class Inventory {\n"),
    ],
    "maths": [
        _ask("A tank holds 840 litres and drains at 35 litres a minute. When is it a quarter full? Show each step."),
        _open("Theorem. Every bounded monotone sequence of real numbers converges.\nProof."),
        _ask("Solve 3x^2 - 14x + 8 = 0, and check both roots."),
        _ask("Tickets cost $12 for adults and $7 for children. 45 tickets brought in $450. How many were for adults?"),
        _open("To evaluate $\\int_0^1 x e^{2x}\\,dx$, we"),
        _ask("Two fair dice are thrown. What is the probability that their product is even? Explain."),
        _open("Question: Mia buys 6 boxes of 24 pencils and gives away 57. How many are left?\nAnswer:"),
        _open("Lemma. The square of an odd integer leaves remainder 1 when divided by 8.\nProof."),
    ],
    "chat": [
        _ask("I have a job interview tomorrow and I'm nervous. Any advice?"),
        _ask("Plan three cheap vegetarian dinners, with a shopping list."),
        _ask("Draft a polite email asking my landlord to repair the heating."),
        _ask("My laptop gets hot and slow after an hour. What should I check?"),
        _ask("Compare renting and buying a home in a table."),
        _ask("Give me JSON that describes three imaginary books, with title, year and genres."),
        _ask("Why is the sky blue? Explain it as you would to a child."),
        _ask("Help me plan a rainy weekend with two small children."),
    ],
    "languages in Latin script": [
        _ask("Explique pourquoi les saisons changent au cours de l'année."),
        _open("Die Geschichte der Eisenbahn in den Alpen beginnt"),
        _ask("¿Cómo se prepara una buena tortilla de patatas?"),
        _open("Le marché du samedi matin commence bien avant"),
        _open("A floresta amazônica influencia o clima porque"),
        _ask("Racconta la storia di una città di mare."),
        _ask("Jelaskan bagaimana padi ditanam dan dipanen."),
        _ask("Wie funktioniert eine Wärmepumpe?"),
        _open("Zimą w górach najważniejsze jest"),
        _ask("Hãy giới thiệu về các mùa trong năm ở Việt Nam."),
        _open("İstanbul'da sabahın erken saatlerinde"),
        _open("Los volcanes de los Andes se formaron cuando"),
    ],
    "languages in other scripts": [
        _ask("请介绍一下茶叶的种类和制作方法。"),
        _open("日本の鉄道が時間に正確な理由は、"),
        _ask("Расскажи, как устроена Солнечная система."),
        _open("春节前的最后一个星期，"),
        _ask("건강한 수면 습관을 만드는 방법을 알려 주세요."),
        _ask("اشرح أهمية الماء في حياة الإنسان."),
        _ask("भारत में मानसून खेती के लिए क्यों ज़रूरी है?"),
        _open("В маленьком городе на берегу реки"),
        _open("人工智能在医疗领域的应用主要包括"),
        _open("Найдовша річка України бере початок"),
        _open("Η ιστορία των ελληνικών νησιών"),
        _ask("おいしいご飯の炊き方を教えてください。"),
    ],
}


def ordered(split: str, random: np.random.Generator) -> list[SeedPrompt]:
    """Return a split's prompts, shuffled within each group and dealt from the groups in turn, so a few cover all."""
    groups = [
        [group[index] for index in random.permutation(len(group)) if (index % 4 == 3) == (split == "test")]
        for group in _GROUPS.values()
    ]
    return [prompt for turn in itertools.zip_longest(*groups) for prompt in turn if prompt]


def held_out(group: str) -> list[SeedPrompt]:
    """Return the prompts of one group that belong to the test split."""
    return _GROUPS[group][3::4]


def probe_text() -> str:
    """Return a fixed text with prose, code, digits and many scripts, for checks."""
    turns = itertools.zip_longest(*_GROUPS.values())
    return "\n".join(prompt.text for turn in turns for prompt in turn if prompt)
