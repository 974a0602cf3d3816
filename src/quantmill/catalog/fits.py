"""This module fits each file to the config's hardware, and recommends the file to run there."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from quantmill import paths
from quantmill.catalog import drafts
from quantmill.config import hardware, models
from quantmill.config.methods import GGUF, MLX
from quantmill.evaluate.against_stock import unseen_corpora
from quantmill.fit import advice, alternatives, anatomy, projector
from quantmill.fit.advice import CandidateFile, Offer
from quantmill.fit.servers import LLAMA_CPP, SERVERS, VLLM
from quantmill.fit.setup import Setup
from quantmill.model import experts, widths
from quantmill.records.catalog import NO_VLLM, Alternative, Catalog, Entry, Recommendation
from quantmill.records.fit import Fit
from quantmill.records.jobs import Manifest
from quantmill.records.outline import Outline
from quantmill.records.results import FileResult
from quantmill.records.vllm import shallowest

_USUAL_CONTEXT = 8192
_CLOSE_KLD = 0.01  # A variant nearer than this is preferred to the reference, which is slower.


def layout(entry: Entry) -> str:
    return entry.quantization.layout if entry.quantization else entry.format


def offers(manifest: Manifest, catalog: Catalog) -> dict[str, Offer]:
    outlines = {row.model: outline for row in manifest.rows if row.outline and (outline := row.outline.find(Outline))}
    types: dict[str, dict[str, dict[str, str]]] = {model: {} for model in outlines}
    for row, entry in zip(manifest.rows, catalog.variants, strict=True):
        if row.model in outlines and entry.path:
            types[row.model][entry.name] = row.file.load(FileResult).tensor_types
    table = hardware.table(manifest.devices)
    return {
        model: offer(outline, [entry for entry in catalog.variants if entry.model == model], types[model], table)
        for model, outline in outlines.items()
    }


def offer(
    outline: Outline, entries: Sequence[Entry], types: dict[str, dict[str, str]], table: Sequence[hardware.Device]
) -> Offer:
    """Size one model's rows for the servers that load them. `types` has the tensors' types of each row with a file."""
    sized = []
    for entry in (entry for entry in entries if entry.path):
        own = experts.pruned_outline(outline, entry.pruned_experts.kept) if entry.pruned_experts else outline
        own = widths.padded_outline(own, entry.padded_widths)
        matrices = {tensor.name for tensor in own.tensors if tensor.is_matrix}
        if entry.format == MLX:
            sized.append((MLX, CandidateFile(entry.name, str(entry.path), anatomy.mlx_sizes(own, 0, entry.bytes or 0))))
        elif entry.quantization and not any(flag.code == NO_VLLM for flag in entry.flags):
            sizes = anatomy.checkpoint_sizes(own, 0, entry.bytes or 0)
            sizes = replace(sizes, group_size=entry.quantization.group_size or 1)
            timings = advice.served_timings(entry.serving, table)
            sized.append((layout(entry), CandidateFile(entry.name, str(entry.path), sizes, timings)))
        elif entry.format == GGUF and matrices <= types[entry.name].keys():  # Otherwise another converter made it.
            sizes = anatomy.gguf_sizes(own, types[entry.name], entry.bytes)
            candidate = CandidateFile(entry.name, str(entry.path), sizes, advice.timings(entry.speed, table))
            eyes = (projector.companion(each.path, each.bytes, each.working_bytes) for each in entry.projectors)
            sized.append((GGUF, candidate.beside(next(eyes, None))))
    files = {
        name: {candidate.name: candidate for kind, candidate in sized if kind == server.layout}
        for name, server in SERVERS.items()
    }
    return Offer(outline, anatomy.anatomy(outline), types, files, ranking(entries))


def ranking(entries: Sequence[Entry]) -> list[str]:
    """Order the usable rows by KLD. Where none is measured, each bit less is taken to make it four times as large.

    Text that any of their calibrations saw counts only if there is no other.
    """
    usable = [entry for entry in entries if entry.status == "ok" and not entry.rejected]
    fair = unseen_corpora(usable)

    def loss(entry: Entry) -> tuple[float, int]:
        klds = [entry.divergence[corpus].kld for corpus in fair or entry.divergence] or [4 ** (4 - (entry.bpw or 0))]
        return _CLOSE_KLD if entry.method == paths.REFERENCE_NAME else fmean(klds), entry.bytes or 0

    return [entry.name for entry in sorted(usable, key=loss)]


def contexts(shown: models.CatalogSettings, offer: Offer | None) -> list[int]:
    native = offer.anatomy.native_context if offer else 0
    return list(dict.fromkeys(shown.contexts)) or [min(_USUAL_CONTEXT, native or _USUAL_CONTEXT)]


def annotate(catalog: Catalog, manifest: Manifest, offered: Mapping[str, Offer]) -> Catalog:
    table = hardware.table(manifest.devices)
    machines = dict.fromkeys(hardware.resolve(names, table) for names in manifest.catalog.gpus)
    setups = {
        model: [Setup(devices, context) for devices in machines for context in contexts(manifest.catalog, offer)]
        for model, offer in offered.items()
    }
    entries = [
        entry.model_copy(update={"fit": _fits(offered[entry.model], entry.name, setups[entry.model])})
        if entry.model in offered
        else entry
        for entry in catalog.variants
    ]
    rows = {(entry.model, entry.name): entry for entry in entries}

    def with_draft(found: Recommendation, setup: Setup) -> Recommendation:
        if found.engine != LLAMA_CPP or found.change or not found.variant:
            return found
        return found.model_copy(
            update={"speculative": drafts.best_pair(rows[found.model, found.variant], offered, setup)}
        )

    def with_serving(found: Recommendation, setup: Setup) -> Recommendation:
        update: dict[str, object] = {"other_engines": [with_serving(other, setup) for other in found.other_engines]}
        if found.engine == VLLM and found.variant and not found.change:
            row, names = rows[found.model, found.variant], tuple(device.name for device in setup.devices)
            there = [run for run in row.serving if advice.device_names(run, table) == names]
            update |= {"serving": shallowest(there or row.serving), "vllm_status": row.vllm and row.vllm.status}
        return found.model_copy(update=update)

    recommendations = [
        with_serving(with_draft(found, setup), setup)
        for model, offer in offered.items()
        for setup in setups[model]
        if (found := recommend(model, offer, setup, table))
    ]
    warnings = [
        f"{model}: {warning}"
        for model, offer in offered.items()
        for setup in setups[model]
        for warning in advice.warnings(offer.anatomy, setup)
    ]
    warnings = list(dict.fromkeys(catalog.warnings + warnings))
    return catalog.model_copy(update={"variants": entries, "recommendations": recommendations, "warnings": warnings})


def _fits(offer: Offer, name: str, setups: Sequence[Setup]) -> list[Fit]:
    loaded = [(server, files[name]) for server, files in offer.files.items() if name in files]
    asked = ((candidate, replace(setup, engine=server)) for server, candidate in loaded for setup in setups)
    return [
        advice.assess(offer.anatomy, candidate, setup)
        for candidate, setup in asked
        if not setup.problem(offer.anatomy, candidate.sizes)
    ]


def recommend(model: str, offer: Offer, setup: Setup, table: Sequence[hardware.Device]) -> Recommendation | None:
    """Recommend a file for each server that has files and runs on these devices. The first server's holds the rest."""
    setups = (replace(setup, engine=server) for server in SERVERS if offer.ranked(server))
    found = [_recommend(model, offer, own, table) for own in setups if not own.problem(offer.anatomy)]
    return found[0].model_copy(update={"other_engines": found[1:]}) if found else None


def _recommend(model: str, offer: Offer, setup: Setup, table: Sequence[hardware.Device]) -> Recommendation:
    ranked, others = offer.ranked(setup.engine), []
    if best := alternatives.best(offer.anatomy, ranked, setup):
        answer = {"variant": best.name, "change": None, "command": advice.assess(offer.anatomy, best, setup).command}
    else:
        for _, change, candidate, changed in alternatives.find(offer.anatomy, ranked, setup, table):
            fit = advice.assess(offer.anatomy, candidate, changed)
            needs = fit.model_dump(include={"ram_needed_bytes", "command"})
            others.append(Alternative(change=change, variant=candidate.name, **needs))
        answer = {key: getattr(others[0], key) if others else None for key in ("variant", "change", "command")}
    where = {"model": model, "gpus": hardware.describe(setup.devices), "context": setup.context, "engine": setup.engine}
    return Recommendation.model_validate(where | answer | {"alternatives": others})
