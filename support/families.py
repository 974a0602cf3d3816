"""This module tries each method on a tiny random model of each family. `python -m support.families` rewrites the table.

The models have no tokenizer that a converter knows, so they are converted without one and given token ids.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from quantmill import loader
from quantmill.calibration import stages
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.config import config_file, expansion
from quantmill.config.expansion import Target
from quantmill.errors import QuantmillError
from quantmill.evaluate import parity
from quantmill.fit import anatomy, architectures
from quantmill.jobs.method import method_of
from quantmill.methods.gguf_layout import GgufLayout
from quantmill.methods.tuned import budget
from quantmill.methods.tuned.allocation import allocate
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model import folder
from quantmill.model.streamed import StreamedModel
from quantmill.runtimes.llamacpp import tools
from quantmill.runtimes.llamacpp.runtime import open_runtime
from support import checkpoints, convert_all, tiny
from support.architectures import CONFIGS
from support.project import ROOT, engine_for

PAGE = ROOT / "docs/architectures.md"
TITLES = ["Family", "Stock", "Tuned", "Safetensors", "Fit"]
NEWER = "needs a newer engine"

_TWO = {"num_hidden_layers": 2, "intermediate_size": 64, "initializer_range": 0.02}
_HYBRID = {"full_attention_interval": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
_QWEN35 = _HYBRID | {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}}
_ROUTED = {"num_nextn_predict_layers": 0}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"]}
_INDEXED = {"model_type": "glm_moe_dsa", "index_n_heads": 2, "index_head_dim": 64, "index_topk": 64}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each has a key of CONFIGS, its changes, and for a multimodal model the type and the encoder of what wraps it.
FAMILIES = {
    "Llama": ("llama", {}),
    "Mistral": ("mistral", {}),
    "Mistral 3, with vision": ("ministral3", {}, "mistral3", _VISION | {"model_type": "pixtral"}),
    "Mixtral": ("mixtral", {}),
    "Phi-3": ("phi3", {}),
    "Qwen2.5": ("qwen2", {}),
    "Qwen3": ("qwen3", {}),
    "Qwen3, with experts": ("qwen3_moe", {"norm_topk_prob": True}),
    "Qwen3-Next": ("qwen3_next", _HYBRID),
    "Qwen3.5": ("qwen3_5_text", _QWEN35),
    "Qwen3.5, with experts": ("qwen3_5_moe_text", _QWEN35),
    "Qwen3.5, with vision": ("qwen3_5_text", _QWEN35, "qwen3_5", {"depth": 1, "hidden_size": 32, "num_heads": 2}),
    "Gemma 3, with vision": ("gemma3_text", {"query_pre_attn_scalar": 128, "num_hidden_layers": 6}, "gemma3", _VISION),
    "Gemma 4, with experts": ("gemma4_text", _GEMMA4),
    "Gemma 4, with shared caches": (
        "gemma4_text/shared",
        {"num_hidden_layers": 4, "layer_types": 2 * _GEMMA4["layer_types"]},
    ),
    "gpt-oss": ("gpt_oss", {}),
    "DeepSeek-V2": ("deepseek_v2", {}),
    "DeepSeek-V3": ("deepseek_v3", _ROUTED),
    "GLM-4.5": ("glm4_moe", _ROUTED),
    "GLM-5.2": ("deepseek_v3", _ROUTED | _INDEXED | {"indexer_types": ["full", "shared"]}),
    "Granite 4 hybrids": ("granitemoehybrid", {"layer_types": ["mamba", "attention"], "mamba_chunk_size": 16}),
    "Nemotron 3": (
        "nemotron_h/experts",
        {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*", "chunk_size": 16, "norm_eps": 1e-5},
    ),
}
# The default engine cannot convert or load these, so only what does not need it is tried.
_BEYOND_THE_ENGINE = ("Gemma 4", "GLM-5")
_WINDOWS = np.random.default_rng(0).integers(3, 200, (5, 32)).tolist()
_PROBE = _WINDOWS.pop()


def write_model(family, source, tokenizer):
    """Save the family's model, with a config.json that also has the keys that its publisher writes."""
    name, changes, *wrapper = FAMILIES[family]
    fields = CONFIGS[name] | _TWO | changes | {"pad_token_id": 0}
    shutil.copytree(tokenizer, source)
    torch.manual_seed(0)
    if wrapper:
        config = transformers.AutoConfig.for_model(wrapper[0], text_config=dict(fields), vision_config=wrapper[1])
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    else:
        config = transformers.AutoConfig.for_model(**fields)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(source)
    saved = json.loads((source / "config.json").read_text())
    (saved["text_config"] if wrapper else saved).update({k: v for k, v in fields.items() if k != "architectures"})
    (source / "config.json").write_text(json.dumps(saved))
    return source


