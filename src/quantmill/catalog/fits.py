"""This module fits each file to the config's hardware, and recommends the file to run there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from quantmill import paths
from quantmill.catalog import flags
from quantmill.config import hardware, models
from quantmill.fit import advice, anatomy, memory
from quantmill.fit.advice import Candidate
from quantmill.fit.setup import VLLM, Setup
from quantmill.records.catalog import Catalog, Entry, Recommendation
from quantmill.records.jobs import Manifest
from quantmill.records.outline import Outline
from quantmill.records.results import FileResult
from quantmill.registry.method import GGUF

_USUAL_CONTEXT = 8192
_CLOSE_KLD = 0.01  # A variant nearer than this is preferred to the reference, which is slower.


@dataclass(frozen=True)
class Offer:
    """These are the files of one model that can be run."""

    outline: Outline
    anatomy: anatomy.Anatomy
    candidates: dict[str, Candidate]
    tensor_types: dict[str, dict[str, str]]
    ranking: list[str]  # These are the GGUF rows that are ok and not rejected, best first.
    served: dict[str, Candidate] = field(default_factory=dict)  # vLLM loads these, which are also best first.


def offers(manifest: Manifest, catalog: Catalog) -> dict[str, Offer]:
    table, found = hardware.table(manifest.devices), {}
    for row, entry in zip(manifest.rows, catalog.variants, strict=True):
        if row.outline and (outline := row.outline.find(Outline)):
            own = {other.name: other for other in catalog.variants if other.model == row.model}
            ranked = [own[name] for name in ranking(list(own.values()))]
            served = {
                other.name: _served(outline, other)
                for other in ranked
                if other.quantization and other.quantization.layout == "compressed-tensors" and other.path
                if not any(flag.code == flags.NO_VLLM for flag in other.flags)
            }
            ggufs = [other.name for other in ranked if other.format == GGUF]
            found[row.model] = Offer(outline, anatomy.anatomy(outline), {}, {}, ggufs, served)
        if (offer := found.get(row.model)) and entry.path:
            kinds = offer.tensor_types[entry.name] = row.file.load(FileResult).tensor_types
            if entry.format != GGUF:
                continue
            if any(tensor.name not in kinds for tensor in offer.outline.tensors if tensor.is_matrix):
                offer.ranking[:] = [name for name in offer.ranking if name != entry.name]  # Another converter made it.
                continue
            sizes = anatomy.gguf_sizes(offer.outline, kinds, entry.bytes)
            offer.candidates[entry.name] = Candidate(entry.name, entry.path, sizes, advice.timings(entry.speed, table))
    return found


def _served(outline: Outline, entry: Entry) -> Candidate:
    group_size = (entry.quantization and entry.quantization.group_size) or 1
    sizes = replace(anatomy.checkpoint_sizes(outline, 0, entry.bytes or 0), group_size=group_size)
    return Candidate(entry.name, str(entry.path), sizes)


def ranking(entries: Sequence[Entry]) -> list[str]:
    """Order the usable rows by KLD. Where none is measured, each bit less is taken to make it four times as large."""

    def loss(entry: Entry) -> tuple[float, int]:
        klds = [found.kld for found in entry.divergence.values()] or [4 ** (4 - (entry.bpw or 0))]
        return _CLOSE_KLD if entry.method == paths.REFERENCE_NAME else fmean(klds), entry.bytes or 0

    return [entry.name for entry in sorted(entries, key=loss) if entry.status == "ok" and not entry.rejected]


def contexts(shown: models.Catalog, offer: Offer | None) -> list[int]:
    native = offer.anatomy.native_context if offer else 0
    return list(dict.fromkeys(shown.contexts)) or [min(_USUAL_CONTEXT, native or _USUAL_CONTEXT)]


def annotate(catalog: Catalog, manifest: Manifest, offered: Mapping[str, Offer]) -> Catalog:
    table = hardware.table(manifest.devices)
    machines = dict.fromkeys(hardware.resolve(names, table) for names in manifest.catalog.gpus)
    setups = {
        model: [Setup(devices, context) for devices in machines for context in contexts(manifest.catalog, offer)]
        for model, offer in offered.items()
    }
    entries = []
    for entry in catalog.variants:
        if (offer := offered.get(entry.model)) and (candidate := offer.candidates.get(entry.name)):
            entry = entry.model_copy(
                update={"fit": [advice.assess(offer.anatomy, candidate, setup) for setup in setups[entry.model]]}
            )
        elif offer and (candidate := offer.served.get(entry.name)):
            asked = (replace(setup, engine=VLLM) for setup in setups[entry.model])
            usable = (setup for setup in asked if not setup.problem(offer.anatomy, candidate.sizes))
            found = [advice.assess(offer.anatomy, candidate, setup) for setup in usable]
            entry = entry.model_copy(update={"fit": found})
        entries.append(entry)
    recommendations = [
        _recommend(model, offer, setup, table)
        for model, offer in offered.items()
        if offer.ranking
        for setup in setups[model]
    ]
    warnings = [
        f"{model}: {warning}"
        for model, offer in offered.items()
        for setup in setups[model]
        for warning in advice.warnings(offer.anatomy, setup)
    ]
    warnings = list(dict.fromkeys(catalog.warnings + warnings))
    return catalog.model_copy(update={"variants": entries, "recommendations": recommendations, "warnings": warnings})


def _recommend(model: str, offer: Offer, setup: Setup, table: Sequence[hardware.Device]) -> Recommendation:
    ranked = [offer.candidates[name] for name in offer.ranking]
    best, change, used = next((c for c in ranked if memory.fits(offer.anatomy, c.sizes, setup)), None), None, setup
    if best is None:
        smallest = min(ranked, key=lambda candidate: candidate.sizes.file_bytes)
        change, best, used = next(advice.suggestions(offer.anatomy, smallest, setup, (), table), (None, None, setup))
    return Recommendation(
        model=model,
        gpus=hardware.describe(setup.devices),
        context=setup.context,
        variant=best.name if best else None,
        change=change,
        command=advice.command(best.path, used, memory.place(offer.anatomy, best.sizes, used)) if best else None,
    )
