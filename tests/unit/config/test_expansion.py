"""The lists in a config expand to every combination, and each variant gets a safe name of its own."""

import copy
import itertools
import math
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from quantmill.config import config_file, expansion, matrix
from quantmill.errors import QuantmillError
from support.project import ROOT

EXAMPLES = [yaml.safe_load(path.read_text()) for path in sorted((ROOT / "config/examples").glob("*.yaml"))]
for model in (model for example in EXAMPLES for model in example["models"] if isinstance(model, dict)):
    model.pop("config", None)  # It may hold anything, so damage to it would prove nothing.
ODD = [None, True, -1, 0, 10**30, 1.5, math.inf, math.nan, "", " ", "..", "../x", "/", "~nobody-0", "\0", "é" * 300]
ODD += ["{", "32k", "24 GB", "Q4_K_M", "http://", [], [[]], [None], {}, {"a": 1}, {1: 2}, ["a", "A"]]


def entries(**choices):
    lists = {
        key: st.lists(st.sampled_from(values), min_size=1, max_size=3, unique=True) for key, values in choices.items()
    }
    return st.fixed_dictionaries(lists)


CORPORA = ["builtin-calibration", "builtin-heldout"]
ENTRIES = st.one_of(
    entries(method=["stock"], type=["Q4_K_M", "Q2_K", "IQ3_M", "Q5_0"], calibration=CORPORA),
    entries(method=["tuned"], bpw=[2, 2.5, 4.25, 12], calibration=CORPORA),
    entries(method=["rtn", "gptq", "awq"], bits=[4, 8], group_size=["auto", 32, 128], symmetric=[True, False]),
    entries(method=["sinq", "asinq"], bits=[2, 3, 4, 8], tiling=["1d", "2d"]),
    entries(method=["int8", "fp8"], granularity=["channel", "tensor"], activations=[True, False]),
)


def expanded(*variants):
    found = expansion.variants(config_file.parse({"models": ["a/b"], "variants": list(variants)}))
    return {variant.name: variant.model_dump(exclude={"entry"}) for variant in found}


@given(entry=ENTRIES)
def test_lists_give_the_variants_that_one_entry_for_each_combination_gives(entry):
    singles = [dict(zip(entry, values, strict=True)) for values in itertools.product(*entry.values())]
    assert len(expanded(entry)) == len(singles)
    assert expanded(entry) == expanded(*singles) == expanded({key: values[::-1] for key, values in entry.items()})


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def test_a_damaged_config_is_refused_with_a_message_or_has_safe_names():
    outcomes = set()

    @settings(max_examples=200)
    @given(example=st.integers(0, len(EXAMPLES) - 1), value=st.sampled_from(ODD), rename=st.booleans(), data=st.data())
    def check(example, value, rename, data):
        found = list(places(raw := copy.deepcopy(EXAMPLES[example])))
        node, key = found[data.draw(st.integers(0, len(found) - 1))]
        node["name" if rename and isinstance(node, dict) else key] = value
        try:
            config = config_file.parse(raw)
        except QuantmillError:
            outcomes.add("refused")
            return
        outcomes.add("accepted")
        for names in (list(matrix.models(config)), [variant.name for variant in expansion.variants(config)]):
            assert len({name.casefold() for name in names}) == len(names)
            assert all(Path(name).name == name and not name.startswith(".") for name in names)

    check()
    assert outcomes == {"accepted", "refused"}


def test_tokens_expand_only_the_high_effort():
    rows = expanded(
        {"method": "tuned", "match": "Q4_K_M", "effort": ["normal", "high"], "tokens": ["500k", "1.5M", "2M"]}
    )
    assert {name.removeprefix("tuned-Q4_K_M"): row["tokens"] for name, row in rows.items()} == {
        "": None,
        "-high-500k": 512_000,
        "-high-1536k": 1536 * 1024,
        "-high-2M": 2 * 2**20,
    }


def test_a_match_names_a_row_unless_that_is_the_stock_file_of_its_type():
    rivals = {"method": "existing", "source": ["Q2_K.gguf", "v2.gguf", "Best.gguf"], "name": "{type}"}
    tuned = {"method": "tuned", "match": ["q4_k_m", "Q2_K", "v2", "best", "Q6_K"]}
    rows = expanded(tuned, rivals, {"method": "stock", "type": "Q4_K_M"})
    targets = [(row["target"]["match"], row["target"]["row"]) for row in rows.values() if row["target"]]
    assert targets == [("Q4_K_M", None), (None, "Q2_K"), (None, "v2"), (None, "Best"), ("Q6_K", None)]


def test_a_variant_belongs_to_the_models_that_have_the_row_it_matches():
    rivals = [{"method": "existing", "source": f"{model}.gguf", "name": "theirs", "model": model} for model in "ab"]
    config = {"models": ["x/a", "x/b", "x/c"], "variants": [*rivals, {"method": "tuned", "match": "theirs"}]}
    found = expansion.variants_of(config_file.parse(config))
    assert {name: len(own) for name, own in found.items()} == {"a": 2, "b": 2, "c": 0}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"match": "Q4_K_M", "tokens": "2M"}], "tokens is the text that `effort: high` trains on"),
        ([{"match": "their"}, {"bpw": 4, "name": "theirs"}], "another variant of the model; did you mean theirs"),
        ([{"match": "b", "name": "a"}, {"match": "a", "name": "b"}], "has to match itself"),
        ([{"kld": 0.05, "prune_if_better": 0.25}], "use size or fit"),
        ([{"fit": {"gpu": "4090", "context": "8k", "ram": "256MB"}}], "is not a size of memory"),
        ([{"fit": {"gpu": "4090", "context": "8k", "min_tps": 5}}], "add `ram`"),
    ],
)
def test_a_target_that_makes_no_sense_is_refused(entries, message):
    with pytest.raises(QuantmillError, match=message):
        expanded(*({"method": "tuned"} | entry for entry in entries))
