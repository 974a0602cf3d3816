"""Checks and timings use these fixed prompts. Corpora take theirs from `seeds`."""

import itertools
from functools import cache
from typing import NamedTuple

import yaml

from quantmill.corpus.builtin import DATA


class SeedPrompt(NamedTuple):
    text: str
    is_request: bool  # A request goes through the chat template. Any other prompt is an opening to continue.


@cache
def _groups() -> dict[str, list[SeedPrompt]]:
    written = yaml.safe_load((DATA / "probes.yaml").read_bytes())
    return {
        name: [SeedPrompt(text, kind == "ask") for entry in entries for kind, text in entry.items()]
        for name, entries in written.items()
    }


def held_out(group: str) -> list[SeedPrompt]:
    """Return a few prompts of one group, none of which any calibration has seen."""
    return _groups()[group][3::4]


def probe_text() -> str:
    """Return a fixed text with prose, code, digits and many scripts, for checks."""
    turns = itertools.zip_longest(*_groups().values())
    return "\n".join(prompt.text for turn in turns for prompt in turn if prompt)
