"""A matrix moves towards its least-squares refit, as far as the tokens agree on it."""

import pytest
import torch

from quantmill.quant import refit
from quantmill.quant.factor import factorize
from quantmill.quant.moments import Moments

COLUMNS, TOKENS = 32, 8192


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [16, 64])  # The first are summed at the outputs, and the second at the inputs.
def test_sums_are_those_of_the_outputs_shortfalls_times_the_inputs(rows):
    weights = {name: torch.randn(2, rows, COLUMNS) for name in ("gate", "up")}
    original, drifted = torch.randn(2, 20, COLUMNS)
    shortfalls, some = refit.Shortfalls(weights), torch.tensor([5, 2])
    for part in (slice(12), slice(12, None)):
        shortfalls.add(original[part], drifted[part], 1)
    for name, own in weights.items():
        expected = ((original - drifted) @ own[1].T).T @ (drifted / drifted.square().sum(1, keepdim=True))
        torch.testing.assert_close(shortfalls.sums(name, some), torch.stack([0 * expected, expected])[:, some])


def step(weights, original, drifted, part=0.5):
    moments, shortfalls = Moments.empty(1, COLUMNS, drifted.device), refit.Shortfalls({"w": weights[None]})
    moments.add(drifted)
    shortfalls.add(original[: TOKENS // 2], drifted[: TOKENS // 2], 0)
    early = shortfalls.sums("w", refit.sampled_rows(len(weights))).clone()
    shortfalls.add(original[TOKENS // 2 :], drifted[TOKENS // 2 :], 0)
    refit.to_step(sums := shortfalls.sums("w", slice(None)), early, part, factorize(moments, 32, together=32))
    return sums[0] / moments.diagonal.sum()


def test_a_drift_that_all_tokens_share_is_undone_in_every_row():
    weights, drifted = torch.randn(200, COLUMNS), torch.randn(TOKENS, COLUMNS)
    wanted = weights @ (change := 0.05 * torch.randn(COLUMNS, COLUMNS))
    missed = (step(weights, drifted + drifted @ change.T, drifted) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert missed.max() < 0.15  # Damping keeps about a tenth of it.


def test_a_drift_of_noise_moves_far_less_than_its_refit():
    weights, drifted = torch.randn(200, COLUMNS), torch.randn(TOKENS, COLUMNS)
    original = drifted + 0.3 * torch.randn_like(drifted)
    whole = torch.linalg.lstsq(drifted, (original - drifted) @ weights.T).solution
    assert step(weights, original, drifted).norm() < 0.25 * whole.norm()


@pytest.mark.parametrize("part", [0, 1])
def test_a_matrix_that_only_one_half_of_the_tokens_reached_stays(part):
    drifted = torch.randn(TOKENS, COLUMNS)
    assert not step(torch.randn(8, COLUMNS), 2 * drifted, drifted, part).any()
