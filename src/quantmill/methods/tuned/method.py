"""The `tuned` method plans the jobs of a tuned GGUF."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from quantmill.config import hardware
from quantmill.config.expansion import Keep, Target, Variant
from quantmill.config.gguf_types import FLOAT_TYPES, HIGHEST_TYPE, candidates
from quantmill.config.methods import GGUF, Combination
from quantmill.config.sizes import parse_bytes, tokens_word
from quantmill.config.variants import TYPE_SHAPE, FitTarget, VariantEntry
from quantmill.evaluate.vision.measurement import add_projectors
from quantmill.fit import anatomy, memory
from quantmill.fit.setup import Setup
from quantmill.jobs.method import Method
from quantmill.methods.statistics import add_calibration, add_rounding_shares, gguf_parents, walk_parents
from quantmill.methods.tuned import budget, jobs, pruning_choice
from quantmill.model import walkable, widths
from quantmill.records.allocation import FOLDED_KEY_BYTES
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin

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
            *map(_matched, entry.match),
            *((f"{bits:g}bpw", Target(bpw=bits)) for bits in entry.bpw),
            *(("".join(size.split()), Target(size_bytes=parse_bytes(size))) for size in entry.size),
            *((_fit_word(fit), Target(fit=fit)) for fit in entry.fit),
            *((f"kld{kld:g}", Target(kld=kld)) for kld in entry.kld),
        ]
        keep = [Keep(pattern=pattern, type=kind) for pattern, kind in entry.keep.items()]
        shares = sorted(set(entry.prune_if_better) - {0})
        common = {"keep": keep, "fold": entry.fold, "pad": entry.pad, "prune_if_better": shares}
        for (word, target), effort in itertools.product(targets, entry.effort or ["normal"]):
            for tokens in entry.tokens if entry.tokens and effort == "high" else [None]:
                marks = {
                    "high": effort == "high",
                    tokens_word(tokens or 0): tokens,
                    "padded": entry.pad,
                    "best": shares,
                }
                name = "-".join([self.name, word, *(mark for mark, applies in marks.items() if applies)])
                fields = common | {"target": target, "effort": effort, "tokens": tokens}
                yield Combination(name, word, fields, calibrated=True)

    def add_jobs(self, model: "PlannedModel", variant: Variant) -> dict[str, Link]:
        if variant.prune_if_better:
            return pruning_choice.add_jobs(model, variant)
        statistics, source = add_calibration(model, variant), gguf_parents(model)
        key = [variant.name]
        wanted = {"keep": [], **variant.model_dump(include={"target", "keep"}, exclude_defaults=True)}
        if variant.target and (fit := variant.target.fit):
            wanted["devices"] = [*map(asdict, hardware.resolve(fit.gpu, hardware.table(model.plan.config.devices)))]
        if variant.fold:
            wanted["added_header_bytes"] = FOLDED_KEY_BYTES
        unpadded = {"unpadded": model.unpadded} if model.unpadded else {}
        parents = {"engine": source["engine"], "reference": source["reference"], **unpadded}
        # The file leaves room for the projector that its launch command names.
        if "devices" in wanted and (first := add_projectors(model.whole).get("projector_0")):
            parents["projector"] = first
        bounds = model.add("budget", key, wanted, **parents)
        allocation = model.add("allocate", key, {"fold": variant.fold}, budget=bounds, statistics=statistics)
        made = {"statistics": statistics, "allocation": allocation}
        settings = {"label": variant.recipe}
        if variant.effort == "high":
            settings, more = settings | {"effort": "high"}, walk_parents(model, variant)
        else:
            more = add_rounding_shares(model, "round_blocks", variant, settings, made | source)
        return {"file": model.add("tuned", key, settings, **made, **source, **more, **unpadded), **made}

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        target = variant.target
        assert target
        if target.match:
            return model.recipe_bytes(target.match)
        wanted = target.size_bytes or int((target.bpw or 32) * model.parameters / 8) + model.header_bytes
        if target.fit and model.outline and (largest := model.stock.get(HIGHEST_TYPE)):
            setup = Setup.of(target.fit, hardware.resolve(target.fit.gpu, model.devices))
            room_bytes = memory.room_for_weights(anatomy.anatomy(model.outline), setup, largest)
            elsewhere_bytes = 0 if setup.devices[0].unified else largest.lookup_bytes - largest.shared_bytes
            wanted = room_bytes + elsewhere_bytes + model.header_bytes if room_bytes > 0 else 0
        return min(wanted, model.recipe_bytes(HIGHEST_TYPE))

    def why_not_smaller(self, model: "SizedModel") -> list[str]:
        return budget.why_not_smaller(model.outline) if model.outline else []

    def smallest_bytes(self, model: "SizedModel", variant: Variant) -> int:
        if variant.recipe or not (model.stock and (outline := model.outline)):
            return 0

        def bytes_per_weight(kind: str) -> float:
            return outline.block_sizes[kind][1] / outline.block_sizes[kind][0]

        free = (t for t in outline.tensors if t.is_matrix and t.kind in FLOAT_TYPES and t.shape[0] % 32 == 0)
        kinds = {tensor.name: min(candidates(tensor.shape[0]), key=bytes_per_weight) for tensor in free}
        return anatomy.gguf_sizes(outline, kinds).file_bytes


def _matched(word: str) -> tuple[str, Target]:
    """Read a word that looks like a type as one. Expansion corrects that if a row has the name."""
    if TYPE_SHAPE.fullmatch(word.upper()):
        return word.upper(), Target(match=word.upper())
    return word, Target(row=unicodedata.normalize("NFC", word))


def _fit_word(fit: FitTarget) -> str:
    context = f"{fit.context // 1024}k" if fit.context % 1024 == 0 else str(fit.context)
    if fit.sequences > 1:
        context += f"x{fit.sequences}"
    parts = [re.sub(r"[^\w.+-]", "", fit.gpu.replace(",", "+")), *([f"{fit.ram:g}GB"] if fit.ram else []), context]
    return "-".join(parts if fit.cache_type == "f16" else [*parts, fit.cache_type])


REGISTERED = (Tuned(), *jobs.KINDS, *pruning_choice.KINDS)
