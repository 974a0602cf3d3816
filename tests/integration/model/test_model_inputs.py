"""Model folders and GGUFs as their owners have them."""

import json
import os
import re
import shutil

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quantmill.errors import QuantmillError
from quantmill.evaluate import chat
from quantmill.methods import reference
from quantmill.model import folder, tokenizer, weight_files
from quantmill.runtimes.llamacpp import gguf_files, tools
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary
from support import standin_hub, tiny
from support.project import QuickProject, small_config


def pickled(source):
    tensors = load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    torch.save(tensors, source / "pytorch_model.bin")
    return source / "pytorch_model.bin"


def unlisted_shards(source):
    items = list(load_file(source / "model.safetensors").items())
    (source / "model.safetensors").unlink()
    for part in (0, 1):
        save_file(dict(items[part::2]), source / f"model-0000{part + 1}-of-00002.safetensors", {"format": "pt"})
    return source / "model-00002-of-00002.safetensors"


def keys_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def flags_of(row):
    return {flag["code"]: flag["message"] for flag in row["flags"]}


def test_an_unknown_tokenizer_is_found_before_the_weights_are_fetched(engine, tmp_path, bpe):
    source = tiny.model(tmp_path / "m", bpe)
    model = json.loads((source / "tokenizer.json").read_text())["model"]
    tiny.edit_json(source / "tokenizer.json", model=model | {"merges": model["merges"][:1000]})
    with standin_hub.serve() as hub:
        hub.push_folder("org/tiny", source)
        project = QuickProject(tmp_path / "run", small_config("org/tiny"), hub.environment(tmp_path))
        project.run(status=1)
        assert not hub.fetched(".safetensors")
    error = project.rows["reference"]["error"]
    assert all(part in error for part in ("know this model's tokenizer", "newer llama.cpp", "base model's", "a GGUF"))
    shutil.copy(bpe / "tokenizer.json", source)
    assert tiny.convert(engine, source).exists()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


def become(source, **config):
    tiny.edit_json(source / "config.json", **config)


def move_down(source):
    (source / "checkpoint-500").mkdir()
    (source / "config.json").rename(source / "checkpoint-500/config.json")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: os.truncate(pickled(m), 9000), "pytorch_model.bin is not a PyTorch file"),
        (lambda m: torch.save({"a": Payload()}, pickled(m)), "loading it would run posix.mkdir"),
        (lambda m: torch.save({}, pickled(m), _use_new_zipfile_serialization=False), "is a bare pickle"),
        (lambda m: unlisted_shards(m).unlink(), "lacks the shard model-00002-of-00002.safetensors"),
        (lambda m: os.truncate(unlisted_shards(m), 9000), "model-00002-of-00002.safetensors is truncated"),
        (lambda m: (m / "tokenizer.json").symlink_to("../../blobs/0"), "tokenizer.json is a link to nothing"),
        (lambda m: (m / "config.json").rename(m / "adapter_config.json"), "it is an adapter, so name the model"),
        (lambda m: (m / "config.json").rename(m / "m-Q8_0.gguf"), "one of its GGUF files, such as"),
        (lambda m: (m / "model.safetensors").rename(m / "m-Q8_0.gguf"), "format; name one of its GGUF files"),
        (move_down, "m/checkpoint-500"),
        (lambda m: become(m, architectures=["BertForMaskedLM"]), "is an encoder-only model"),
        (lambda m: become(m, architectures=["XLMRobertaModel"]), "is an encoder-only model"),
        (lambda m: become(m, architectures=["LlamaForSequenceClassification"]), "without a language head"),
        (lambda m: become(m, architectures=["T5ForConditionalGeneration"], is_encoder_decoder=True), "encoder-decoder"),
    ],
)
def test_a_bad_folder_is_refused_by_name(here, llama, spoil, message):
    spoil(source := shutil.copytree(llama, here / "m"))
    with pytest.raises(QuantmillError, match=re.escape(message)):
        tiny.pinned(source)
    assert not (here / "it ran").exists()


