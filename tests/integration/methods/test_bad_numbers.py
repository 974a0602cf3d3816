"""Weights and importance matrices with gaps, NaNs and outliers."""

import shutil
import tracemalloc

import gguf
import numpy as np
import pytest

from quantmill.errors import QuantmillError
from quantmill.evaluate import scorer, verify
from quantmill.methods import stock
from quantmill.runtimes.llamacpp import importance
from quantmill.runtimes.llamacpp.runtime import open_runtime, open_scorers
from support import tiny
from support.project import QuickProject, small_config

UP = "blk.1.ffn_up.weight"


@pytest.fixture(scope="module")
def matrix(engine, llama_gguf, tmp_path_factory):
    path = tmp_path_factory.mktemp("m") / "m.gguf"
    assert stock.importance_matrix(engine, llama_gguf, tiny.windows(), 1, path) == []
    return path


def quantized(engine, model, matrix, kind):
    path = matrix.with_name("quantized.gguf")
    departures = stock.quantize(engine, model, verify.read_back(engine, model, "BF16"), matrix, kind, path)
    return departures.confirmed(verify.read_back(engine, path, kind))


def entry(path, name):
    return next(tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == name)


def test_nan_in_the_weights_is_named_and_nothing_is_kept(tmp_path, llama):
    with tiny.edited_weights(source := shutil.copytree(llama, tmp_path / "m")) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = float("nan")
    project = QuickProject(
        tmp_path / "run", small_config(source, [{"method": "stock", "type": "Q8_0"}, {"method": "int8"}])
    )
    project.run(status=1)
    assert f"{UP} holds NaN" in project.rows["Q8_0"]["error"]
    assert "layers.1.mlp.up_proj.weight holds NaN" in project.output
    assert not [path for kind in ("gguf", "safetensors") for path in project.folder.rglob(f"*.{kind}")]


@pytest.mark.slow
def test_a_tensor_beyond_f16_stays_bf16(tmp_path, llama):
    with tiny.edited_weights(source := shutil.copytree(llama, tmp_path / "m")) as tensors:
        tensors["model.layers.1.post_attention_layernorm.weight"][5] = 1e-8
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = 1e7
    variants = [{"method": "stock", "type": ["F16", "Q4_K_M"]}, {"method": "tuned", "match": "Q4_K_M"}]
    project = QuickProject(tmp_path / "run", small_config(source, variants))
    project.run()
    for name in ("F16", "Q4_K_M", "tuned-Q4_K_M"):
        row = project.rows[name]
        types = {
            tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(project.folder / row["path"]).tensors
        }
        assert [name for name, kind in types.items() if kind == "BF16"] == [UP]
        assert UP in next(flag["message"] for flag in row["flags"] if flag["code"] == "wide")
        assert row["divergence"]["text"]["kld"] < 0.1
    assert project.rows["F16"]["tensor_types"].keys() == {"F16", "F32", "BF16"}
    assert project.rows["tuned-Q4_K_M"]["bytes"] <= project.rows["Q4_K_M"]["bytes"]


def test_nan_in_a_matrix_is_named(engine, matrix, tmp_path):
    entry(path := shutil.copy(matrix, tmp_path / "m.gguf"), f"{UP}.in_sum2").flat[7] = np.nan
    with pytest.raises(QuantmillError, match=f"importance of {UP} is not finite"):
        importance.mend(engine, path)


def test_a_block_of_zero_importance_is_raised(engine, llama, tmp_path):
    with tiny.edited_weights(source := shutil.copytree(llama, tmp_path / "m")) as tensors:
        tensors["model.layers.1.post_attention_layernorm.weight"][32:96] = 0
    model = tiny.convert(engine, source)
    (warning,) = stock.importance_matrix(engine, model, tiny.windows(), 1, path := tmp_path / "i.gguf")
    assert "2 tensors, such as blk.1.ffn_" in warning and "zero importance" in warning
    sums = entry(path, f"{UP}.in_sum2").ravel()
    assert 0 < sums[32:96].min() <= sums[32:96].max() < 0.01 * sums[:32].min()
    made = quantized(engine, model, path, "IQ4_XS")
    assert made.tensor_types[UP] == "IQ4_XS"


