"""Padding leaves a model's logits as they are, and opens the small types to its down projections."""

import json

import numpy as np
import pytest
import torch

from quantmill.errors import QuantmillError
from quantmill.fit import architectures
from quantmill.model import widths
from quantmill.model.streamed import StreamedModel
from quantmill.sources.transforms import padding
from quantmill.workflow import lifecycle
from support import tiny
from support.architectures import CONFIGS
from support.project import QuickProject, small_config

NARROW = {"intermediate_size": 96, "num_hidden_layers": 2}
FAMILIES = {
    "llama": {"mlp_bias": True},
    "phi3": {},
    "mixtral": {},
    "granitemoe": {},
    "llama4_text": {"intermediate_size_mlp": 288},
    "qwen2_moe": {"moe_intermediate_size": 64},
    "deepseek_v3": {"moe_intermediate_size": 160, "n_shared_experts": 2},
}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_padded_model_has_the_same_logits_and_the_planned_shapes(spm, tmp_path, kind):
    keys = {key: value for key, value in CONFIGS.get(kind, {}).items() if key != "model_type"}
    keys = {key: value for key, value in keys.items() if key not in ("vocab_size", "layer_types")}
    source = tiny.model(tmp_path / "m", spm, kind, torch.float32, **keys | NARROW | FAMILIES[kind], pad_token_id=0)
    with tiny.edited_weights(source) as tensors:
        tensors |= {name: 0.1 * torch.randn_like(tensor) for name, tensor in tensors.items() if name.endswith("bias")}
    model, wider = StreamedModel(source, device="cpu"), widths.of_config(config_of(source))
    padding.write(model, wider, padded := tmp_path / "padded", trust_remote_code=False)
    tokens = list(range(5, 37))
    np.testing.assert_allclose(StreamedModel(padded, device="cpu").logits(tokens), model.logits(tokens), atol=1e-4)
    before, after = (architectures.outline(config_of(folder)) for folder in (source, padded))
    planned = widths.padded_outline(before, wider)
    assert (planned.tensors, planned.metadata) == (after.tensors, after.metadata)
    assert {tensor.shape[0] % 256 for tensor in after.tensors if "ffn_down" in tensor.name and tensor.is_matrix} == {0}


def test_layers_with_unknown_names_are_refused(spm, tmp_path):
    source = tiny.model(tmp_path / "m", spm, "phi", **NARROW)
    with pytest.raises(QuantmillError, match=r"pad: .* does not know the layers of model\.layers\.0"):
        padding.write(StreamedModel(source, device="cpu"), {96: 256}, tmp_path / "padded", trust_remote_code=False)


def test_a_model_of_whole_blocks_is_not_copied_and_a_gguf_is_refused(here, llama, llama_gguf):
    variants = [{"method": "tuned", "bpw": 3, "pad": True}]
    steps = {spec.step for spec in lifecycle.make_plan([], small_config(llama, variants)).jobs}
    assert "tuned" in steps and not steps & {"pad", "convert_padded"}
    with pytest.raises(QuantmillError, match=r"variants\[0\].*pad: a GGUF source"):
        lifecycle.make_plan([], small_config(llama_gguf, variants))


@pytest.mark.slow
def test_a_padded_file_is_better_within_the_same_bytes(spm, tmp_path):
    source = tiny.model(tmp_path / "m", spm, num_hidden_layers=1, intermediate_size=992)
    variants = [{"method": "tuned", "match": "IQ2_XS", "pad": pad} for pad in (False, True)]
    project = QuickProject(tmp_path / "run", small_config(source, variants))
    project.run()
    plain, padded = (project.rows[name] for name in ("tuned-IQ2_XS", "tuned-IQ2_XS-padded"))
    assert (plain["padded_widths"], padded["padded_widths"]) == ({}, {"992": 1024})
    assert padded["bytes"] == pytest.approx(plain["bytes"], rel=0.02)
    assert padded["bpw"] / padded["bytes"] == pytest.approx(plain["bpw"] / plain["bytes"], rel=0.002)
    assert padded["divergence"]["text"]["kld"] < plain["divergence"]["text"]["kld"]
    held = [row["fit"][0]["devices"][0]["weight_bytes"] for row in (plain, padded)]
    assert held[1] == pytest.approx(held[0], rel=0.1) and padded["tuning"]["type_list"] is None