def test_what_training_leaves_behind_is_no_part_of_a_model(engine, tmp_path, llama, llama_gguf):
    source = shutil.copytree(llama, tmp_path / "m")
    unlisted_shards(source)
    (source / "README.md").write_text("---\nlanguage: [en, no]\ndatasets:\n---\nCafé", encoding="cp1252")
    (source / "config.json").write_text((source / "config.json").read_text(), encoding="utf-8-sig")
    before = tiny.pinned(source)
    for name in ("trainer_state.json", "train.py", "log.txt", "training_args.bin", "adapter_config.json"):
        (source / name).write_text("{")
    assert tiny.pinned(source) == before
    converted = tiny.convert(engine, source)
    assert keys_of(converted)["general.languages"] == ["en", "no"]
    assert len(gguf_files.tensors(engine, converted)) == len(gguf_files.tensors(engine, llama_gguf))
    with folder.view(before, "m", weights=True) as shown:
        transformers.AutoModelForCausalLM.from_pretrained(shown)


def test_the_reference_has_the_type_of_the_weights_and_not_of_the_config(engine, tmp_path, llama):
    source = shutil.copytree(llama, tmp_path / "pickled")
    pickled(source), become(source, dtype="float16")
    assert keys_of(tiny.convert(engine, source))["general.file_type"] == gguf.LlamaFileType.MOSTLY_BF16
    with tiny.edited_weights(mixed := shutil.copytree(llama, tmp_path / "mixed")) as tensors:
        tensors |= {name: tensor.half() for name, tensor in tensors.items() if "lm_head" not in name}
    assert weight_files.lossless_type(mixed) == "F32"


@pytest.mark.slow
def test_the_text_model_of_a_multimodal_one_is_used(tmp_path, spm):
    source = shutil.copytree(spm, tmp_path / "seeing")
    tiny.edit_json(source / "tokenizer_config.json", add_prefix_space=False)  # as Gemma's
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.SHAPE | {"vocab_size": 1024, "query_pre_attn_scalar": 64, "num_hidden_layers": 6},
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).bfloat16().save_pretrained(source)
    (source / "README.md").write_text("---\nlicense: mit\npipeline_tag: image-text-to-text\n---\n")
    variants = [{"method": "stock", "type": "Q4_K_M"}, {"method": "tuned", "bpw": 5}, {"method": "int8"}]
    project = QuickProject(tmp_path / "run", small_config(source, variants, publish={"owner": "me"}))
    project.run()
    assert "without the source's vision part" in flags_of(project.rows["reference"])["text-only"]
    assert all(row["divergence"]["text"]["kld"] < 0.1 for row in project.rows.values())
    card = next((project.folder / "results").glob("release/**/seeing-GGUF/README.md")).read_text()
    assert "only its text model is quantized" in card and "pipeline_tag: text-generation" in card


TURNS = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}"
MARKERS = ["<|over|>", "<|last|>", "<|next|>"]


