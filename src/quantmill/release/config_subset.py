"""This module cuts a published config down to the models, variants and measurements that are to be made again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from quantmill.config import config_file, expansion, matrix
from quantmill.config.expansion import Variant
from quantmill.config.models import Config
from quantmill.errors import QuantmillError, suggestion
from quantmill.jobs.measurement import measurements


class Subset(NamedTuple):
    """Without names, this is every model or every variant."""

    models: Sequence[str] = ()
    variants: Sequence[str] = ()
    measured: bool = True


def narrow(config: Config, part: Subset) -> dict[str, Any]:
    """Return the keys of a config for this part of a catalog, without those about the publisher's own machines."""
    left_out: Any = {"publish": True, "max_disk": True, "evaluate": {"gpu_types"}}
    written = config.model_dump(mode="json", exclude_unset=True, exclude=left_out)
    models = dict(zip(matrix.models(config), written["models"], strict=True))
    _check_names("--model", part.models, list(models))
    own = {name: some for name, some in expansion.variants_of(config).items() if name in (part.models or models)}
    _check_names("--variant", part.variants, [variant.name for some in own.values() for variant in some])
    if part.models or part.variants:
        chosen = {name: _with_matched(some, part.variants) for name, some in own.items()}
        chosen = {name: variants for name, variants in chosen.items() if variants or not part.variants}
        if part.measured and config.evaluate.speculative:
            written["evaluate"]["speculative"] = _add_drafts(config, chosen)
        written["variants"] = []
        written["models"] = [
            models[name] | {"variants": [_entry(config, each) for each in variants]}
            for name, variants in chosen.items()
        ]
    if not part.measured:
        written |= {"evaluate": {"divergence": [], "speed": False}, "gates": {}}
        written.pop("vllm", None)
        written["evaluate"] |= {
            key: False for each in measurements() for key, (_, field) in each.new_keys.items() if field.default is True
        }
    return written


def _with_matched(every: Sequence[Variant], names: Sequence[str]) -> list[Variant]:
    """Return the named variants, or else all, with the rows whose sizes they match."""
    wanted = set(names or (variant.name for variant in every))
    matched = {v.target.row for v in every if v.name in wanted and v.target and v.target.row} - wanted
    return _with_matched(every, [*wanted, *matched]) if matched else [v for v in every if v.name in wanted]


def _add_drafts(config: Config, chosen: dict[str, list[Variant]]) -> list[dict[str, Any]]:
    """Add the whole models that draft for the chosen ones, and return the entries of `speculative` that still apply."""
    entries, every = config.evaluate.speculative, expansion.variants_of(config)
    for entry in entries * len(entries):  # A draft may have a draft of its own.
        if entry.draft in every and chosen.keys() & matrix.drafted_for(config, entry):
            chosen[entry.draft] = every[entry.draft]
    own = ([name for name in matrix.drafted_for(config, entry) if name in chosen] for entry in entries)
    return [
        e.model_dump(exclude_unset=True) | {"models": names} for e, names in zip(entries, own, strict=True) if names
    ]


def _check_names(flag: str, asked: Sequence[str], known: Sequence[str]) -> None:
    if unknown := next((name for name in asked if name not in known), None):
        raise QuantmillError(f'{flag}: the catalog has no "{unknown}"; {suggestion(unknown, known)}')


def _entry(config: Config, variant: Variant) -> dict[str, Any]:
    """Return an entry that gives this variant alone, by keeping one value of each list in the entry that gave it."""
    entries = config.variants if variant.owner is None else config.models[variant.owner].variants or []
    whole = entries[variant.entry].model_dump(mode="json", exclude_unset=True)
    keys = {*variant.maker.keys, "name", "calibration", "prune_experts"} - {"model"}
    entry = {key: value for key, value in whole.items() if key in keys} | {"method": variant.method}
    entry |= {"format": variant.maker.format} if "format" in whole else {}
    common = config.model_dump(mode="json", include={"corpora", "calibration", "devices"}, exclude_unset=True)
    places = {"entry", "owner", "model"}
    siblings = (other for other in expansion.variants(config) if other.key == variant.key) if "match" in entry else ()
    rows = {other.target.row for other in siblings if other.target and other.target.row}
    matched = [{"method": "existing", "source": "any.gguf", "name": row} for row in rows]  # Only their names count.

    def gives_it(candidate: dict[str, Any]) -> bool:
        alone = common | {"models": ["org/model"], "variants": [candidate, *matched]}
        found = expansion.variants(config_file.parse(alone))
        return any(other.model_dump(exclude=places) == variant.model_dump(exclude=places) for other in found)

    for key, values in list(entry.items()):
        if isinstance(values, list) and len(values) > 1:
            entry = next(filter(gives_it, (entry | {key: [value]} for value in values)), entry)
    return entry
