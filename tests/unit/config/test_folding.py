"""Folding is asked for, and a variant's name shows it."""

import pytest

from quantmill.config import config_file, expansion
from quantmill.errors import QuantmillError


def variant_of(**entry):
    (variant,) = expansion.variants(config_file.parse({"models": ["a/b"], "variants": [entry]}))
    return variant


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ({"method": "tuned", "match": "Q4_K_M"}, "tuned-Q4_K_M"),
        ({"method": "tuned", "bpw": 3, "effort": "high"}, "tuned-3bpw-high"),
        ({"method": "tuned", "format": "mlx", "bpw": 4.5}, "tuned-mlx-4.5bpw"),
        ({"method": "gptq"}, "gptq-4bit"),
        ({"method": "nvfp4"}, "nvfp4"),
        ({"method": "mxfp4", "activations": True}, "mxfp4-a4"),
        ({"method": "int8", "activations": True}, "int8-a8"),
        ({"method": "tuned", "bpw": 4, "name": "mine"}, "mine"),
        ({"method": "nvfp4", "name": "unfolded"}, "unfolded"),
    ],
)
def test_a_variant_is_folded_only_on_request_and_its_name_then_says_so(entry, name):
    default, folded = variant_of(**entry), variant_of(**entry, fold=True)
    assert default == variant_of(**entry, fold=False)
    assert (default.name, default.fold, folded.name, folded.fold) == (name, False, f"{name}-folded", True)


def test_a_given_name_says_folded_once():
    assert variant_of(method="tuned", bpw=4, fold=True, name="Folded-{target}").name == "Folded-4bpw"


@pytest.mark.parametrize("entry", [{"method": "awq"}, *({"method": m, "format": "gguf"} for m in ("awq", "sinq"))])
def test_a_method_that_is_a_fold_counts_as_folded_and_refuses_to_do_without(entry):
    assert variant_of(**entry).fold
    with pytest.raises(QuantmillError, match="always folds"):
        variant_of(**entry, fold=False)


def test_int8_folds_only_for_quantized_activations():
    with pytest.raises(QuantmillError, match="activations: true"):
        variant_of(method="int8", fold=True)