def with_markers(target, bpe, template, **changes):
    """The markers take the places of three special tokens that nothing uses."""
    source = tiny.model(target, bpe, **changes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (source / name).read_text()
        for old, new in zip(["<gh_stars>", "<issue_start>", "<issue_closed>"], MARKERS, strict=True):
            text = text.replace(old, new)
        (source / name).write_text(text)
    tiny.edit_json(source / "tokenizer_config.json", chat_template=template)
    return source


def test_the_end_of_a_turn_is_found_in_each_style_of_template(tmp_path, bpe):
    loaded = transformers.AutoTokenizer.from_pretrained(with_markers(tmp_path / "m", bpe, ""))
    styles = {
        TURNS + "<|over|>\n{% endfor %}{{ eos_token }}": "<|over|>",
        TURNS + "{{ '<|last|>' if loop.last else '<|over|>' }}{% endfor %}": "<|last|>",
        "{% for turn in messages %}<|next|>{{ turn.content }}{% endfor %}": "<|next|>",
        TURNS + "\n{% endfor %}": "",
    }
    for loaded.chat_template, expected in styles.items():
        own = tokenizer.Tokenizer(loaded)
        assert own.decode(own.turn_ends()) == expected


def test_generation_stops_where_the_template_ends_a_turn(tmp_path, bpe):
    source = with_markers(tmp_path / "m", bpe, TURNS + "<|over|>{% endfor %}", tie_word_embeddings=False)
    over = transformers.AutoTokenizer.from_pretrained(source).convert_tokens_to_ids("<|over|>")
    with tiny.edited_weights(source) as tensors:  # it answers anything by ending its turn
        tensors["model.embed_tokens.weight"][:, 0] = 20
        tensors["lm_head.weight"][over, 0] = 2
    config = small_config(source, [{"method": "stock", "type": "Q8_0"}, {"method": "int8"}])
    project = QuickProject(tmp_path / "run", config | {"evaluate": {"divergence": [], "speed": False}})
    project.run()
    for row in project.rows.values():
        assert [(sample["answer"], sample["stopped"]) for sample in row["chat"]["samples"]] == [("", True)] * 3
        assert row["chat"]["stop_problem"] is None
    assert "<|over|>" in flags_of(project.rows["reference"])["repaired"]


def test_a_prompt_has_one_bos_and_no_eos(engine, tmp_path, llama):
    source = shutil.copytree(llama, tmp_path / "m")
    tiny.edit_json(source / "tokenizer_config.json", add_eos_token=True)
    theirs, path = tokenizer.load(tiny.pinned(source), "m"), tiny.convert(engine, source)
    assert keys_of(path)["tokenizer.ggml.add_eos_token"]
    assert "puts EOS after every prompt" in reference.settle(engine, path, path, theirs)[0]
    with open_vocabulary(engine, path) as vocabulary:
        assert vocabulary.encode("a") == theirs.with_special("a") and vocabulary.encode("a")[-1] != theirs.eos
        for own in (theirs, tokenizer.Tokenizer(vocabulary)):
            assert own.render([{"role": "user", "content": "a"}]).startswith("<s>")
            assert all(p.tokens[0] == own.bos and p.tokens.count(own.bos) == 1 for p in chat.prompts(own, 1024))


def test_a_sharded_gguf_becomes_one_file(engine, tmp_path, llama_gguf):
    tools.split(engine, llama_gguf, tmp_path / "model", 10**6)
    first, *_, last = shards = sorted(tmp_path.glob("model-*.gguf"))
    variants = [{"method": "stock", "type": "Q4_K_M"}, {"method": "existing", "source": str(first), "name": "theirs"}]
    project = QuickProject(tmp_path / "run", small_config(last, variants))
    project.run()
    for name in ("reference", "theirs"):
        assert (project.folder / project.rows[name]["path"]).read_bytes() == llama_gguf.read_bytes()
    assert project.rows["reference"]["model"] == "model"
    assert not [key for key in keys_of(project.folder / project.rows["Q4_K_M"]["path"]) if key.startswith("split.")]

    fitted = json.loads(project.command("quantmill", "fit", str(first), "--gpu", "RTX 4090", "--json"))
    assert fitted["variants"][0]["file_bytes"] == sum(shard.stat().st_size for shard in shards)
    os.truncate(last, last.stat().st_size - 1000)
    with pytest.raises(QuantmillError, match=f"{last.name} is truncated"):
        reference.check_source(engine, first)


def test_the_gguf_of_an_encoder_is_refused(engine, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "e.gguf", "bert")
    writer.add_causal_attention(False)
    writer.add_tensor("token_embd.weight", torch.zeros(2, 32).numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    with pytest.raises(QuantmillError, match=r"e\.gguf is an encoder"):
        reference.check_source(engine, tmp_path / "e.gguf")


def test_a_gguf_of_an_unknown_architecture_gets_the_lines_for_a_newer_engine(engine, tmp_path, llama_gguf):
    content = llama_gguf.read_bytes()
    (tmp_path / "m.gguf").write_bytes(content[:2000].replace(b"llama", b"novel") + content[2000:])
    with pytest.raises(QuantmillError, match=r"unknown model architecture.*`engine: \{git: "):
        reference.check_source(engine, tmp_path / "m.gguf")
