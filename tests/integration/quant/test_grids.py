"""Every grid against ggml's own decoder and encoder, and the solver on top of them."""

import pytest
import torch

from quantmill.config import gguf_types
from quantmill.quant import factor, sensitivity, solver
from quantmill.quant.codebooks import CODEBOOK_GRIDS
from quantmill.quant.grids import GRIDS, STEP
from quantmill.quant.wavefront import Wavefront
from support.ggml import Ggml
from support.oracle import GPTQ
from support.tiny import DEVICES
from support.vectors import correlated, hessian, moments

# Q2_0 needs a recent engine, and test_two_bit.py checks it there.
KINDS = [kind for kind in gguf_types.ALL_TYPES if kind not in (*gguf_types.FLOAT_TYPES, gguf_types.TWO_BIT_TYPE)]


@pytest.fixture(scope="module")
def grids():
    return GRIDS | CODEBOOK_GRIDS


@pytest.fixture(scope="module")
def ggml(engine):
    return Ggml(engine)


def awkward_weights(seed, columns):
    """Rows of every size, with outliers, gaps, constants and one sign."""
    torch.manual_seed(seed)
    weights = torch.randn(2, 12, columns) * 10 ** torch.empty(2, 12, 1).uniform_(-3, 1)
    weights[:, 0] = 0
    weights[:, 1] = 0.37
    weights[:, 2] = weights[:, 2].abs() + 1
    weights[:, 3] = -weights[:, 3].abs()
    weights[:, 4] *= torch.rand(2, columns) < 0.03
    weights[:, 5, seed] *= 300
    weights[:, 6, 32:96] = 0
    weights[:, 7] *= 1e-9
    return weights


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_ggml_decodes_what_the_solver_thinks_it_wrote(engine, ggml, grids, kind, device):
    grid, columns = grids[kind], 96 if kind in gguf_types.NARROW_TYPES else 512
    inputs = hessian(*(correlated(2000, columns, seed).to(device) for seed in range(2)))
    outputs = factor.factorize(moments(correlated(200, 12).to(device)), 5, together=1)
    for seed in range(4 if kind in GRIDS else 1):
        weights, gptq = awkward_weights(seed, columns).to(device), Wavefront(inputs)
        solutions = [solver.plain(weights, grid, inputs.importance)]
        solutions += [gptq.solve(weights, grid), gptq.solve(weights, grid, outputs)]
        for packed, errors, _ in solutions:
            assert packed.shape[2] == engine.tensor_types[kind].bytes_for(columns)
            slack = 1e-5 * torch.maximum(weights.abs(), errors.abs()).amax(2, keepdim=True).cpu() + 1e-12
            assert ((ggml.decode(kind, packed) - (weights - errors).cpu()).abs() <= slack).all()
        assert (solutions[0].errors.norm(dim=2) <= 0.7 * weights.norm(dim=2) + 1e-4)[:, 8:].all()


@pytest.mark.parametrize("kind", CODEBOOK_GRIDS)
def test_a_codebook_type_decodes_bit_for_bit(ggml, kind):
    grid, weights = CODEBOOK_GRIDS[kind], awkward_weights(0, 256).mT.contiguous()
    steps = zip(weights.split(STEP, 1), grid.units(weights).unbind(1), strict=True)
    rounded = [grid.round(step.contiguous(), torch.ones(2, STEP), units) for step, units in steps]
    packed = grid.pack(tuple(torch.stack(part, 1) for part in zip(*(step.parts for step in rounded), strict=True)))
    assert torch.equal(ggml.decode(kind, packed), torch.cat([step.values for step in rounded], 1).mT)


