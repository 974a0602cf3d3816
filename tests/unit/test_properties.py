"""Properties that hold for any input, on inputs drawn from fixed seeds."""

import copy
import math
import random
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from quantmill.config import expansion, matrix, reading
from quantmill.config.sizes import parse_bytes, parse_tokens
from quantmill.errors import QuantmillError
from quantmill.quant import allocation
from support.project import ROOT

SEEDS = pytest.mark.parametrize("seed", range(5))
CONFIGS = sorted((ROOT / "config").glob("examples/*.yaml"))
ODD = [None, True, -1, 0, 10**30, 1.5, math.inf, math.nan, "", " ", "..", "../x", "/", "~nobody-0", "\0", "é" * 300]
ODD += ["{", "32k", "24 GB", "Q4_K_M", "http://", [], [[]], [None], {}, {"a": 1}, {1: 2}, ["a", "A"]]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@SEEDS
def test_a_damaged_config_is_refused_with_a_message_or_has_safe_names(seed):
    draw, accepted = random.Random(seed), 0
    configs = [yaml.safe_load(path.read_text()) for path in CONFIGS]
    for _ in range(400):
        raw = copy.deepcopy(draw.choice(configs))
        for model in raw["models"]:
            if isinstance(model, dict):
                model.pop("config", None)
        node, key = draw.choice(list(places(raw)))
        node[draw.choice([key, key, "name"]) if isinstance(node, dict) else key] = draw.choice(ODD)
        with suppress(QuantmillError):
            config, accepted = reading.parse(raw), accepted + 1
            for names in (list(matrix.models(config)), [variant.name for variant in expansion.variants(config)]):
                assert len({name.casefold() for name in names}) == len(names)
                assert all(Path(name).name == name and not name.startswith(".") for name in names)
    assert 0 < accepted < 400


@SEEDS
def test_damaged_yaml_gives_a_config_or_one_line(here, seed):
    draw = random.Random(seed)
    for _ in range(60):
        data = bytearray((ROOT / "config/config.yaml").read_bytes())
        for _ in range(draw.randint(1, 8)):
            at = draw.randrange(len(data))
            data[at : at + draw.randint(0, 9)] = draw.choices(
                b"\t\n\r :-[]{}&*!|>'\"%?,#\xe9\xff0", k=draw.randint(0, 3)
            )
        (here / "c.yaml").write_bytes(data)
        try:
            assert reading.load([here / "c.yaml"]).models
        except QuantmillError as error:
            assert "c.yaml" in str(error) and "\n" not in str(error)


@SEEDS
def test_a_config_does_not_depend_on_its_order_or_style(here, seed):
    def shuffled(node):
        if isinstance(node, dict):
            return {key: shuffled(node[key]) for key in draw.sample(list(node), len(node))}
        return list(map(shuffled, node)) if isinstance(node, list) else node

    draw = random.Random(seed)
    for path in CONFIGS:
        style = {"default_flow_style": draw.choice([True, False, None]), "indent": draw.randint(2, 6)}
        (here / "c.yaml").write_text(
            yaml.safe_dump(shuffled(yaml.safe_load(path.read_text())), sort_keys=False, **style)
        )
        assert reading.load([here / "c.yaml"]) == reading.load([path])


@SEEDS
def test_a_size_is_its_number_times_its_unit_or_is_refused(seed):
    draw = random.Random(seed)
    for _ in range(500):
        hundredths, power, base = draw.randint(100, 10**6), draw.randint(1, 4), draw.choice([1000, 1024])
        unit = " kMGT"[power] + "i" * (base == 1024) + draw.choice(["B", ""])
        space, case = draw.choice(["", " ", "\xa0"]), draw.choice([str, str.lower, str.upper])
        text = case(f"{hundredths // 100}.{hundredths % 100:02}{space}{unit}")
        assert parse_bytes(text) == hundredths * base**power // 100
        assert parse_tokens(case(f"{hundredths % 999 + 1}k")) == 1024 * (hundredths % 999 + 1)
        noise = "".join(draw.choices("0123456789.,-+e_ kKgGiIbB²٣", k=draw.randint(0, 7)))
        for parse, least in ((parse_bytes, 1000), (parse_tokens, 1)):
            try:
                assert parse(noise) >= least and not set(noise) & set("-+e")
            except ValueError as error:
                assert f'"{noise}" is not a' in str(error)


@SEEDS
def test_an_allocation_fits_and_no_single_change_improves_it(seed):
    """With ties, options that are worse in every way, losses of zero, and tensors that have no choice."""
    draw = random.Random(seed)
    for _ in range(40):
        unit = 10 ** draw.randint(0, 9)
        options = [
            [(unit * draw.randint(1, 30), draw.choice([0, 1, draw.random(), 1e-12])) for _ in range(draw.randint(1, 6))]
            for _ in range(draw.randint(1, 25))
        ]
        budget = draw.randint(*(sum(end(choices)[0] for choices in options) for end in (min, max)))
        picks = allocation.choose(options, budget)
        chosen = [choices[pick] for choices, pick in zip(options, picks, strict=True)]
        spare = budget - sum(size for size, _ in chosen)
        assert spare >= 0 and picks == allocation.choose(options, budget)
        for choices, (size, loss) in zip(options, chosen, strict=True):
            assert all(other > loss - 1e-9 for larger, other in choices if larger - size <= spare)
