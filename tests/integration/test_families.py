"""The manual's table of architectures is what the methods do with a tiny random model of each family."""

import pytest
import torch

from quantmill.errors import QuantmillError
from quantmill.model.streamed import StreamedModel
from quantmill.model.walk import LayerWalk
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
    families.write_model("Gemma 4, with shared caches", here / "m", spm)
    with pytest.raises(QuantmillError, match="cannot be run one block at a time, as"):
        lifecycle.make_plan([], {"models": [{"source": "./m", **keys}], "variants": [entry]})


def test_blocks_that_share_their_choice_of_tokens_are_walked_exactly_or_refused(spm, tmp_path):
    model = StreamedModel(families.write_model("GLM-5.2", tmp_path / "m", spm), device="cpu")

    def walked(length, keep):
        """A copy of the hidden states has lost the choice, as those in a file have."""
        tokens, walk = torch.arange(length)[None], LayerWalk(model, [(1, length)])
        with torch.no_grad(), model.holding(""):
            hidden = walk.embed(tokens)
            for block in walk.blocks:
                with model.holding(block):
                    hidden = walk.run(block, keep(hidden))
            return walk.logits(hidden)[0].numpy()

    for length, keep in ((64, torch.clone), (96, lambda hidden: hidden)):
        assert abs(walked(length, keep) - model.logits(range(length))).max() < 1e-4
    with pytest.raises(QuantmillError, match="a `length` of at most 64"):
        walked(96, torch.clone)
