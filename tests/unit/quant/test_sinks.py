"""Costly inputs count in a Hessian only as far as they come again."""

import pytest
import torch

from quantmill.quant import factor
from quantmill.quant.codebooks import CODEBOOK_GRIDS
from quantmill.quant.grids import STEP
from quantmill.quant.moments import Moments
from quantmill.quant.sinks import TOKENS_PER_CANDIDATE, Candidates
from quantmill.quant.wavefront import Wavefront
from support.tiny import DEVICES

TOKENS, COLUMNS = 2048, 256


def windows(repeated, device="cpu"):
    """Return inputs and costs. The first token of each of 8 windows costs as much as twice the window's others."""
    torch.manual_seed(0)
    vectors, costs = torch.randn(8, TOKENS // 8, COLUMNS), torch.ones(8, TOKENS // 8)
    costs[:, 0] = 2 * 255
    if repeated:
        vectors[:, 0] = torch.randn(COLUMNS) + 0.01 * vectors[:, 0]
    return vectors.to(device), costs.to(device)


def sinks_of(vectors, costs, matrices=(0,) * 8):
    candidates = Candidates.empty(TOKENS // TOKENS_PER_CANDIDATE, COLUMNS, vectors.device)
    for window in zip(vectors, costs, matrices, strict=True):
        candidates.add(*window)
    return candidates.sinks(costs.sum(), Candidates.empty(2, COLUMNS, vectors.device))


@pytest.mark.parametrize("device", DEVICES)
def test_a_costly_input_that_comes_again_gets_its_share_of_the_loss(device):
    assert sinks_of(*windows(True, device)).share == pytest.approx(2, rel=0.01)


def test_costly_inputs_that_differ_or_enter_different_experts_are_no_sinks():
    assert sinks_of(*windows(False)).share == 0
    assert sinks_of(*windows(True), matrices=range(8)).share == 0


def test_a_tensor_without_gradients_has_no_sinks():
    vectors, costs = windows(True)
    assert sinks_of(vectors, 0 * costs).share == 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_sink_is_rounded_far_better_at_little_cost_to_the_rest(device):
    (vectors, costs), weights, errors = windows(True, device), torch.randn(1, 128, COLUMNS).to(device), []
    moments = Moments.empty(1, COLUMNS, vectors.device)
    moments.add(vectors.flatten(0, 1))
    for _ in range(2):
        solver = Wavefront(factor.factorize(moments, STEP, together=STEP))
        errors.append((vectors[0] @ solver.solve(weights, CODEBOOK_GRIDS["IQ3_XXS"]).errors[0].T).square().sum(1))
        moments.add_sinks(sinks_of(vectors, costs))
    assert errors[1][0] < 0.4 * errors[0][0] and errors[1][1:].sum() < 1.1 * errors[0][1:].sum()


def test_a_sink_of_one_expert_leaves_a_pooled_hessian_alone():
    (vectors, costs), moments = windows(True), Moments.empty(2, COLUMNS, torch.device("cpu"), hessians=1)
    for matrix, half in enumerate(vectors.flatten(0, 1).chunk(2)):
        moments.add(half, matrix)
    pooled = moments.dense(slice(1))
    moments.add_sinks(sinks_of(vectors, costs, matrices=[1] * 8))
    assert torch.equal(moments.dense(slice(1)), pooled)
    assert moments.diagonal.sum(1).tolist() == pytest.approx([TOKENS / 2, TOKENS / 2 + 2 * TOKENS], rel=0.01)
