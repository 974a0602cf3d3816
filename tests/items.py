"""Small task files, in the forms that users bring."""

import json

from tests import tiny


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
