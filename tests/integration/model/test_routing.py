"""A token counts in an expert's Hessian as much as that expert's output counts for the token."""

import pytest
import torch

from quantmill.calibration.hessians import ActivationStatistics
from quantmill.calibration.layout import Layout
from quantmill.model import routing
from quantmill.model.hooks import MatmulHooks
from quantmill.model.streamed import StreamedModel
from support import tiny

BLOCK = "model.layers.0"
KINDS = {"qwen3_moe": tiny.EXPERTS, "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2}}


@pytest.mark.parametrize("kind", KINDS)
def test_an_expert_s_hessian_weighs_its_tokens_and_its_importance_matrix_does_not(spm, tmp_path, kind):
    model = StreamedModel(tiny.model(tmp_path / "m", spm, kind, num_hidden_layers=1, **KINDS[kind]), device="cpu")
    generator = torch.Generator().manual_seed(0)
    hidden, weights = torch.randn(50, 256, generator=generator), torch.rand(50, 2, generator=generator)
    chosen, inputs = torch.rand(50, 4, generator=generator).topk(2).indices, ActivationStatistics()
    with model.holding(BLOCK), routing.watched(model.module) as routed:
        parameters = model.parameters(BLOCK)
        with MatmulHooks(parameters, inputs.watcher(Layout(model).matrices(0, parameters), routed)):
            model.blocks[BLOCK].mlp.experts(hidden, chosen, weights)
    moments = inputs.moments[f"{BLOCK}.mlp.experts.gate_up_proj"]
    for expert in range(4):
        scaled = torch.nn.functional.normalize(hidden) * (weights * (chosen == expert)).sum(1, keepdim=True)
        assert torch.allclose(moments.dense(slice(expert, expert + 1))[0], scaled.T @ scaled, atol=1e-5)
        assert torch.allclose(moments.squares[expert], hidden[(chosen == expert).any(1)].square().sum(0), rtol=1e-4)
