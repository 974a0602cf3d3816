"""What the fit model makes of a config alone, against the real converter and the real engine."""

import json
import subprocess
import sys

import pytest

from benchmarks.allocations import allocation
from quantmill.config import hardware
from quantmill.errors import QuantmillError
from quantmill.fit import architectures, memory
from quantmill.fit.anatomy import anatomy, gguf_sizes
from quantmill.fit.setup import Setup
from quantmill.runtimes.llamacpp import converter, sparse, tools
from support import tiny
from support.architectures import CONFIGS
from support.project import ROOT, engine_for, mirror_engine, replace

CARD = hardware.resolve("RTX 4090", hardware.table())
# The default converter cannot read Gemma 4's config as transformers now hands it over.
CONVERTED = [name for name in CONFIGS if not name.startswith("gemma4")]


@pytest.fixture(scope="module")
def converted(engine, spm, tmp_path_factory):
    if converter.keeps_prediction(engine):
        pytest.skip("this converter wants the prediction layers that transformers does not save")
    folder = tmp_path_factory.mktemp("architectures")
    command = [sys.executable, "-m", "support.convert_all", engine.layout.converter, spm, folder, *CONVERTED]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-600:]
    return folder


def test_every_vouched_architecture_is_tested():
    tested = {architectures.outline(config).architecture for config in CONFIGS.values()}
    assert {family.architecture for family in architectures.FAMILIES.values()} - tested == {"glm-dsa"}


@pytest.mark.parametrize("name", CONVERTED)
def test_an_outline_has_the_converters_tensors(sizer, converted, name):
    def tensors(outline):
        loaded = (tensor for tensor in outline.tensors if (tensor.layer or 0) < outline.loaded_layers)
        return {(tensor.name, tensor.kind, *[*tensor.shape, 1, 1][:3]) for tensor in loaded}

    ours, (theirs, _) = (
        sizer.from_config(converted / name / "config.json"),
        sizer.from_gguf(converted / name / "model.gguf"),
    )
    assert tensors(ours) == tensors(theirs)
    assert anatomy(ours).layers == anatomy(theirs).layers and anatomy(theirs).vouched


@pytest.mark.parametrize("name", CONFIGS)
def test_caches_are_those_that_the_engine_allocates(sizer, outline_of, name):
    outline = outline_of(CONFIGS[name])
    model = anatomy(outline)
    for setup in (Setup(CARD, 20_000), Setup(CARD, 1100, sequences=3, cache_type="q8_0")):
        theirs = allocation(sizer.engine, outline, setup)
        assert sum(memory.kv_bytes(model, setup)) == pytest.approx(theirs.kv_bytes, abs=2**20 / 50)
        assert memory.recurrent_bytes(model, setup) == pytest.approx(theirs.recurrent_bytes, abs=2**20 / 50)
        low, high = memory.working_bytes(model, setup, head=True)
        assert low <= theirs.compute_bytes <= high


def test_only_the_layers_with_an_indexer_cache_its_keys():
    """The default engine cannot load this architecture, so the figure is from a published log of GLM-5.2."""
    kinds = ["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)]
    config = CONFIGS["deepseek_v3"] | {"model_type": "glm_moe_dsa", "num_hidden_layers": 78, "indexer_types": kinds}
    config |= {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
    }
    model = anatomy(architectures.outline(config | {"num_nextn_predict_layers": 1}))
    assert sum(memory.kv_bytes(model, Setup(CARD, 524288))) == 47616 * 2**20


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q2_K", "IQ4_XS", "Q8_0"])
def test_sizes_are_those_of_real_files_with_their_fallbacks(sizer, converted, tmp_path, kind):
    source = converted / "deepseek_v3"  # its experts' rows do not divide into blocks of 256
    sizer.engine.run("llama-quantize", source / "model.gguf", tmp_path / "real.gguf", kind)
    real, size_bytes = sizer.from_gguf(tmp_path / "real.gguf")
    assert size_bytes == (tmp_path / "real.gguf").stat().st_size
    for outline in (sizer.from_config(source / "config.json"), real):
        kinds = sparse.recipes(sizer.engine, outline, [kind], imatrix=False)[kind]
        assert kinds == {tensor.name: tensor.kind for tensor in real.tensors}
        assert gguf_sizes(outline, kinds).layer_bytes == gguf_sizes(real).layer_bytes


def test_a_float32_source_can_be_halved(sizer, outline_of):
    single, half = (outline_of(CONFIGS["llama"] | {"dtype": dtype}) for dtype in ("float32", "bfloat16"))
    assert (
        sizer.stock(single, ["BF16"])["BF16"].file_bytes == gguf_sizes(half).file_bytes < gguf_sizes(single).file_bytes
    )


def test_an_engine_with_no_dry_run_borrows_the_recipes_of_the_default_one(engine, llama_gguf, tmp_path, capsys):
    real = engine.layout.tools / "llama-quantize"
    old = f'#!/bin/sh\n[ "$1" = --help ] || exit 1\n"{real}" --help | grep -v dry-run'
    replace(mirror_engine(engine, tmp_path) / "bin/llama-quantize", old)
    assert tools.recipe(engine_for(path=str(tmp_path)), llama_gguf, "Q2_K") == tools.recipe(engine, llama_gguf, "Q2_K")
    assert "has no dry run, so recipes are those of b" in capsys.readouterr().err


def test_a_header_or_a_shard_stands_for_the_whole_file(sizer, llama_gguf, tmp_path):
    whole, size_bytes = sizer.from_gguf(llama_gguf)
    (tmp_path / "start.gguf").write_bytes(llama_gguf.read_bytes()[: whole.header_bytes + 1000])
    assert sizer.from_gguf(tmp_path / "start.gguf") == (whole, size_bytes)

    engine_for(cuda=False).run("llama-gguf-split", "--split-max-tensors", 8, llama_gguf, tmp_path / "part")
    shards = sorted(tmp_path.glob("part-*"))
    outline, size_bytes = sizer.from_gguf(shards[1])
    assert outline.tensors == whole.tensors and size_bytes == sum(shard.stat().st_size for shard in shards)
    shards[-1].unlink()
    with pytest.raises(QuantmillError, match=f"{shards[-1].name} is missing"):
        sizer.from_gguf(shards[0])


def test_the_header_of_a_real_tokenizer_is_foreseen(sizer, engine, bpe, tmp_path):
    source = tiny.model(tmp_path / "model", bpe)
    size_bytes = tiny.convert(engine, source).stat().st_size
    assert sizer.stock(sizer.from_config(source / "config.json"), ["BF16"])["BF16"].file_bytes == pytest.approx(
        size_bytes, rel=0.005
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, 'it has no "hidden_size"'),
        ({"num_attention_heads": 0}, '"num_attention_heads" is 0, and must be'),
        ({"vocab_size": "many"}, "\"vocab_size\" is 'many'"),
        ({"model_type": "rwkv", "num_attention_heads": None}, "does not know the architecture rwkv.*name its GGUF"),
        ({"num_hidden_layers": 10**6}, "llama.cpp takes 512"),
        ({"num_experts": 2, "num_experts_per_tok": 4}, "uses 4 experts, and there are 2"),
    ],
)
def test_a_bad_config_is_explained(sizer, tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"] | change))
    with pytest.raises(QuantmillError, match=f"config.json: .*{message}"):
        sizer.from_config(tmp_path / "config.json")
