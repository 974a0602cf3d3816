"""This module fits each file to the config's hardware, and recommends the file to run there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantmill import paths
from quantmill.catalog import drafts
from quantmill.config import hardware, models
from quantmill.config.methods import GGUF, MLX
from quantmill.evaluate.comparison import log_kld, unseen_corpora
from quantmill.fit import advice, alternatives, anatomy, choice, constants, projector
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
_CLOSE_KLD = 0.01  # A variant nearer than this is hard to tell from the reference, and preferred for its speed.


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
            timings = advice.timings(entry.speed, table)
            candidate = CandidateFile(entry.name, str(entry.path), sizes, timings, near_lossless=_is_close(entry))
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
    return [entry.name for entry in sorted(usable, key=lambda entry: (_loss(entry, fair), entry.bytes or 0))]


def _loss(entry: Entry, corpora: Sequence[str]) -> float:
    if entry.method == paths.REFERENCE_NAME:
        return _CLOSE_KLD
    if not entry.divergence:
        return float(_CLOSE_KLD * 4 ** (constants.NEAR_LOSSLESS_BPW - (entry.bpw or 0)))
    found = log_kld(entry, corpora or list(entry.divergence))
    return 0 if found is None else math.exp(found)


def _is_close(entry: Entry) -> bool:
    return _loss(entry, unseen_corpora([entry])) <= _CLOSE_KLD


def chosen(fitted: Sequence[tuple[Entry, Fit]]) -> list[tuple[Entry, Fit]]:
    """Return the row to run and then its trades, given each row's fit on one machine."""
    by_name = {entry.name: (entry, fit) for entry, fit in fitted if fit.verdict in ("headroom", "fits")}
    options = []
    for entry, fit in map(by_name.__getitem__, ranking([entry for entry, _ in by_name.values()])):
        is_usable = not fit.offload or fit.decode_tps >= constants.USABLE_TPS
        options.append(choice.Option(entry.name, _is_close(entry), bool(fit.offload), fit.decode_tps, is_usable))
    best = choice.best(options)
    return [by_name[option.name] for option in (best, *choice.trades(options, best))] if best else []


def contexts(shown: models.CatalogSettings, offer: Offer | None) -> list[int]:
    native = offer.anatomy.native_context if offer else 0
    return shown.contexts or [min(_USUAL_CONTEXT, native or _USUAL_CONTEXT)]


def _asked(manifest: Manifest, model: str, offer: Offer, table: Sequence[hardware.Device]) -> list[Setup]:
    """List the setups of the config's `catalog`, and then those that a model's files were made for."""
    shown = manifest.catalog
    machines = [hardware.resolve(names, table) for names in shown.gpus]
    setups = [Setup(devices, context, ram_gib=shown.ram) for devices in machines for context in contexts(shown, offer)]
    targets = (row.variant.target for row in manifest.rows if row.model == model and row.variant)
    return setups + [Setup.of(each.fit, hardware.resolve(each.fit.gpu, table)) for each in targets if each and each.fit]


def annotate(catalog: Catalog, manifest: Manifest, offered: Mapping[str, Offer]) -> Catalog:
    table = hardware.table(manifest.devices)
    asked = {model: _asked(manifest, model, offer, table) for model, offer in offered.items()}
    setups = {
        model: list(dict.fromkeys(setup.within(offer.anatomy) for setup in asked[model]))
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
        for setup in asked[model]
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
    shape, files, ranked = offer.anatomy, offer.files[setup.engine], offer.ranked(setup.engine)

    def alternative(change: str | None, candidate: CandidateFile, changed: Setup) -> Alternative:
        fit = advice.assess(shape, candidate, changed)
        needs = fit.model_dump(include={"ram_needed_bytes", "command", "decode_tps"})
        return Alternative(change=change or fit.offload or "nothing on the CPU", variant=candidate.name, **needs)

    options = choice.options(shape, ranked, setup)
    answer: dict[str, object]
    if best := choice.best(options):
        trades = [alternative(None, files[option.name], setup) for option in choice.trades(options, best)]
        if more := alternatives.with_ram(shape, ranked, setup):
            trades.append(alternative(more.change, more.candidate, more.setup))
        answer = advice.assess(shape, files[best.name], setup).model_dump(include={"command", "offload", "decode_tps"})
        answer |= {"variant": best.name, "change": None, "trades": trades}
    else:
        others = [alternative(*remedy[1:]) for remedy in alternatives.find(shape, ranked, setup, table)]
        answer = {key: getattr(others[0], key) if others else None for key in ("variant", "change", "command")}
        answer["alternatives"] = others
    where = {key: getattr(setup, key) for key in ("context", "engine", "sequences", "cache_type")}
    where |= {"gpus": hardware.describe(setup.devices), "ram_gib": setup.ram_gib if setup.can_offload else None}
    return Recommendation.model_validate({"model": model} | where | answer)
