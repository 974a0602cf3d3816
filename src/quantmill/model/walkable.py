"""This module refuses, from a config.json alone, a model that cannot be run one block at a time."""

from typing import Any

from quantmill.errors import QuantmillError
from quantmill.model import folder
from quantmill.records.lock import ModelPin


def experts_by_token(config: dict[str, Any]) -> bool:
    """Say whether some layers look a token's experts up in a table. DeepSeek-V4 has three unless it says otherwise."""
    if "mlp_layer_types" in config:
        return "hash_moe" in (config["mlp_layer_types"] or ())
    return bool(config.get("num_hash_layers", config.get("model_type") == "deepseek_v4"))


def shares_plain_choice(config: dict[str, Any]) -> bool:
    """Say whether blocks pass on the positions that a token attends to, which in a short window are all before it."""
    return config.get("model_type") == "glm_moe_dsa" and "shared" in (config.get("indexer_types") or ())


def check(pin: ModelPin, fix: str = "use `method: stock`, or a safetensors method without calibration") -> None:
    """Refuse a model whose blocks need more of each other, or of the tokens, than hidden states."""
    if pin.is_gguf:
        return
    config = folder.text_config(folder.read_json(folder.locate(pin, ["config.json"]) / "config.json"))
    shares_choice = "shared" in (config.get("indexer_types") or ())
    obstacles = {
        "each block looks the tokens up again": config.get("hidden_size_per_layer_input"),
        "its blocks share their keys and values": config.get("num_kv_shared_layers"),
        "its blocks share their choice of tokens to attend to": shares_choice and not shares_plain_choice(config),
        "some of its blocks choose their experts by the token": experts_by_token(config),
    }
    if why := next((words for words, found in obstacles.items() if found), None):
        raise QuantmillError(f"this model cannot be run one block at a time, as {why}; {fix}")
