import re
import shutil

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from quantmill.config import config_file, expansion, matrix
from quantmill.config.corpora import DEFAULT_EVALUATION
from quantmill.errors import QuantmillError
from quantmill.workflow import lifecycle
from support import tiny

MODEL = "models: [org/name]\n"


def load(here, text, encoding="utf-8"):
    (here / "c.yaml").write_bytes(text.encode(encoding))
    return config_file.load([here / "c.yaml"])


def test_lists_expand_and_are_named(here):
    config = load(
        here,
        MODEL
        + """
corpora: {code: {sources: [{builtin: code}]}}
variants:
  - {method: stock, type: [Q8_0, q4_k_m], calibration: [builtin-calibration, code]}
  - {method: [stock], type: Q2_K, name: "small-{type}"}
""",
    )
    assert [(variant.name, variant.type, variant.calibration) for variant in expansion.variants(config)] == [
        ("Q8_0", "Q8_0", "builtin-calibration"),
        ("Q8_0-code", "Q8_0", "code"),
        ("Q4_K_M", "Q4_K_M", "builtin-calibration"),
        ("Q4_K_M-code", "Q4_K_M", "code"),
        ("small-Q2_K", "Q2_K", "builtin-calibration"),
    ]


def test_tuned_targets_expand_and_are_named(here):
    config = load(
        here,
        MODEL
        + """
variants:
  - {method: [stock, tuned], type: Q8_0, match: [q4_k_m, Q2_K], keep: output}
  - {method: tuned, bpw: [3.5, 4], keep: {"blk.0.*": q8_0}, name: "b-{target}"}
  - {method: tuned, size: 200 MB, max_memory: 16GiB}
""",
    )
    variants = {variant.name: variant for variant in expansion.variants(config)}
    assert list(variants) == ["Q8_0", "tuned-Q4_K_M", "tuned-Q2_K", "b-3.5bpw", "b-4bpw", "tuned-200MB"]
    assert not variants["Q8_0"].keep and variants["tuned-Q2_K"].keep == [expansion.Keep(pattern="output", type=None)]
    assert variants["b-4bpw"].keep == [expansion.Keep(pattern="blk.0.*", type="Q8_0")]
    assert (variants["tuned-200MB"].target.size_bytes, variants["tuned-200MB"].max_memory_bytes) == (2 * 10**8, 2**34)


def test_safetensors_names_hold_what_is_unusual(here):
    config = load(
        here,
        MODEL
        + """
variants:
  - {method: int8, granularity: [channel, Tensor], activations: true}
  - {method: [rtn, sinq], bits: 3, group_size: [auto, 32]}
  - {method: adaptive, kld: 0.01, keep: [layers.0]}
  - {method: [awq, sinq], format: gguf, bits: 4}
""",
    )
    variants = {variant.name: variant for variant in expansion.variants(config)}
    assert {name: bool(variant.calibration) for name, variant in variants.items()} == {
        **dict.fromkeys(["adaptive-kld0.01", "awq-Q4_K_M"], True),
        **dict.fromkeys(["rtn-3bit", "rtn-3bit-g32", "sinq-3bit", "sinq-3bit-g32", "sinq-Q4_K_M"], False),
        **dict.fromkeys(["int8-a8", "int8-tensor-a8"], False),
    }
    assert [variants[name].scheme.keep for name in ("int8-a8", "adaptive-kld0.01")] == [["lm_head"], ["layers.0"]]