@pytest.mark.parametrize("kind", KINDS)
def test_the_scale_search_is_as_good_as_that_of_ggml(ggml, grids, kind):
    torch.manual_seed(0)
    weights, importance = 0.05 * torch.randn(1, 64, 512), torch.rand(1, 512) + 0.5
    decoded = ggml.decode(kind, ggml.encode(kind, weights, importance / importance.mean()))
    theirs = ((weights - decoded).square() * importance).sum()
    ours = solver.plain(weights, grids[kind], importance).costs.sum()
    assert ours < 1.03 * theirs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "share"), [("Q2_K", 0.4), ("Q4_K", 0.4), ("IQ4_NL", 0.4), ("IQ3_XXS", 0.4), ("IQ2_XS", 0.5)]
)
def test_compensation_lowers_the_error_on_other_tokens(grids, kind, share, device):
    torch.manual_seed(1)
    weights, grid = torch.randn(1, 96, 768).to(device), grids[kind]
    inputs = hessian(correlated(8000, 768).to(device))
    outputs, expected = sensitivity.row_factor(
        [moments(correlated(1000, 96, seed).to(device)) for seed in (2, 3)], weights.norm(dim=2), 12
    )

    def loss(solution):
        return (correlated(500, 96, 4) @ solution.errors[0].cpu() @ correlated(500, 768, 5).T).square().mean()

    columns = loss(Wavefront(inputs).solve(weights, grid))
    assert columns < share * loss(solver.plain(weights, grid, inputs.importance))
    assert expected < 0.7
    assert loss(Wavefront(inputs).solve(weights, grid, outputs)) / columns == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("kind", [kind for kind in CODEBOOK_GRIDS if not kind.startswith("IQ1")])
def test_a_codebook_type_does_not_cut_an_important_outlier_short(kind):
    torch.manual_seed(0)
    weights, importance = torch.randn(1, 256, 256), torch.ones(1, 256)
    weights[0, :, 7], importance[0, 7] = torch.linspace(8, 30, 256), 100
    errors = solver.plain(weights, CODEBOOK_GRIDS[kind], importance).errors
    assert (errors / weights)[0, :, 7].abs().mean() < 0.05


def test_a_few_massive_tokens_do_not_spoil_the_rest():
    torch.manual_seed(1)
    weights, tokens = torch.randn(1, 64, 256), correlated(4000, 256)
    massive = tokens.clone()
    massive[::500] *= 50
    massive[::500, 7] = 3e5
    losses = [
        (Wavefront(hessian(seen)).solve(weights, GRIDS["Q4_K"]).errors @ correlated(500, 256, 1).T).square().sum()
        for seen in (tokens, massive)
    ]
    assert losses[1] < 1.1 * losses[0]


def test_a_hessian_that_will_not_factorize_gets_more_damping():
    broken = moments(correlated(50_000, 64))
    broken.strips[0] *= 3
    assert torch.linalg.eigvalsh(broken.dense(slice(1))[0].fill_diagonal_(0) + broken.diagonal[0].diag())[0] < 0
    solution = GPTQ(factor.factorize(broken, STEP, together=STEP)).solve(torch.randn(1, 8, 64), GRIDS["Q4_0"])
    assert solution.errors.square().mean() < 0.05


@pytest.mark.parametrize("pooled", [False, True])
def test_each_expert_has_its_own_statistics(pooled):
    loud = torch.ones(256).index_fill(0, torch.arange(0, 256, 8), 30.0)
    tokens = [correlated(3000, 256, 0), correlated(3000, 256, 1) * loud, torch.zeros(0, 256)]
    inputs, weights, grid = hessian(*tokens, pooled=pooled), torch.randn(1, 32, 256).expand(3, -1, -1), GRIDS["Q3_K"]
    errors = Wavefront(inputs).solve(weights, grid).errors
    assert len(inputs.strips) == (1 if pooled else 3)
    assert (errors[1] @ tokens[1].T).norm() < 0.85 * (errors[0] @ tokens[1].T).norm()
    # An expert that saw nothing can only borrow from the others.
    plain = solver.plain(weights[:1], grid, torch.ones(1, 256)).errors[0]
    assert torch.allclose(errors[2], plain, atol=1e-6) != pooled
