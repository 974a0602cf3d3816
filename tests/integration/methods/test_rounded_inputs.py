"""The allocation knows what llama.cpp's rounding of a matrix's inputs costs with each type."""

import pytest

from quantmill.config.expansion import Keep, Target
from quantmill.config.gguf_types import SUPERBLOCK_TYPES
from quantmill.methods.tuned import allocation
from support import tiny
from support.tuning import Tuner

VALUES = "blk.0.attn_v.weight"


@pytest.fixture(scope="module")
def tuner(engine, spm, tmp_path_factory):
    """The first attention's input has one outlier channel, which no matrix reads."""
    source = tiny.model(tmp_path_factory.mktemp("outlier") / "m", spm)
    with tiny.edited_weights(source) as tensors:
        tensors["model.layers.0.input_layernorm.weight"][0] = 100
        for name in "qkv":
            tensors[f"model.layers.0.self_attn.{name}_proj.weight"][:, 0] = 0
    return Tuner(engine, source)


def test_the_predicted_cost_of_coarse_inputs_is_what_the_engine_measures(tuner):
    coarse, fine = (
        tuner.kld(tuner.make(Target(bpw=9), [Keep(pattern="blk.0.attn_v", type=kind)])[0]) for kind in ("Q6_K", "Q8_0")
    )
    assert 0.6 < (coarse - fine) / tuner.statistics.tensors[VALUES].coarse_loss < 1.6


def test_such_a_matrix_gets_a_type_with_small_blocks_and_the_file_is_closer(tuner, monkeypatch):
    path, chosen = tuner.make(Target(bpw=5.5))
    assert chosen.tensors[VALUES].type not in SUPERBLOCK_TYPES
    aware = tuner.kld(path)
    monkeypatch.setattr(allocation, "_CPU_SHARE", 0)
    assert aware < 0.7 * tuner.kld(tuner.make(Target(bpw=5.5))[0])