def row(family, engine, tokenizer, work):
    """Return the family's cells. A method that the plan accepts and that then goes wrong raises an error."""
    model = tiny.pinned(write_model(family, work / "model", tokenizer))
    with folder.view(model, "model", weights=True) as source:
        expected = StreamedModel(source, device="cpu").logits(_PROBE)
        outline = architectures.outline(folder.text_config(folder.read_json(source / "config.json")))
        walks = _is_planned(model.pin, {"method": "tuned", "bpw": 8})
        ggufs = [NEWER, NEWER if walks else "refused"]
        if not family.startswith(_BEYOND_THE_ENGINE):
            reference = convert_all.convert(str(engine.layout.converter), source).replace(work / "reference.gguf")
            _check_gguf(engine, reference, expected, 0.02)
            tools.quantize(engine, reference, None, "Q5_K_M", work / "stock.gguf")
            _check_gguf(engine, work / "stock.gguf", expected, 0.2)
            ggufs = ["yes", _tuned(engine, source, reference, expected, work) if walks else "refused"]
        return [
            family,
            *ggufs,
            _safetensors(model.pin, source, expected, work),
            "yes" if anatomy.anatomy(outline).vouched else "a guess",
        ]


def _is_planned(pin, entry):
    (variant,) = expansion.variants(config_file.parse({"models": ["a/b"], "variants": [entry]}))
    try:
        method_of(variant).check_model(variant, pin)
    except QuantmillError:
        return False
    return True


def _check(expected, found, limit):
    error = parity.typical(parity.logit_errors(expected, found[:, : expected.shape[1]]))
    assert error < limit, f"the logits differ from the source's by {error:.1%}"


def _check_gguf(engine, path, expected, limit):
    with open_runtime(engine, path, length=len(_PROBE), check=True) as runtime:
        _check(expected, np.concatenate(list(runtime.logits(_PROBE))), limit)


def _tuned(engine, source, reference, expected, work):
    layout = GgufLayout.read(engine, ModelAndText(source, _WINDOWS).model(), reference)  # The GGUF has no tokenizer.
    stages.prepare(layout, None, _WINDOWS, work / "statistics").run()
    statistics, bounds = Statistics.load(work / "statistics"), budget.resolve(engine, reference, Target(bpw=7.5), ())
    allocation = allocate(bounds, statistics, fold=True)
    GgufWriter(engine, reference, statistics, allocation).write(work / "tuned.gguf")
    _check_gguf(engine, work / "tuned.gguf", expected, 0.2)
    unmeasured = {name.split(".")[-2] for name, choice in allocation.tensors.items() if not choice.measured}
    return "yes" + f", with {', '.join(sorted(unmeasured))} unmeasured" * bool(unmeasured)


def _safetensors(pin, source, expected, work):
    entries = {"yes": {"method": "gptq", "bits": 8}, "only without calibration": {"method": "int8"}}
    entries["only SINQ"] = {"method": "asinq", "bits": 8}
    cell, entry = next((cell, entry) for cell, entry in entries.items() if _is_planned(pin, entry))
    builder = checkpoints.builder_for(source, entry, windows=_WINDOWS)
    builder.quantize(work / "made")
    with torch.no_grad():
        found = loader.load(work / "made", dtype="float32")(input_ids=torch.tensor([_PROBE])).logits[0]
    _check(expected, found.numpy(), 0.1)
    return cell


def line(cells):
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        words, default = tiny.sentencepiece_tokenizer(Path(tempfile.mkdtemp(dir=scratch))), engine_for()
        rows = [row(family, default, words, Path(tempfile.mkdtemp(dir=scratch))) for family in FAMILIES]
    table = "".join(map(line, [TITLES, ["---"] * len(TITLES), *rows]))
    PAGE.write_text(re.sub(r"(?m)^\| Family .*\n(\|.*\n)*", lambda _: table, PAGE.read_text()))
