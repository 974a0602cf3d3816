"""The manual's table of architectures is what the methods do with a tiny random model of each family."""

import pytest

from quantmill.errors import QuantmillError
from quantmill.workflow import lifecycle
from support import families
from support.marks import slow_except


@pytest.mark.parametrize("family", slow_except(families.FAMILIES, "Mixtral", "Phi-3"))
def test_a_family_does_what_the_manual_says(engine, spm, tmp_path, pytestconfig, family):
    if pytestconfig.getoption("engine"):
        pytest.skip("the table is of the default engine")
    found = families.line(families.row(family, engine, spm, tmp_path))
    assert found in families.PAGE.read_text(), f"{found.strip()}; run `python -m support.families`"


@pytest.mark.parametrize(
    ("keys", "entry"),
    [
        ({}, {"method": "tuned", "bpw": 4}),
        ({}, {"method": "gptq"}),
        ({}, {"method": "sinq", "format": "gguf"}),
        ({"stand_in": "Q8_0"}, {"method": "stock", "type": "Q4_0"}),
    ],
    ids=str,
)
def test_the_plan_refuses_to_walk_blocks_that_need_each_other(here, spm, keys, entry):
    families.write_model("GLM-5.2", here / "m", spm)
    with pytest.raises(QuantmillError, match="cannot be run one block at a time, as its blocks share"):
        lifecycle.make_plan([], {"models": [{"source": "./m", **keys}], "variants": [entry]})
