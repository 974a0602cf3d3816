"""This module makes the tiny random models and the text that tests and benchmarks run the real engine on."""

import json
import random
import shutil
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download

from quantmill.config import config_file
from quantmill.corpus import prompts
from quantmill.corpus.windows import Window
from quantmill.model import folder
from quantmill.plan import resolver
from quantmill.records.results import WeightsResult
from quantmill.runtimes.llamacpp import converter
from support import strict_device

TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "[{{ turn.role }}] {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.06,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
GEMMA = {"num_hidden_layers": 6, "query_pre_attn_scalar": 64, "sliding_window": 16}  # The sixth layer sees all.
HYBRID = EXPERTS | {
    "num_hidden_layers": 4,  # Three are recurrent.
    "shared_expert_intermediate_size": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
# A test that takes a `device` from these runs on the GPU if there is one, and otherwise on its strict stand-in.
DEVICES = ["cpu", "cuda" if torch.cuda.is_available() else strict_device.NAME]


def prose(seed, sentences):
    """Return distinct lines of random words."""
    words = [word for word in prompts.probe_text().split() if word.isascii() and word.isalpha()]
    draw = random.Random(seed)
    return "".join(" ".join(draw.choices(words, k=12)) + ".\n" for _ in range(sentences))


def windows():
    """Return a calibration set of four windows, for llama-imatrix."""
    return [Window(source=0, text=prose(seed, 8), tokens=[0] * 64) for seed in range(4)]


def bpe_tokenizer(target):
    """Copy SmolLM2's tokenizer, which the converter recognizes. It adds no BOS."""
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), target / name)
    return target


def sentencepiece_tokenizer(target):
    """Train a small vocabulary, which is quick to convert and score. Both it and its chat template add BOS."""
    with (target / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(prose(0, 500).splitlines()),
            model_writer=model,
            vocab_size=1024,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (target / "tokenizer_config.json").write_text(json.dumps(config))
    return target


def model(target, tokenizer, kind="llama", dtype=torch.bfloat16, **changes):
    shutil.copytree(tokenizer, target)
    vocab_size = 1024 if (tokenizer / "tokenizer.model").exists() else 49152
    config = transformers.AutoConfig.for_model(kind, **{**SHAPE, "vocab_size": vocab_size, **changes})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(target)
    return target


def vision_model(target):
    """Write a model of SmolVLM's kind, with its tokenizer and its processor, which cuts an image into small tiles."""
    target.mkdir()
    for name in ("tokenizer", "tokenizer_config", "chat_template", "preprocessor_config", "processor_config"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", f"{name}.json"), target / f"{name}.json")
    edit_json(target / "preprocessor_config.json", size={"longest_edge": 896}, max_image_size={"longest_edge": 224})
    edit_json(target / "processor_config.json", image_seq_len=16)
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"], "vocab_size": 49280, "hidden_size": 64}
    config = transformers.Idefics3Config(
        text_config=SHAPE | text,
        vision_config=vision | {"image_size": 224, "patch_size": 28, "initializer_range": 0.1},
        image_token_id=49190,
        pad_token_id=2,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).bfloat16().save_pretrained(target)
    return target


@contextmanager
def edited_weights(source):
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    yield tensors
    safetensors.torch.save_file(tensors, source / "model.safetensors", {"format": "pt"})


def roughen(source):
    """Give norms, biases and columns uneven values, as training does."""
    torch.manual_seed(1)
    with edited_weights(source) as tensors:
        for name, tensor in tensors.items():
            if name.endswith(("norm.weight", "bias")):
                tensor += 0.2 * torch.randn(tensor.shape)
            elif "proj" in name:
                tensor *= (0.5 * torch.randn(tensor.shape[-1]) - 0.5).exp()
    return source


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pinned(source, trust_remote_code=False):
    config = config_file.parse({"models": [str(source)], "variants": [], "evaluate": {"divergence": []}})
    pins = resolver.resolve(config, Path(f"{source}.lock.json"))
    return WeightsResult(pin=next(iter(pins.models.values())), trust_remote_code=trust_remote_code)


def convert(engine, source):
    output = Path(f"{source}.gguf")
    with folder.view(pinned(source), "tiny", weights=True) as files:
        converter.convert(engine, files, output)
    return output
