"""This module chooses the files of a PEFT adapter and reads its settings, without torch."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from quantmill.errors import QuantmillError
from quantmill.model import folder
from quantmill.records.lock import ADAPTER_CONFIG

WEIGHT_SETS = ("adapter_model.safetensors", "adapter_model.bin")  # The first that an adapter has is used.
TEMPLATE_FILES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*\.jinja")
TOKENIZER_FILES = re.compile(
    r"(tokenizer(_config)?|generation_config|special_tokens_map|added_tokens|vocab)\.json|merges\.txt|tokenizer\.model"
)
MERGE_IT = "merge it with peft's `merge_and_unload`, and name the result as the source"

# With any of these keys, the model is not the base plus one fixed update of each matrix.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_UNSUPPORTED = ("use_qalora", "use_bdlora", "kasa_config", "megatron_config")
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other initializations change the base's weights.


class AdapterConfig(BaseModel):
    """These are the keys of adapter_config.json that decide the merged weights. A rank is read from its tensors."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    peft_version: str | None = None
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    use_rslora: bool | None = False
    fan_in_fan_out: bool | None = False
    ensure_weight_tying: bool | None = False
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def scale(self, name: str, rank: int) -> float:
        """Return the factor of a layer's update. The first pattern that matches the end of its name gives its alpha."""
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((a for p, a in patterns if re.fullmatch(rf"(.*\.)?({p.pattern})", name)), self.lora_alpha)
        return float(alpha / (rank**0.5 if self.use_rslora else rank))


def choose_files(source: str, names: Collection[str]) -> list[str]:
    """Return the names of an adapter's settings, its weights, and the tokenizer that it may bring."""
    if ADAPTER_CONFIG not in names:
        raise QuantmillError(f"{source} has no {ADAPTER_CONFIG}; name the folder to which peft saved the adapter")
    if not (weights := next((name for name in WEIGHT_SETS if name in names), None)):
        raise QuantmillError(f"{source} has no {' or '.join(WEIGHT_SETS)}; add the adapter's weights")
    small = (name for name in names if TOKENIZER_FILES.fullmatch(name) or TEMPLATE_FILES.fullmatch(name))
    return sorted([ADAPTER_CONFIG, weights, *small])


def read_settings(source: str, place: Path) -> AdapterConfig:
    """Read the settings of the adapter in this folder, and refuse the kinds that cannot be merged here."""
    keys: dict[str, Any] = folder.read_json(place / ADAPTER_CONFIG)
    if not (isinstance(kind := keys.get("peft_type"), str) and re.fullmatch(r"[A-Z\d_]+", kind)):
        found = repr(kind) if kind else "missing"
        raise QuantmillError(f'peft_type in {source}/{ADAPTER_CONFIG} is {found}; give it as peft does, such as "LORA"')
    if kind != "LORA":
        raise QuantmillError(f"{source} is an adapter of the type {kind}, and only LoRA and DoRA are read; {MERGE_IT}")
    if (task := keys.get("task_type")) not in (None, "CAUSAL_LM"):
        raise folder.not_a_decoder(source, f"an adapter for the task {task}")
    if key := next(filter(keys.get, _UNMERGEABLE), None):
        raise QuantmillError(f"{source} has {key}, so no single set of its base's weights holds it; name another")
    if key := next(filter(keys.get, _UNSUPPORTED), None):
        raise QuantmillError(f"{source} has {key}, which quantmill cannot merge; {MERGE_IT}")
    if (start := keys.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
        raise QuantmillError(f"{source} was initialized by {start}, which can change the base's weights; {MERGE_IT}")
    try:
        return AdapterConfig.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        raise QuantmillError(f"{first['loc'][0]} in {source}/{ADAPTER_CONFIG}: {first['msg']}; correct it") from error
