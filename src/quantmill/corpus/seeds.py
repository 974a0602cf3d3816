"""The model writes from seeds, which are drawn from the templates in data/train.yaml or data/test.yaml."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import yaml

from quantmill.config.corpora import Domain, apportion
from quantmill.corpus.builtin import DATA
from quantmill.schema import Strict

_Item = TypeVar("_Item")
_SLOT = re.compile(r"<<(?:(?P<low>\d+)-(?P<high>\d+)|(?P<name>[a-z_]+)\d?)>>")
_SYSTEM_SHARE, _THINKING_SHARE = 0.3, 0.35  # These shares of requests get a system prompt, and are reasoned about.
_FOLLOW_UPS, _MOST_OTHER_TOOLS = 2, 2


class Tool(Strict):
    name: str
    description: str
    parameters: dict[str, str]  # Each has its JSON type, a colon and its description.
    requests: list[str]
    result: str

    def schema_for_chat(self) -> dict[str, Any]:
        described = {name: text.split(": ", 1) for name, text in self.parameters.items()}
        properties = {name: {"type": kind, "description": meaning} for name, (kind, meaning) in described.items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Group(Strict):
    """These templates share a subject or a language."""

    domain: Domain
    weight: int = 1  # This is its share of its domain.
    requests: list[str] = []
    openings: list[str] = []
    tools: list[Tool] = []
    systems: list[str] = []
    follow_ups: list[str] = []
    slots: dict[str, list[str]] = {}


class Pool(Strict):
    shares: dict[Domain, int]
    slots: dict[str, list[str]]
    groups: list[Group]


class Seed(NamedTuple):
    text: str
    is_request: bool = False  # A request goes through the chat template. Any other text is an opening to continue.
    system: str = ""
    follow_ups: Sequence[str] = ()
    thinks: bool = False
    tools: Sequence[Tool] = ()
    answer: tuple[str, str] | None = None  # This is the name of the tool that the request needs, and its result.


@cache
def pool(split: str) -> Pool:
    return Pool.model_validate(yaml.safe_load((DATA / f"{split}.yaml").read_bytes()))


def domains(split: str, count: int) -> list[Domain]:
    """Return the domains of this many windows. Each has a run of them, so that every nth window covers all."""
    shares = pool(split).shares
    counts = apportion(count, list(shares.values()))
    return [domain for domain, own in zip(shares, counts, strict=True) for _ in range(own)]


def draw(split: str, domain: Domain, chance: random.Random) -> Iterator[Seed]:
    """Yield seeds without end. Groups take turns, and each uses all its templates before it repeats one."""
    streams = []
    for group in pool(split).groups:
        if group.domain == domain:
            streams += [_seeds(group, pool(split).slots | group.slots, chance)] * group.weight
    return map(next, _dealt(streams, chance))


def _dealt(items: Sequence[_Item], chance: random.Random) -> Iterator[_Item]:
    for _ in itertools.count():
        yield from chance.sample(items, len(items))


def _seeds(group: Group, slots: dict[str, list[str]], chance: random.Random) -> Iterator[Seed]:
    templates: list[tuple[Seed, Tool | None]] = [(Seed(text), None) for text in group.openings]
    templates += [(Seed(text, is_request=True), None) for text in group.requests]
    templates += [(Seed(text, is_request=True), tool) for tool in group.tools for text in tool.requests]
    for template, tool in _dealt(templates, chance):
        fill = _Filler(slots, chance)
        seed = template._replace(text=fill(template.text))
        if seed.is_request:
            has_system = group.systems and chance.random() < _SYSTEM_SHARE
            follow_ups = chance.sample(group.follow_ups, min(_FOLLOW_UPS, len(group.follow_ups)))
            offered = chance.sample(group.tools, chance.randint(1, _MOST_OTHER_TOOLS)) if group.tools else []
            if tool and tool not in offered:
                offered.insert(chance.randint(0, len(offered)), tool)
            seed = seed._replace(
                system=fill(chance.choice(group.systems)) if has_system else "",
                follow_ups=[fill(text) for text in follow_ups],
                thinks=group.domain == "reasoning" or chance.random() < _THINKING_SHARE,
                tools=offered,
                answer=(tool.name, fill(tool.result)) if tool else None,
            )
        yield seed


class _Filler:
    """This fills the slots of one seed. A slot keeps its value, and `<<city2>>` differs from `<<city>>`."""

    def __init__(self, slots: dict[str, list[str]], chance: random.Random) -> None:
        self._slots, self._chance, self._values = slots, chance, dict[str, str]()
        self._taken: set[str] = set()

    def __call__(self, template: str) -> str:
        return _SLOT.sub(self._value, template)

    def _value(self, slot: re.Match[str]) -> str:
        if slot[0] not in self._values:
            if slot["name"]:
                value = self._chance.choice([own for own in self._slots[slot["name"]] if own not in self._taken])
                self._taken.add(value)
            else:
                value = str(self._chance.randint(int(slot["low"]), int(slot["high"])))
            self._values[slot[0]] = self(value)
        return self._values[slot[0]]
