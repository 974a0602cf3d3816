"""Models whose small files have drifted from their weights, as editing and saving them again leaves them."""

import json
import shutil

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quantmill.errors import QuantmillError
from quantmill.evaluate import chat, parity
from quantmill.methods import reference
from quantmill.model import folder, shards, tokenizer
from quantmill.runtimes.llamacpp import converter, corrections, gguf_files
from quantmill.runtimes.llamacpp.library import open_library
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary
from support import tiny

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def convert(engine, source):
    """Return a model's reference and its repairs, once its tokens and logits have proved to be the source's."""
    model, path, repairs = tiny.pinned(source), source.with_suffix(".gguf"), []
    with converter.readable(model, "m", path, repairs) as shown:
        converter.convert(engine, shown, path)
    repairs += reference.settle(engine, path, path, tokenizer.load(model, "m"))
    assert parity.check(engine, path, model, "m").mismatch is None
    return path, " ".join(repairs)


def value_of(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


def tensors_of(path):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}


def test_a_sound_model_needs_no_correction(tmp_path, llama, bpe):
    for source in (llama, tiny.model(tmp_path / "m", bpe)):
        pin = tiny.pinned(source).pin
        assert corrections.misread(pin) is None and corrections.misconverted(pin, []) is None


def test_a_pasted_yarn_block_keeps_the_model_s_theta(engine, tmp_path, spm):
    source = tiny.model(tmp_path / "m", spm, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    tiny.edit_json(source / "config.json", rope_scaling=YARN)
    path, repairs = convert(engine, source)
    assert value_of(path, "llama.rope.freq_base") == 1e6 and value_of(path, "llama.rope.scaling.type") == "yarn"
    assert "rope_scaling" in repairs and corrections.misread(tiny.pinned(source).pin)


def test_rope_settings_that_contradict_each_other_are_refused(tmp_path, llama):
    config = shutil.copytree(llama, tmp_path / "m") / "config.json"
    text = config.read_text()
    config.write_text(f'{{"rope_parameters": {json.dumps(YARN)},' + text[1:])
    with pytest.raises(QuantmillError, match="has rope_parameters twice"):
        tiny.pinned(config.parent)
    config.write_text('{"rope_theta": 500000,' + text[1:])
    with pytest.raises(QuantmillError, match=r"rope_theta of 500000, and one of 10000\.0 in rope_parameters"):
        tiny.pinned(config.parent)


def test_each_stop_token_stops_generation_or_is_named(engine, tmp_path, spm):
    source = tiny.model(tmp_path / "m", spm, vocab_size=1056)
    grown = transformers.AutoTokenizer.from_pretrained(source)
    grown.add_tokens([f"<|stop_{number}|>" for number in range(4)], special_tokens=True)
    grown.save_pretrained(source)
    tiny.edit_json(source / "generation_config.json", eos_token_id=[2, 1024, 1025, 1026, 1027])
    path, repairs = convert(engine, source)
    with open_library(engine.layout) as library:
        library.call("load_vocabulary", str(path))
        assert (ends := library.call("ends_generation")) == [2, 1024, 1025, 1026]
        assert library.call("tokenize", "<|stop_0|>", False) == [1024]
    assert "'<|stop_3|>' (1027), at which llama.cpp will not stop" in repairs
    assert "not stop at <|stop_3|>" in chat.stop_problem(tokenizer.load(tiny.pinned(source), "m"), ends, [])
    assert corrections.misconverted(tiny.pinned(source).pin, [])


def test_a_stop_token_of_another_vocabulary_is_not_taken_over(tmp_path, llama):
    source = shutil.copytree(llama, tmp_path / "m")
    for listed, expected in (([500], []), ([2, 500, 99999], [2, 500])):
        tiny.edit_json(source / "generation_config.json", eos_token_id=listed)
        assert tokenizer.load(tiny.pinned(source), "m").stop_tokens() == expected


def test_a_stale_quantization_config_and_index_are_passed_over(engine, tmp_path, llama, llama_gguf):
    source = shutil.copytree(llama, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.edit_json(source / "config.json", quantization_config=BNB)
    items = list(load_file(llama / "model.safetensors").items())
    for part in (0, 1):
        save_file(dict(items[part::2]), source / f"model-0000{part + 1}-of-00002.safetensors", {"format": "pt"})
    index = source / "model.safetensors.index.json"
    for count in (3, 2):  # The second index names the right files, and puts the wrong tensors in them.
        places = {f"old.{part}": f"model-0000{part + 1}-of-0000{count}.safetensors" for part in range(count)}
        index.write_text(text := json.dumps({"weight_map": places}))
        path, repairs = convert(engine, source)
        assert tensors_of(path) == tensors_of(llama_gguf) and "quantization_config" in repairs
        assert index.read_text() == text and tiny.pinned(source).pin.shape.quantization is None


@pytest.mark.parametrize(("save", "name"), [(save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")])
def test_weights_that_are_quantized_as_their_config_says_are_still_refused(tmp_path, llama, save, name):
    source = shutil.copytree(llama, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.edit_json(source / "config.json", quantization_config=BNB)
    save({"lm_head.weight": torch.zeros(8, 1)}, source / name)
    assert tiny.pinned(source).pin.shape.quantization is None
    save({"lm_head.weight": torch.zeros(8, 1, dtype=torch.uint8)}, source / name)
    with pytest.raises(QuantmillError, match="already quantized with bitsandbytes"):
        tiny.pinned(source)


@pytest.mark.parametrize(
    ("kind", "tokenizer_class", "changes"),
    [
        ("llama", "LlamaTokenizer", {}),
        ("phi3", "LlamaTokenizer", {"pad_token_id": 0}),
        ("gemma2", "GemmaTokenizer", {"query_pre_attn_scalar": 64}),
        ("gemma3_text", "GemmaTokenizer", {"query_pre_attn_scalar": 64, "num_hidden_layers": 6}),
    ],
)
def test_a_lost_sentencepiece_file_is_rebuilt(engine, tmp_path, spm, kind, tokenizer_class, changes):
    source = tiny.model(tmp_path / "m", spm, kind, vocab_size=1056, **changes)
    tiny.edit_json(source / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    resaved = transformers.AutoTokenizer.from_pretrained(source)
    resaved.add_tokens(["<|call|>"], special_tokens=True)
    resaved.save_pretrained(source)
    (source / "tokenizer.model").unlink()
    path, repairs = convert(engine, source)
    assert "no tokenizer.model" in repairs
    theirs = tokenizer.load(tiny.pinned(source), "m")
    with open_vocabulary(engine, path) as vocabulary:
        for text in (tiny.prose(7, 40), "tabs\t\tand   spaces in 東京", "last<|call|>"):
            assert vocabulary.encode(text) == theirs.with_special(text)


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{% for turn in messages %}<|im_start|>{{ turn.role }}: {{ turn.content }} <|im_end|>\n{% endfor %}",
        "{% for turn in messages %}{{ '<|im_start|>\\n' ~ turn.content ~ eos_token ~ '\\n' }}{% endfor %}",
    ],
)
def test_prompts_have_the_ids_that_stripping_tokens_give(engine, tmp_path, bpe, template):
    source = tiny.model(tmp_path / "m", bpe, hidden_size=64, num_hidden_layers=1)
    added = json.loads((source / "tokenizer.json").read_text())["added_tokens"]
    added = [token | {"lstrip": True, "rstrip": True} if "<|im_" in token["content"] else token for token in added]
    tiny.edit_json(source / "tokenizer.json", added_tokens=added)
    tiny.edit_json(source / "tokenizer_config.json", added_tokens_decoder={token.pop("id"): token for token in added})
    if template:
        tiny.edit_json(source / "tokenizer_config.json", chat_template=template)
    theirs, path = tokenizer.load(tiny.pinned(source), "m"), tiny.convert(engine, source)

    def problem():
        with open_vocabulary(engine, path) as vocabulary:
            return chat.prompt_problem(theirs, tokenizer.Tokenizer(vocabulary))

    assert "has rstrip" in problem() and "`chat_template`" in problem()
    assert "rstrip" in reference.settle(engine, path, path, theirs)[0]
    assert problem() is None


def test_the_cure_for_a_space_after_special_tokens_works(engine, tmp_path, llama):
    source = shutil.copytree(llama, tmp_path / "m")
    theirs, path = tokenizer.load(tiny.pinned(source), "m"), tiny.convert(engine, source)
    with open_vocabulary(engine, path) as vocabulary:
        assert "add_space_prefix: false" in chat.prompt_problem(theirs, tokenizer.Tokenizer(vocabulary))
    gguf_files.rewrite(engine, path, tmp_path / "cured.gguf", {"tokenizer.ggml.add_space_prefix": False})
    with open_vocabulary(engine, tmp_path / "cured.gguf") as vocabulary:
        assert chat.prompt_problem(theirs, tokenizer.Tokenizer(vocabulary)) is None


def test_the_paths_and_the_files_of_a_training_run_reach_no_variant(engine, tmp_path, llama):
    source = shutil.copytree(llama, tmp_path / "m")
    (source / "README.md").write_text("---\nlicense: mit\nbase_model: ./secret\ndatasets: [secret/chats.jsonl]\n---\n")
    tiny.edit_json(source / "config.json", _name_or_path="./secret", auto_map={"AutoModel": "modeling.Model"})
    tiny.edit_json(source / "tokenizer_config.json", tokenizer_file="/data/secret/tokenizer.json")
    code = {"modeling.py": "from .layers import Block", "layers.py": "open('table.json')", "table.json": "{}"}
    for name, text in (code | dict.fromkeys(("train.py", "train.json", "notes.txt"), "secret")).items():
        (source / name).write_text(text)
    with folder.view(tiny.pinned(source, trust_remote_code=True), "m", weights=True) as shown:
        copied = {path.name: path.read_bytes() for path in shards.small_files(shown)}
    assert code.keys() <= copied.keys() and not any(b"secret" in content for content in copied.values())
    path = tiny.convert(engine, source)
    assert b"secret" not in path.read_bytes().lower() and value_of(path, "general.license") == "mit"
    assert "training run" in corrections.misconverted(tiny.pinned(source).pin, [])


def test_a_resaved_phi_4_is_not_taken_for_a_sentencepiece_model(engine, tmp_path, bpe):
    source = tiny.model(tmp_path / "m", bpe, "phi3", pad_token_id=0, num_hidden_layers=1)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
    assert "tokenizer_class" in convert(engine, source)[1]


def test_a_tokenizer_that_cannot_be_rebuilt_is_refused_with_the_cure(engine, tmp_path, spm):
    source = tiny.model(tmp_path / "m", spm, "gemma2")
    (source / "tokenizer.model").rename(source / "other.model")
    with pytest.raises(converter.UnsupportedModelError, match="copy that file from the model"):
        tiny.convert(engine, source)


def test_a_head_that_was_trained_apart_from_the_embeddings_is_untied(tmp_path, llama):
    source = shutil.copytree(llama, tmp_path / "m")
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    shards.write_unpacked(source, tmp_path / "apart")
    with tiny.edited_weights(source) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    shards.write_unpacked(source, tmp_path / "same")
    configs = [folder.read_json(tmp_path / name / "config.json") for name in ("apart", "same")]
    assert [config["tie_word_embeddings"] for config in configs] == [False, True]
