"""The solver that rounds a diagonal of tiles at once, against the one that rounds a step at a time."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quantmill.errors import QuantmillError
from quantmill.quant import factor, precision, replay, sensitivity, solver
from quantmill.quant.codebooks import CODEBOOK_GRIDS, _codebook, _finder
from quantmill.quant.floats import Mxfp4, Nvfp4
from quantmill.quant.grids import GRIDS, STEP
from quantmill.quant.uniform import FixedScales, Uniform
from quantmill.quant.wavefront import Wavefront
from support import strict_device
from support.oracle import GPTQ
from support.vectors import correlated, hessian, moments

ALL_GRIDS = GRIDS | CODEBOOK_GRIDS


def problem(rows, columns, band, device="cpu", matrices=2):
    inputs = hessian(*(correlated(1500, columns, seed).to(device) for seed in range(matrices)))
    outputs = band and factor.factorize(moments(correlated(500, rows).to(device)), band, together=1)
    return torch.randn(matrices, rows, columns).to(device), inputs, outputs


@pytest.mark.parametrize(("columns", "band"), [(768, None), (768, 16), (96, 16), (416, 48), (256, 128)])
def test_it_rounds_as_the_plain_loop_does(monkeypatch, columns, band):
    monkeypatch.setattr(precision, "_has_bfloat16", lambda device: False)
    weights, inputs, outputs = problem(100, columns, band)
    ours, oracle = (kind(inputs).solve(weights, GRIDS["Q4_0"], outputs) for kind in (Wavefront, GPTQ))
    # One rounding that falls the other way changes all that follow it, so not all bytes agree.
    assert (ours.packed == oracle.packed).float().mean() > 0.7
    assert float(ours.costs.sum()) == pytest.approx(float(oracle.costs.sum()), rel=0.02)


@pytest.mark.parametrize(
    "grid", [FixedScales(Uniform(4, 32, torch.bfloat16, symmetric=False)), Nvfp4(largest=6), Mxfp4()], ids=str
)
@pytest.mark.parametrize("band", [None, 16])
def test_it_rounds_onto_the_grids_of_safetensors_as_the_plain_loop_does(monkeypatch, grid, band):
    monkeypatch.setattr(precision, "_has_bfloat16", lambda device: False)
    weights, inputs, outputs = problem(40, 288, band)
    inputs = inputs.regrouped(grid.step)
    ours, oracle = (kind(inputs).solve(weights, grid, outputs) for kind in (Wavefront, GPTQ))
    if not (band and isinstance(grid, FixedScales)):  # There the loop would fit each band's scales anew.
        assert (ours.packed == oracle.packed).float().mean() > 0.9
        assert float(ours.costs.sum()) == pytest.approx(float(oracle.costs.sum()), rel=0.02)
    # Scales that the caller settles must follow their rows into the order of the bands.
    assert torch.equal(Wavefront(inputs).solve(weights, grid, outputs, grid.units(weights.mT)).packed, ours.packed)


@pytest.mark.parametrize("step", [1, 16])
def test_a_regrouped_factor_has_the_same_hessian_and_starts_at_the_costliest_columns(step):
    before = hessian(correlated(2000, 3 * STEP)).scaled(torch.rand(1, 3 * STEP) + 0.5)
    after, rows = before.regrouped(step), torch.randn(1, 8, 3 * STEP)
    assert (after.solve(rows) - before.solve(rows)).norm() < 0.03 * before.solve(rows).norm()
    costs = after.importance.gather(1, after.order).view(-1, step).sum(1)
    assert after.step == step and costs.tolist() == sorted(costs.tolist(), reverse=True)


@pytest.mark.parametrize("device", [pytest.param(strict_device.NAME, marks=strict_device.WITHOUT_GPU)])
@pytest.mark.parametrize("kind", ["Q4_K", "IQ4_XS", "IQ2_XS", "IQ1_M"])
def test_it_never_waits_for_the_device_and_launches_less_than_the_loop(device, device_usage, kind):
    weights, inputs, outputs = problem(64, 768, 16, device, 1)
    solver.plain(weights, ALL_GRIDS[kind], inputs.importance)  # This copies the grid's tables to the device.
    launches = {}
    for one in (GPTQ, Wavefront):
        device_usage.reset()
        one(inputs).solve(weights, ALL_GRIDS[kind], outputs)
        launches[one] = device_usage.launches
    assert not device_usage.waits
    assert launches[Wavefront] < 0.6 * launches[GPTQ]


class Graph(TorchDispatchMode):
    """Like a CUDA graph, this repeats operations on the memory that they first used, and runs no Python."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default
        self.operations.append(
            (operation, arguments, keywords or {}, result := operation(*arguments, **keywords or {}))
        )
        return result

    def replay(self):
        Graph.replays += 1
        for operation, arguments, keywords, result in self.operations:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **keywords)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    @contextmanager
    def capture(graph, pool):
        with graph:
            yield

    for name, value in {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": object}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return lambda: monkeypatch.setattr(replay, "_can_record", lambda tensor: True)


@pytest.mark.parametrize("kind", ["Q4_K", "Q4_0", "IQ3_XXS"])
def test_replayed_panels_give_the_same_bytes(graphs, kind):
    weights, inputs, outputs = problem(32, 1280, 16)
    expected, before = Wavefront(inputs).solve(weights, ALL_GRIDS[kind], outputs), Graph.replays
    graphs()
    assert torch.equal(Wavefront(inputs).solve(weights, ALL_GRIDS[kind], outputs).packed, expected.packed)
    assert Graph.replays > before + 3


def test_a_graph_that_misses_some_work_is_refused(graphs):
    graphs()
    replayer, unrecorded = replay.Replayer(), iter([1.0, 1.0, 2.0])
    with pytest.raises(QuantmillError, match="CUDA graph gave other results"):
        for _ in range(2):
            replayer.run("scaling", lambda values: [values * next(unrecorded)], [torch.ones(4)])


@pytest.mark.parametrize("kind", ["IQ1_S", "IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_the_listed_codewords_are_nearly_as_close_as_the_best_of_all(kind):
    cpu, generator = torch.device("cpu"), torch.Generator().manual_seed(0)
    finder, book = _finder(kind, CODEBOOK_GRIDS[kind].cells, cpu), _codebook(kind, cpu)
    vectors = torch.randn(8, book.shape[1], 200, generator=generator) * (book.pow(4).mean() / 4) ** 0.25
    vectors, book = (vectors, book[:2048] - 0.125) if kind == "IQ1_S" else (vectors.abs(), book)
    costs = (0.5 * torch.randn(8, book.shape[1], generator=generator)).exp()
    every = ((vectors.mT[:, :, None] - book).square() * costs[:, None, None]).sum(3)
    distances, places = finder.search(vectors, costs)
    found = every.gather(2, finder.codes[places][..., None].long()).sum()
    assert found < 1.025 * every.amin(2).sum()
    assert float(distances.sum()) == pytest.approx(float(found), rel=0.02)


def test_the_estimate_of_a_loss_is_near_what_the_solver_gives():
    weights, inputs, _ = problem(64, 512, None, matrices=1)
    sketch, tokens = sensitivity.Sketch.empty(weights, weights.norm(dim=2)), correlated(8192, 512, 7)
    sketch.add(tokens, torch.randn(8192, 64), 0)
    grids = {kind: ALL_GRIDS[kind] for kind in ("Q4_K", "Q2_K", "Q3_K", "Q6_K", "IQ2_XXS", "IQ3_S")}
    ((losses, _, _),) = sensitivity.estimate([sensitivity.Trial(sketch, inputs)], grids, len(tokens))
    for kind, grid in grids.items():
        both = solver.plain(weights, grid, inputs.importance), Wavefront(inputs).solve(weights, grid)
        actual = [float((solution.errors[0] @ tokens.T).square().sum() / 2 / len(tokens)) for solution in both]
        assert list(losses[kind]) == pytest.approx(actual, rel=0.2), kind


def test_a_factor_solves_with_its_hessian():
    inputs = hessian(correlated(2000, 3 * STEP)).scaled(torch.rand(1, 3 * STEP) + 0.5)
    assert torch.allclose(
        torch.linalg.inv(inputs.solve(torch.eye(3 * STEP)[None])).diagonal(0, 1, 2), inputs.importance, rtol=0.02
    )


def test_a_factor_of_several_panels_gives_the_hessian_back():
    size = 1120
    inputs = factor.factorize(sums := moments(correlated(3000, size)), STEP, together=STEP)
    expected = sums.dense(slice(1)) / sums.diagonal.sum()
    expected.diagonal(dim1=1, dim2=2).copy_(inputs.diagonal)
    rows = torch.randn(1, 4, size)
    assert (inputs.solve(rows) @ expected - rows).norm() < 0.05 * rows.norm()


def test_wide_products_keep_the_precision_of_float32():
    left, right = torch.randn(2, 256, 256)
    with precision.wide_products():
        assert (left @ right - left.double() @ right.double()).abs().max() < 1e-3
