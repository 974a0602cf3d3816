"""The `tuned` method plans the jobs of a tuned GGUF."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from quantmill.config import gguf_types, hardware
from quantmill.config.expansion import Keep, Target, Variant
from quantmill.config.gguf_types import FLOAT_TYPES, HIGHEST_TYPE
from quantmill.config.methods import GGUF, Combination
from quantmill.config.sizes import parse_bytes, tokens_word
from quantmill.config.variants import TYPE_SHAPE, FitTarget, VariantEntry
from quantmill.errors import QuantmillError
from quantmill.evaluate.vision.measurement import add_projectors
from quantmill.fit import anatomy, memory
from quantmill.fit.setup import Setup
from quantmill.jobs.method import Method, method_of
from quantmill.methods.statistics import add_calibration, add_rounding_shares, gguf_parents
from quantmill.methods.tuned import budget, candidates, jobs, kld_search, machine, planning_jobs, pruning_choice
from quantmill.model import walkable, widths
from quantmill.records.allocation import FOLDED_KEY_BYTES
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.outline import Outline

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel
    from quantmill.jobs.sizes import SizedModel


class Tuned(Method):
    name, format = "tuned", GGUF
    targets, target_example = ("match", "bpw", "size", "fit", "kld"), "match: Q4_K_M"
    keys = (*targets, "keep", "fold", "effort", "tokens", "pad", "prune_if_better", "max_memory")

    def check_entry(self, entry: VariantEntry) -> None:
        if entry.tokens and "high" not in entry.effort:
            raise ValueError("tokens is the text that `effort: high` trains on; add that, or remove the key")
        if entry.prune_if_better and not (entry.size or entry.fit):
            raise ValueError("prune_if_better compares files of one size, which pruning changes here; use size or fit")
        if entry.prune_if_better and entry.prune_experts:
            raise ValueError("prune_if_better chooses the share for prune_experts; remove one of the two keys")
        if entry.prune_if_better and not any(entry.prune_if_better):
            raise ValueError("prune_if_better always tries the whole model; give a share to try too, such as 0.25")

    def check_model(self, variant: Variant, pin: ModelPin) -> None:
        walkable.check(pin)
        pruning_choice.check_model(variant, pin)
        if variant.pad:
            widths.of_model(pin)

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        targets = [
            *map(matched, entry.match),
            *((f"{bits:g}bpw", Target(bpw=bits)) for bits in entry.bpw),
            *(("".join(size.split()), Target(size_bytes=parse_bytes(size))) for size in entry.size),
            *((fit_word(fit), Target(fit=fit)) for fit in entry.fit),
            *((f"kld{kld:g}", Target(kld=kld)) for kld in entry.kld),
        ]
        keep = [Keep(pattern=pattern, type=kind) for pattern, kind in entry.keep.items()]
        shares = sorted(set(entry.prune_if_better) - {0})
        common = {"keep": keep, "fold": entry.fold, "pad": entry.pad, "prune_if_better": shares}
        marks = [mark for mark, applies in {"padded": entry.pad, "best": shares}.items() if applies]
        for (word, target), effort in itertools.product(targets, entry.effort or ["normal"]):
            for tokens in entry.tokens if entry.tokens and effort == "high" else [None]:
                trained = ["high"] if effort == "high" else []
                if tokens:
                    trained.append(tokens_word(tokens))
                name = "-".join([self.name, word, *trained, *marks])
                fields = common | {"target": target, "effort": effort, "tokens": tokens}
                yield Combination(name, word, fields, calibrated=True)

    def add_jobs(self, model: "PlannedModel", variant: Variant) -> dict[str, Link]:
        if variant.prune_if_better:
            return pruning_choice.add_jobs(model, variant)
        assert variant.target
        bounds = _add_budget(model, variant, variant.target)
        if variant.target.kld:
            statistics = add_calibration(model, variant)
            return kld_search.add_jobs(model, variant, bounds, statistics, partial(_add_rounding, model))
        return _add_rounding(model, variant, bounds)

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        target = variant.target
        assert target
        if target.match:
            return model.recipe_bytes(target.match)
        bpw = kld_search.typical_bpw(target.kld) if target.kld else target.bpw or 32
        wanted = target.size_bytes or int(bpw * model.parameters / 8) + model.header_bytes
        if target.row:
            wanted = method_of(model.variants[target.row]).estimate_bytes(model, model.variants[target.row])
        if target.fit and model.outline and HIGHEST_TYPE in model.stock:
            wanted = _fitting_bytes(model, target.fit)
        return min(wanted, model.recipe_bytes(HIGHEST_TYPE))

    def why_not_smaller(self, model: "SizedModel") -> list[str]:
        return budget.why_not_smaller(model.outline) if model.outline else []

    def smallest_bytes(self, model: "SizedModel", variant: Variant) -> int:
        asks_for_size = variant.target and not (variant.target.match or variant.target.kld)
        return _smallest(model.outline).file_bytes if asks_for_size and model.stock and model.outline else 0


def _smallest(outline: Outline) -> anatomy.Sizes:
    def bytes_per_weight(kind: str) -> float:
        return outline.block_sizes[kind][1] / outline.block_sizes[kind][0]

    free = (t for t in outline.tensors if t.is_matrix and t.kind in FLOAT_TYPES and t.shape[0] % 32 == 0)
    two_bit = gguf_types.TWO_BIT_TYPE in outline.block_sizes
    kinds = {t.name: min(gguf_types.candidates(t.shape[0], two_bit=two_bit), key=bytes_per_weight) for t in free}
    return anatomy.gguf_sizes(outline, kinds)


def _add_budget(model: "PlannedModel", variant: Variant, target: Target) -> Link:
    source = gguf_parents(model)
    parents = {"engine": source["engine"], "reference": source["reference"], **_unpadded(model)}
    wanted = {"keep": [], **variant.model_dump(include={"target", "keep"}, exclude_defaults=True)}
    if variant.fold:
        wanted["added_header_bytes"] = FOLDED_KEY_BYTES
    if target.row:
        row = next(other for other in model.variants if other.name == target.row)
        parents["matched"] = model.add("size", [row.name], file=model.whole.make(row)["file"])
    if target.fit:
        devices = hardware.resolve(target.fit.gpu, hardware.table(model.plan.config.devices))
        if target.fit.ram and devices[0].unified:
            raise QuantmillError(f"{variant.key}.fit.ram: {devices[0].name} has only one memory; remove the key")
        wanted["devices"] = [*map(asdict, devices)]
        # The file leaves room for the projector that its launch command names.
        if first := add_projectors(model.whole).get("projector_0"):
            parents["projector"] = first
    return model.add("budget", [variant.name], wanted, **parents)


def _add_rounding(model: "PlannedModel", variant: Variant, bounds: Link) -> dict[str, Link]:
    """Add the jobs that allocate a budget and write the file."""
    key, statistics, source = [variant.name], add_calibration(model, variant), gguf_parents(model)
    allocation = model.add("allocate", key, {"fold": variant.fold}, budget=bounds, statistics=statistics)
    made = {"statistics": statistics, "allocation": allocation}
    settings = {"label": variant.recipe}
    more = add_rounding_shares(model, "round_blocks", variant, settings, made | source)
    if variant.effort == "high":
        settings, more = settings | {"effort": "high"}, more | jobs.effort_parents(model, variant)
    return {"file": model.add("tuned", key, settings, **made, **source, **more, **_unpadded(model)), **made}


def _unpadded(model: "PlannedModel") -> dict[str, Link]:
    return {"unpadded": model.unpadded} if model.unpadded else {}


@lru_cache(maxsize=256)
def _fitting_bytes(model: "SizedModel", fit: FitTarget) -> int:
    """Estimate the size of the best file for a machine, or return 0 if none fits."""
    assert model.outline
    own, largest = anatomy.anatomy(model.outline), model.stock[HIGHEST_TYPE]
    setup = Setup.of(fit, hardware.resolve(fit.gpu, model.devices))
    if fit.ram:
        return machine.estimate_bytes(own, largest, _smallest(model.outline), setup, fit.min_tps)
    room_bytes = memory.room_for_weights(own, setup, largest)
    elsewhere_bytes = 0 if setup.devices[0].unified else largest.lookup_bytes - largest.shared_bytes
    return room_bytes + elsewhere_bytes + model.header_bytes if room_bytes > 0 else 0


def matched(word: str) -> tuple[str, Target]:
    """Read a word that looks like a type as one. Expansion corrects that if a row has the name."""
    if TYPE_SHAPE.fullmatch(word.upper()):
        return word.upper(), Target(match=word.upper())
    return word, Target(row=unicodedata.normalize("NFC", word))


def fit_word(fit: FitTarget) -> str:
    context = f"{fit.context // 1024}k" if fit.context % 1024 == 0 else str(fit.context)
    if fit.sequences > 1:
        context += f"x{fit.sequences}"
    parts = [re.sub(r"[^\w.+-]", "", fit.gpu.replace(",", "+")), *([f"{fit.ram:g}GB"] if fit.ram else []), context]
    if fit.cache_type != "f16":
        parts.append(fit.cache_type)
    if fit.min_tps:
        parts.append(f"{fit.min_tps:.10g}tps")
    return "-".join(parts)


REGISTERED = (Tuned(), *jobs.KINDS, *planning_jobs.KINDS, *kld_search.KINDS, *candidates.KINDS)
