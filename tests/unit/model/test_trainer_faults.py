import json

import pytest
from gguf import SpecialVocab

from quantmill.errors import QuantmillError
from quantmill.model import folder, trainer_faults, weight_files
from quantmill.records.lock import GGUF_SHAPE, ModelPin, PinnedFile
from quantmill.records.results import WeightsResult

NAMES = ["model.layers.0.mlp.up_proj.weight", "model.layers.0.conv_module.weight", "lm_head.weight"]
BOTH, TOOLS = {"default": "A", "tool_use": "B"}, {"additional_chat_templates/tool_use.jinja": "B"}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: name,
        "_orig_mod.{}".format,
        "module._orig_mod.module.{}".format,
        "_fsdp_wrapped_module.{}".format,
        "model.{}".format,
        lambda name: "base_model.model." + name.replace("proj.", "proj.base_layer."),
        lambda name: name.replace(".0.", ".0._fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_wrappers_are_taken_out_of_names(wrap):
    assert list(weight_files.unwrapped([wrap(name) for name in NAMES]).values()) == NAMES


def test_no_tensor_is_lost_to_a_new_name():
    adapted = ["q_proj.base_layer.weight", "q_proj.lora_A.default.weight"]
    assert list(weight_files.unwrapped(adapted).values()) == adapted
    with pytest.raises(QuantmillError, match="which are the same tensor"):
        weight_files.unwrapped(["lm_head.weight", "module.lm_head.weight"])


@pytest.mark.parametrize(
    ("key", "given", "mended"),
    [
        ("pad_token_id", -1, None),
        ("pad_token_id", -100, None),
        ("pad_token_id", 1000, None),
        ("pad_token_id", 0, 0),
        ("bos_token_id", -1, None),
        ("eos_token_id", [-1, 0], [0]),
        ("image_token_id", -200, -200),
    ],
)
def test_a_placeholder_for_a_token_is_left_out(key, given, mended):
    for config in ({key: given}, {"text_config": {key: given}}):
        assert len(trainer_faults.mend_config(config, 1000)) == (given != mended)
        assert folder.text_config(config)[key] == mended


@pytest.mark.parametrize(
    ("config", "moved"),
    [
        (
            {"model_type": "llama", "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192}},
            {},
        ),
        ({"model_type": "phi3", "rope_scaling": None}, {}),
        ({"model_type": "phi3", "partial_rotary_factor": 0.75}, {}),
        ({"model_type": "glm4_moe", "partial_rotary_factor": 0.5}, {}),
        ({"model_type": "gpt_neox", "rotary_pct": 0.25}, {"rotary_pct": 0.25}),
        ({"model_type": "cohere2", "rope_parameters": {}}, {"rotary_pct": 1.0}),
        ({"model_type": "qwen3_next", "partial_rotary_factor": 0.5}, {"partial_rotary_factor": 0.5}),
        (
            {"model_type": "minimax_m2", "head_dim": 64, "rope_parameters": {"partial_rotary_factor": 0.5}},
            {"rotary_dim": 32},
        ),
        (
            {"rope_scaling": {"type": "su", "long_factor": [2], "short_factor": [1]}},
            {"rope_scaling": {"rope_type": "longrope", "long_factor": [2], "short_factor": [1]}},
        ),
    ],
)
def test_only_rope_settings_that_a_converter_would_miss_are_repeated(config, moved):
    assert trainer_faults.moved_rope_keys(config) == moved


@pytest.mark.parametrize(
    ("in_config", "others", "expected", "is_repair"),
    [
        ({}, {}, {}, False),
        ({"chat_template": "A"}, {}, {"default": "A"}, False),
        ({}, {"chat_template.jinja": "A"}, {"default": "A"}, False),
        ({"chat_template": "A"}, {"chat_template.jinja": "A"}, {"default": "A"}, False),
        ({"chat_template": trainer_faults.template_key(BOTH)}, {}, BOTH, False),
        ({}, {"chat_template.jinja": "A", **TOOLS}, BOTH, False),
        ({"chat_template": BOTH}, {}, BOTH, True),
        ({"chat_template": "A"}, TOOLS, BOTH, True),
        ({"chat_template": "old"}, {"chat_template.jinja": "A", **TOOLS}, BOTH, True),
        ({"chat_template": None}, {"chat_template.jinja": "A"}, {"default": "A"}, True),
        ({}, {"additional_chat_templates/default.jinja": "A", **TOOLS}, BOTH, True),
        ({}, {"chat_template.json": '{"chat_template": "A"}'}, {"default": "A"}, True),
        ({}, {"processor_config.json": '{"chat_template": "A"}'}, {"default": "A"}, True),
    ],
)
def test_the_converter_finds_templates_however_they_are_stored(tmp_path, in_config, others, expected, is_repair):
    stored = {"tokenizer_config.json": json.dumps({"eos_token": "</s>"} | in_config), **others}
    for name, text in stored.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    listed = dict.fromkeys(stored, PinnedFile(bytes=0, sha256=None))
    pin, repairs = ModelPin(source=str(tmp_path), commit=None, files=listed, shape=GGUF_SHAPE), []
    with folder.view(WeightsResult(pin=pin, trust_remote_code=False), "m", weights=False, repairs=repairs) as shown:
        assert trainer_faults.named_templates(SpecialVocab(shown).chat_template) == expected
    assert bool(repairs) == is_repair and all((tmp_path / name).read_text() == text for name, text in stored.items())


THETA, YARN = {"rope_type": "default", "rope_theta": 1e6}, {"type": "yarn", "factor": 4.0}
MERGED = YARN | {"rope_type": "yarn", "rope_theta": 1e6}


@pytest.mark.parametrize(
    ("config", "expected", "is_repair"),
    [
        ({"rope_parameters": THETA, "rope_scaling": None}, THETA, False),
        ({"rope_parameters": THETA, "rope_scaling": YARN}, MERGED, True),
        ({"rope_parameters": THETA, "rope_scaling": YARN, "rope_theta": 1e6}, MERGED, False),
        ({"rope_parameters": MERGED, "rope_scaling": MERGED}, MERGED, False),
        ({"rope_scaling": YARN, "text_config": {"rope_parameters": THETA}}, MERGED, True),
        ({"text_config": {"rope_parameters": THETA, "rope_scaling": YARN}}, MERGED, True),
        (
            {"rope_parameters": {"full_attention": THETA, "sliding_attention": THETA}, "rope_scaling": YARN},
            {"full_attention": MERGED, "sliding_attention": THETA},
            True,
        ),
    ],
)
def test_a_pasted_rope_block_is_merged_wherever_it_stands(config, expected, is_repair):
    assert trainer_faults.merge_rope_blocks(config) == is_repair
    assert folder.text_config(config)["rope_parameters"] == expected
    assert not trainer_faults.merge_rope_blocks(config)
