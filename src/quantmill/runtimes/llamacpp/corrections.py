"""A model's small files tell whether an earlier quantmill read or converted it wrongly."""

from contextlib import suppress
from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.model import folder, sentence_pieces, trainer_faults, weight_files
from quantmill.records.lock import ModelPin
from quantmill.records.results import WeightsResult
from quantmill.runtimes.llamacpp import converter
from quantmill.system import hub

# llama.cpp stops at these by their text, or its converter sets them, as it does for GLM.
_KNOWN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|endoftext|>", "</s>", "<eos>"),
    *("<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
)
_GLM_ENDS = ("<|user|>", "<|observation|>")


def misread(pin: ModelPin) -> str | None:
    """Say why all that was made of this model is wrong, if it is."""
    if pin.is_gguf or pin.is_adapter:
        return None
    place = folder.locate(pin, ["config.json"])
    config = folder.read_json(place / "config.json")
    if trainer_faults.merge_rope_blocks(config):
        return "its rope_scaling hid the settings in its rope_parameters"
    if "hf_quant_config.json" in pin.files:
        return "the scales of its ModelOpt weights were not applied"
    is_here = not (pin.commit and hub.absent(pin, pin.weight_files))
    if pin.shape.quantization == "fp8" and is_here:
        if not weight_files.is_usual_fp8(weight_files.dtypes(place / name for name in pin.weight_files)):
            return "the scales of its FP8 weights were misread"
    elif folder.quantization(config).get("scale_fmt") == "ue8m0":
        return "the scales of its FP8 weights may have been misread"
    return None


def misconverted(pin: ModelPin, repairs: list[str]) -> str | None:
    """Say why a conversion that made only these repairs is wrong, if it is or may be."""
    if pin.is_gguf or pin.is_adapter:
        return None
    needed: list[str] = []
    with folder.view(WeightsResult(pin=pin, trust_remote_code=False), "model", weights=False, repairs=needed) as source:
        needed += converter.rope_repairs(source) + sentence_pieces.missing_files(source)[1] + _token_faults(source)
    if not pin.commit and "README.md" in pin.files:
        with suppress(QuantmillError):  # A card that cannot be read was left out.
            card = folder.front_matter(folder.locate(pin, []) / "README.md")
            if any(value and folder.names_own_files(key, value) for key, value in card.items()):
                return "its header names the data or the folders of its training run"
    return next((each for each in needed if each not in repairs), None)


def _token_faults(source: Path) -> list[str]:
    config = folder.read_json_if_any(source / "tokenizer_config.json")
    added = {int(index): token for index, token in (config.get("added_tokens_decoder") or {}).items()}
    added |= {
        token["id"]: token for token in folder.read_json_if_any(source / "tokenizer.json").get("added_tokens", ())
    }
    known = [*_KNOWN_ENDS, config.get("eos_token")]
    if str(folder.read_json(source / "config.json").get("model_type")).startswith("glm"):
        known += _GLM_ENDS
    stops = folder.stop_tokens(source)
    texts = [added[token]["content"] if token in added else token for token in stops if added.keys() & set(stops)]
    faults = [f"generation may not have stopped at its token {text}" for text in texts if text not in known]
    return faults + [
        f"its chat template may have kept whitespace that {token['content']} swallows"
        for token in added.values()
        if (token.get("lstrip") or token.get("rstrip")) and "mask" not in token["content"].lower()
    ]
