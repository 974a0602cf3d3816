"""This module works out how many experts a pruned model keeps, and what its config and its outline become."""

import copy
from typing import Any

from quantmill.config.expansion import Pruning
from quantmill.errors import QuantmillError
from quantmill.model import folder, walkable
from quantmill.records.experts import PrunedExperts
from quantmill.records.lock import ModelPin
from quantmill.records.outline import Outline

_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_ACTIVE_KEYS = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk")
_PREDICTION_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def count(config: dict[str, Any]) -> int:
    """Return the number of routed experts in each layer of the model with this config.json."""
    return int(next(filter(None, map(folder.text_config(config).get, _COUNT_KEYS)), 0))


def groups(config: dict[str, Any]) -> int:
    """Return the number of equal groups, by position, among which the router first chooses."""
    return int(folder.text_config(config).get("n_group") or 1)


def check_prunable(config: dict[str, Any]) -> None:
    """Refuse a model whose experts cannot be ranked, or whose routers could still name one that is gone."""
    text = folder.text_config(config)
    is_llama4 = str(text.get("model_type")).startswith("llama4")
    obstacles = {
        "this model has no experts": not count(config),
        "Llama 4 weighs its experts' inputs, so they cannot be ranked": is_llama4,
        "a fixed table sends each token to its experts, so none can go": walkable.experts_by_token(text),
        "this model's routers also choose among experts that have no weights": text.get("zero_expert_num"),
    }
    if why := next((words for words, found in obstacles.items() if found), None):
        raise QuantmillError(f"prune_experts: {why}; remove the key")


def kept(config: dict[str, Any], share: float) -> int:
    """Return the experts that stay in each layer. Each group loses the whole number that is nearest to the share."""
    text, total, parts = folder.text_config(config), count(config), groups(config)
    check_prunable(config)
    active, each = next(filter(None, map(text.get, _ACTIVE_KEYS)), 1), total // parts
    # A token's experts come from the chosen groups, and a group is scored by its best two.
    least = max(-(-active // (text.get("topk_group") or 1)), 2) if parts > 1 else active
    if not least <= (left := each - int(share * each + 0.5)) < each:
        fix = f"choose a share from {1 / each:.3g} to {1 - least / each:.3g}" if least < each else "remove the key"
        raise QuantmillError(
            f"prune_experts: {share:g} would leave {left * parts} of {total} experts, and at least {least * parts} "
            f"must stay and {parts} go; {fix}"
        )
    return left * parts


def of_variant(pin: ModelPin, pruning: Pruning) -> PrunedExperts:
    """Return what a variant keeps of a model's experts, and refuse a model that cannot be pruned so."""
    if pin.is_gguf:
        raise QuantmillError("prune_experts: a GGUF source cannot be pruned; name the model's safetensors release")
    walkable.check(pin, "remove `prune_experts`")
    config = folder.read_json(folder.locate(pin, ["config.json"]) / "config.json")
    return PrunedExperts(kept=kept(config, pruning.share), of=count(config), calibration=pruning.calibration)


def pruned_config(config: dict[str, Any], left: int) -> dict[str, Any]:
    """Return the config with fewer experts, and without prediction layers, whose own experts nothing can rank."""
    check_prunable(config)
    config = copy.deepcopy(config)
    for part in (config, config.get("text_config") or {}):
        part |= {key: left for key in _COUNT_KEYS if part.get(key)} | {
            key: 0 for key in _PREDICTION_KEYS if key in part
        }
    return config


def pruned_outline(outline: Outline, left: int) -> Outline:
    """Return the outline of the GGUF with fewer experts. Its prediction layers stay in it, with no tensors."""
    total, tensors = outline.number("expert_count"), []
    for tensor in (tensor for tensor in outline.tensors if (tensor.layer or 0) < outline.loaded_layers):
        shape = list(tensor.shape)
        if total in shape and any(
            part in tensor.name for part in ("_exps.", "gate_inp.weight", "gate_inp.bias", "exp_probs")
        ):
            shape[len(shape) - 1 - shape[::-1].index(total)] = left
        tensors.append(tensor.model_copy(update={"shape": shape}))
    return outline.model_copy(update={"tensors": tensors, "metadata": outline.metadata | {"expert_count": left}})