def test_a_layer_that_calibration_never_ran_is_raised(engine, llama_gguf, matrix, tmp_path):
    """A prediction layer has no entries, for which llama-quantize by itself gives up on this type half-way."""
    (path := tmp_path / "m.gguf").write_bytes(matrix.read_bytes().replace(b"blk.1.", b"blk.7."))
    made = quantized(engine, llama_gguf, path, "Q2_K_S")
    assert UP in made.raised_tensors and all(name.startswith("blk.1.") for name in made.raised_tensors)
    assert (made.tensor_types["blk.0.ffn_up.weight"], made.tensor_types[UP]) == ("Q2_K", "Q4_K")


@pytest.mark.slow
def test_experts_that_calibration_missed_are_raised_and_reported(tmp_path, bpe):
    source = tiny.model(tmp_path / "m", bpe, "qwen3_moe", **tiny.EXPERTS)
    with tiny.edited_weights(source) as tensors:
        tensors["model.embed_tokens.weight"][:, 0] = 10
        tensors["model.layers.0.mlp.gate.weight"][:, 0] = 0
        tensors["model.layers.0.mlp.gate.weight"][3, 0] = -10
    variants = [{"method": "stock", "type": "Q2_K"}, {"method": "stock", "type": "Q2_K", "raise_unreached": False}]
    variants[1]["name"] = "blind"
    project = QuickProject(tmp_path / "run", small_config(source, variants, divergence=False))
    project.run("--until", "imatrix")
    assert "calibration missed experts" in project.output
    project.run()
    raised, blind = ({flag["code"]: flag["message"] for flag in project.rows[n]["flags"]} for n in ("Q2_K", "blind"))
    assert "unreached" in raised and "unreached" in blind and "raised" not in blind and "_exps" in raised["raised"]
    tensors = gguf.GGUFReader(project.folder / project.rows["Q2_K"]["path"]).tensors
    assert {t.tensor_type.name for t in tensors if t.name.startswith("blk.0") and "exps" in t.name} == {"Q4_K"}


def test_two_lanes_give_the_scores_of_one(engine, llama_gguf, tmp_path):
    windows = scorer.whole(np.random.default_rng(0).integers(1024, size=(5, 600)).tolist())
    with open_runtime(engine, llama_gguf, length=600) as runtime:
        alone = scorer.score_reference([runtime], windows, tmp_path / "scores", 2)
    with open_scorers(engine, llama_gguf, 600) as runtimes:
        assert len(runtimes) == 2
        shared = scorer.score_variant(runtimes, windows, tmp_path / "scores", 2)
    assert shared["kld"] < 1e-5 and shared["perplexity"] == pytest.approx(alone["perplexity"], rel=1e-4)


def test_logits_between_unscored_spans_are_those_of_the_whole_window(engine, llama_gguf):
    tokens = np.random.default_rng(0).integers(1024, size=1200).tolist()
    positions = np.r_[40:45, 100, 1030:1100]  # A whole batch between them has none.
    with open_runtime(engine, llama_gguf, length=1200) as runtime:
        every = np.concatenate(list(runtime.logits(tokens)))
        some = np.concatenate(list(runtime.logits_at([(tokens, positions)])))
    assert np.abs(some - every[positions]).max() < 0.05 * every.std()


@pytest.mark.slow
def test_scoring_a_long_window_takes_no_more_memory_and_little_disk(engine, tmp_path, spm):
    vocabulary, peaks = 262_144, []
    narrow = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 32, "max_position_embeddings": 32768}
    model = tiny.convert(engine, tiny.model(tmp_path / "m", spm, vocab_size=vocabulary, **narrow))
    for length in (520, 2100):
        window = scorer.whole([np.random.default_rng(0).integers(vocabulary, size=length).tolist()])
        with open_runtime(engine, model, length=32768) as runtime:
            assert runtime.vocab_size == vocabulary
            tracemalloc.start()
            scorer.score_reference([runtime], window, tmp_path / "scores", 2)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert (tmp_path / "scores").stat().st_size < 0.01 * 2 * vocabulary * length
    assert peaks[1] < 1.5 * peaks[0]