def test_only_models_is_required(here):
    config = load(here, "models: [org/one@v2, {source: org/two, name: second}]")
    assert list(matrix.models(config)) == ["one", "second"]
    assert list(matrix.used_corpora(config)) == ["builtin-calibration", *DEFAULT_EVALUATION]
    assert len(expansion.variants(config)) == 5 and config.evaluate.speed.prompt == 512


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("model: [a/b]", "model: unknown key; did you mean models?"),
        ("variants: []", "models: this key is required"),
        ("models: []", "models: is empty"),
        ("models: a/b", "models: expected a list"),
        ("models: [a/b, c/b]", 'models[1]: the name "b" is already taken by models[0]'),
        ("models: [{source: a/b, name: ../up}]", 'models[0].name: "../up" cannot be a name'),
        ("models: [a/b\n", "line 2"),
        (MODEL + MODEL, 'line 2: the key "models" is repeated'),
        (MODEL + "variants: [{method: stock, type: Q4KM}]", 'variants[0].type: "Q4KM" is not a GGUF type'),
        (MODEL + "engine: {path: x}\nvariants: [{method: stock, type: Q4KM}]", "did you mean Q4_K_M?"),
        (MODEL + "variants: [{method: stok, type: Q8_0}]", 'variants[0].method: "stok" is not a method'),
        (MODEL + "variants: [{method: gptq, bits: 3}]", "gptq has no 3-bit form; choose from 4, 8"),
        (MODEL + "variants: [{method: gptq, format: gguf}]", "levels that no GGUF type holds"),
        (MODEL + "variants: [{method: tuned, bpw: 4, format: safetensors}]", "which only a GGUF holds"),
        (MODEL + "variants: [{method: awq, format: gguf, bits: 4, type: Q4_0}]", "both choose the GGUF type"),
        (MODEL + "variants: [{method: awq, format: gguf, group_size: 64}]", "methods in safetensors; remove it"),
        (MODEL + "variants: [{method: int8, tiling: 2d}]", "tiling applies only to the sinq, asinq methods"),
        (MODEL + "variants: [{method: rtn, group_size: 100}]", "100 is not a group size"),
        (MODEL + "variants: [{method: rtn, keep: {lm_head: Q8_0}}]", "give `keep` a list of patterns"),
        (MODEL + "variants: [{method: adaptive}]", "exactly one of bpw, size and kld"),
        (MODEL + "variants: [{method: stock, type: [Q8_0, Q6_K], name: x}]", '"x" is already taken'),
        (MODEL + "variants: [{method: stock, type: Q8_0, name: Reference}]", "taken by the unquantized model"),
        (MODEL + "variants: [{method: stock}]", "variants[0]: a stock variant needs a type"),
        (MODEL + "variants: [{method: stock, type: Q8_0, keep: output}]", "keep applies only to the tuned, "),
        (MODEL + "variants: [{method: tuned, type: Q4_K_M}]", "write `match`"),
        (MODEL + "variants: [{method: tuned}]", "exactly one of match, bpw, size, fit and kld"),
        (MODEL + "variants: [{method: tuned, bpw: 4, size: 1GB}]", "exactly one of match, bpw, size, fit and kld"),
        (MODEL + "variants: [{method: tuned, match: Q4KM}]", 'variants[0].match: "Q4KM" is not a GGUF type'),
        (MODEL + "variants: [{method: tuned, size: 24}]", 'variants[0].size[0]: "24" is not a size'),
        (MODEL + "variants: [{method: tuned, bpw: 4, keep: {output: Q4_K_M}}]", "did you mean Q4_K?"),
        (MODEL + "calibration: mine", 'calibration: "mine" is not a corpus'),
        (MODEL + "evaluate: {divergence: [x]}", 'evaluate.divergence[0]: "x" is not a corpus'),
        (MODEL + "evaluate: {speed: {depth: 1}}", "evaluate.speed.depth: unknown key; did you mean depths?"),
        (MODEL + "evaluate: {tasks: [{name: piqa, limt: 3}]}", "tasks[0].limt: unknown key; did you mean limit?"),
        (MODEL + "evaluate: {tasks: [piqa, {name: piqa, limit: 3}]}", "give one an `alias`"),
        (MODEL + "evaluate: {tasks: [{name: piqa, data: [a]}]}", "give a file, or a file for each split"),
        (MODEL + "evaluate: {long_context: {lenght: 4k}}", "did you mean length?"),
        (MODEL + "evaluate: {long_context: {cache_types: [q8]}}", "is not a cache type"),
        (MODEL + "evaluate: {long_context: {corpus: mine}}", '"mine" is not a corpus'),
        (MODEL + "gates: {max_task_drop: 0.02}", "nothing measures this"),
        (MODEL + "gates: {max_task_drop: 2}", "less than or equal to 1"),
        (MODEL + "corpora: {a: {sources: [{pth: x}]}}", "corpora.a.sources[0].pth: unknown key; did you mean path?"),
        (MODEL + "corpora: {a: {sources: [{path: x, builtin: code}]}}", "exactly one of"),
        (MODEL + "corpora: {a: {sources: [{path: x, weight: 0}]}}", "sources[0].weight: should be greater than 0"),
        (MODEL + "corpora: {a: {sources: [{path: x}], samples: '8'}}", "corpora.a.samples: expected a whole number"),
        (MODEL + "corpora: {a: {sources: [{dataset: a/b, split: 'train[:5%]'}]}}", "such as train[:512]"),
        (MODEL + "engine: {git: x, path: y}", "engine: give at most one of"),
    ],
)
def test_a_bad_config_is_explained(here, text, message):
    with pytest.raises(QuantmillError) as caught:
        load(here, text)
    assert message in str(caught.value) and "c.yaml" in str(caught.value) and "\n" not in str(caught.value)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def pack(model):
    tiny.edit_json(model / "config.json", quantization_config={"bits": 4})
    save_file({"model.layers.0.mlp.up_proj.qweight": np.zeros((8, 8), np.int32)}, model / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: shutil.rmtree(model), "models[0]: ./m is not a folder"),
        (lambda model: (model / "config.json").unlink(), "has no config.json"),
        (lambda model: cut(model / "config.json", 20), "config.json is not valid JSON"),
        (lambda model: (model / "tokenizer.model").unlink(), "has no tokenizer.json or tokenizer.model"),
        (lambda model: cut(model / "model.safetensors", 100_000), "model.safetensors is truncated"),
        (lambda model: (model / "model.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
        (pack, "already quantized"),
        (lambda model: tiny.edit_json(model / "config.json", max_position_embeddings=32), "corpora.c.length: 64"),
        (lambda model: (model.parent / "t.txt").unlink(), "corpora.c.sources[0]: t.txt does not exist"),
        (lambda model: (model.parent / "t.txt").write_text("\n\n"), "t.txt holds no text"),
    ],
)
def test_bad_inputs_are_found_while_planning(here, llama, spoil, message):
    (here / "t.txt").write_text("text")
    config = {"models": ["./m"], "corpora": {"c": {"sources": [{"path": "t.txt"}], "length": 64}}, "calibration": "c"}
    (here / "c.yaml").write_text(yaml.safe_dump(config))
    spoil(shutil.copytree(llama, here / "m"))
    with pytest.raises(QuantmillError, match=re.escape(message)):
        lifecycle.make_plan([here / "c.yaml"])
