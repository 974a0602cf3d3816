"""A config file means the same in any style of YAML, and a damaged one is refused in one line."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from quantmill.config import config_file
from quantmill.errors import QuantmillError
from support.project import ROOT

DEMO = (ROOT / "config/config.yaml").read_bytes()
NOISE = st.lists(st.sampled_from(b"\t\n\r :-[]{}&*!|>'\"%?,#\xe9\xff0"), max_size=3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("yaml") / "c.yaml"


@settings(max_examples=200)
@given(edits=st.lists(st.tuples(st.integers(0, len(DEMO)), st.integers(0, 9), NOISE), min_size=1, max_size=8))
def test_damaged_yaml_gives_a_config_or_one_line(path, edits):
    data = bytearray(DEMO)
    for start, length, noise in edits:
        data[start : start + length] = noise
    path.write_bytes(data)
    try:
        assert config_file.load([path]).models
    except QuantmillError as error:
        assert "c.yaml" in str(error) and "\n" not in str(error)


@settings(max_examples=30)
@given(
    example=st.sampled_from(sorted((ROOT / "config/examples").glob("*.yaml"))),
    flow=st.sampled_from([True, False, None]),
    indent=st.integers(2, 6),
    random=st.randoms(use_true_random=True),
)
def test_a_config_does_not_depend_on_its_order_or_style(path, example, flow, indent, random):
    def shuffled(node):
        if isinstance(node, dict):
            return {key: shuffled(node[key]) for key in random.sample(list(node), len(node))}
        return list(map(shuffled, node)) if isinstance(node, list) else node

    raw = shuffled(yaml.safe_load(example.read_text()))
    path.write_text(yaml.safe_dump(raw, sort_keys=False, default_flow_style=flow, indent=indent))
    assert config_file.load([path]) == config_file.load([example])
