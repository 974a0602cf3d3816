"""Q2_0 lets a model whose rows divide only by 64 go below 4.5 bits, on an engine that has the type."""

import pytest
import torch

from quantmill.config.expansion import Keep, Target
from quantmill.errors import QuantmillError
from quantmill.methods.tuned import budget
from quantmill.quant import scaled, solver
from quantmill.quant.two_bit import TwoBitGrid
from quantmill.quant.wavefront import Wavefront
from quantmill.runtimes.llamacpp import gguf_files
from support import tiny
from support.ggml import Ggml
from support.tuning import Tuner
from support.vectors import correlated, hessian


@pytest.fixture(scope="module")
def tuner(engine, tmp_path_factory, spm):
    return Tuner(engine, tiny.model(tmp_path_factory.mktemp("narrow") / "m", spm, intermediate_size=1344))


@pytest.fixture
def recent(engine):
    if "Q2_0" not in engine.tensor_types:
        pytest.skip("this engine has no Q2_0")


def offered(tuner, target):
    found = budget.resolve(tuner.engine, tuner.reference, target, ())
    return {name for name, sizes in found.options.items() if "Q2_0" in sizes}


def test_an_engine_without_the_type_is_not_given_it(engine, tuner):
    if "Q2_0" in engine.tensor_types:
        pytest.skip("this engine has Q2_0")
    assert not offered(tuner, Target(bpw=2.7))
    with pytest.raises(QuantmillError, match="keep: this engine has no Q2_0"):
        budget.resolve(engine, tuner.reference, Target(bpw=4), [Keep(pattern="ffn_down", type="Q2_0")])


def test_ggml_decodes_what_the_solver_wrote_and_its_own_encoder_does_worse(engine, recent):
    weights, inputs = (
        torch.randn(1, 12, 192, generator=torch.Generator().manual_seed(0)),
        hessian(correlated(2000, 192)),
    )
    weights[0, 0] = 0
    ggml = Ggml(engine)
    plain = solver.plain(weights, TwoBitGrid(), inputs.importance)
    for packed, errors, _ in (plain, Wavefront(inputs).solve(weights, TwoBitGrid())):
        torch.testing.assert_close(ggml.decode("Q2_0", packed), weights - errors)
        torch.testing.assert_close(scaled.decode("Q2_0", packed.view(12, 3, -1)), (weights - errors)[0])
    theirs = ggml.decode("Q2_0", ggml.encode("Q2_0", weights, inputs.importance))
    assert plain.errors.square().sum() < 0.4 * (weights - theirs).square().sum()


def test_only_a_cramped_target_is_offered_the_type(tuner, recent):
    assert offered(tuner, Target(bpw=2.7)) == {"blk.0.ffn_down.weight", "blk.1.ffn_down.weight"}
    assert not offered(tuner, Target(bpw=3.5))
    assert not offered(tuner, Target(match="IQ2_XXS"))


def test_a_file_with_the_type_runs_and_can_be_trained(engine, tuner, recent):
    path, _ = tuner.make(Target(bpw=2.2))
    assert {tensor.kind for tensor in gguf_files.tensors(engine, path) if "ffn_down" in tensor.name} == {"Q2_0"}
    rounded = tuner.kld(path)
    assert tuner.kld(tuner.make(Target(bpw=2.2), effort="high")[0]) < rounded
