"""This module renders index.html, which needs no other file. Its template, style and scripts are in assets/."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import jinja2

from quantmill import paths, text
from quantmill.catalog import fits, quality, terms, texts
from quantmill.config import hardware, models
from quantmill.evaluate import comparison
from quantmill.evaluate.against_stock import AgainstStockMeasurement, worth_showing
from quantmill.fit import advice, anatomy, constants, host, speed
from quantmill.fit.advice import CandidateFile, Offer
from quantmill.fit.servers import SERVERS, VLLM
from quantmill.fit.setup import is_too_old_for_vllm
from quantmill.jobs.measurement import shown_measurements
from quantmill.model import trainer_faults
from quantmill.records import hub_names
from quantmill.records.catalog import NO_VLLM, Against, AgainstStock, Catalog, Entry, ModelEntry, Ratio
from quantmill.records.file_history import HubCopy
from quantmill.records.lock import GGUF_SHAPE
from quantmill.records.release import Release

_MATRICES = ("proj", "proj.weight", "linear.weight", "lm_head.weight")
_LEFT_OUT: dict[str, Any] = dict.fromkeys(
    ("fit", "tuning", "tasks", "long_context", "images", "speculative", "serving", "vllm", "against", "against_stock"),
    True,
) | {"divergence": {"__all__": {"by_document", "engine"}}}
_SOURCE_TYPES = {None: "BF16", "mxfp4": "BF16", "fp8": "FP8"}  # A source of another quantization cannot be sized.


def render(
    catalog: Catalog,
    offers: Mapping[str, Offer],
    shown: models.CatalogSettings,
    own: Sequence[models.DeviceSettings],
    release: Release | None = None,
    uploaded: Mapping[tuple[str, str], HubCopy] | None = None,
) -> str:
    """Return the page. That of a `release` links the files on the Hub.

    Any other names their local paths, except for the `uploaded` files, by model and name, which have left the disk.
    """
    table = hardware.table(own)
    machines = [hardware.resolve(names, table) for names in shown.gpus or models.DEFAULT_GPUS]
    rows = {model.name: [entry for entry in catalog.variants if entry.model == model.name] for model in catalog.models}
    data = {
        "models": [
            _model(model, rows[model.name], offers.get(model.name), release, uploaded or {}, table)
            | {"context": fits.contexts(shown, offers.get(model.name))[0]}
            for model in catalog.models
        ],
        "devices": [
            asdict(each) | {"name": each.name, "too_old_for_vllm": is_too_old_for_vllm(each)} for each in table
        ],
        "host": asdict(hardware.HOST),
        "ram": shown.ram,
        "usual_ram": host.USUAL_GIB,
        "machines": [[{"model": each.model, "memory_gib": each.memory_gib} for each in some] for some in machines],
        "servers": [
            asdict(server) | {"name": name, "caches": list(server.caches.items())} for name, server in SERVERS.items()
        ],
        "costs": speed.COSTS,
        "constants": {name: value for name, value in vars(constants).items() if name.isupper()},
        "usable": hardware.USABLE._asdict(),
        "overall": quality.OVERALL,
        "terms": terms.TERMS,
        "command_flags": terms.COMMAND_FLAGS,
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("quantmill.catalog", "assets"),
        autoescape=jinja2.select_autoescape(["jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    tables = [_tables(entries) for entries in rows.values()]
    return environment.get_template("index.html.jinja").render(
        catalog=catalog, data=data, tables=tables, is_published=bool(release)
    )


def _tables(entries: Sequence[Entry]) -> list[text.Table]:
    """Return the measurements' own tables, but for the comparison with stock files, which the main table holds."""
    others = (each for each in shown_measurements() if not isinstance(each, AgainstStockMeasurement))
    return [_names_first(table) for measurement in others for table in measurement.tables(entries)]


def _names_first(table: text.Table) -> text.Table:
    """Move the variants' names to the first column, which stays in view while a table scrolls."""
    titles = table.rows[0] if table.rows else []
    order = sorted(range(len(titles)), key=lambda column: titles[column] != "Variant")
    left = tuple(place for place, column in enumerate(order) if column in table.left)
    return table._replace(rows=[[row[column] for column in order] for row in table.rows], left=left)


def _on_hub(entry: Entry, release: Release | None, away: HubCopy | None) -> dict[str, Any] | None:
    """Return a row's repository, its files there, and the tag that llama.cpp and Ollama find them by."""
    if away:
        return {"repo": away.repository, "files": list(away.files), "tag": None}
    repos = (repo for repo in release.repos if repo.model == entry.model) if release else ()
    if not (entry.published and (files := next((r.files for r in repos if entry.name in r.files), None))):
        return None
    return {"repo": entry.published.repository, "files": files[entry.name], "tag": hub_names.tag(entry.name, files)}


def _model(
    model: ModelEntry,
    entries: Sequence[Entry],
    offer: Offer | None,
    release: Release | None,
    uploaded: Mapping[tuple[str, str], HubCopy],
    table: Sequence[hardware.Device],
) -> dict[str, Any]:
    data = model.model_dump(
        include={"name", "source", "commit", "adapter", "parameters", "corpora", "smallest_passing"}
    )
    views = quality.views(entries)
    data["texts"] = [_text(model, entries, name, corpora) for name, corpora in views.items()]
    data["sources"] = {name: texts.sources(corpus) for name, corpus in model.corpora.items()}
    by_name = {entry.name: entry for entry in entries}
    ties = quality.ties([by_name[name] for name in fits.ranking(entries)])
    source = _source(model, entries, offer, table) if offer else None
    variants = data["variants"] = [
        entry.model_dump(exclude=_LEFT_OUT)
        | _quality(entry, entries, views)
        | {"in_vllm": entry.vllm and entry.vllm.sentence(), "kind": _kind(entry)}
        | {"ties": ties.get(entry.name, []), "files": {}, "why_not": {}}
        | {"hub": _on_hub(entry, release, uploaded.get((entry.model, entry.name)))}
        | {"path": entry.path if entry.on_disk and not release else None}
        for entry in entries
    ]
    for entry, variant in zip(entries, variants, strict=True):
        for name, server in SERVERS.items():
            if entry.method == paths.REFERENCE_NAME and server.loads_source and source:
                hub: dict[str, Any] | None
                hub = {"repo": model.source, "files": [], "tag": None} if model.commit else None
                variant["files"][name] = _file(source, hub, is_local=not release)
            elif offer and (candidate := offer.files[name].get(entry.name)):
                variant["files"][name] = _file(candidate, variant["hub"], is_local=bool(variant["path"]))
            else:
                variant["why_not"][name] = _why_not(entry, name, offer)
    if offer is None:
        return data | {"anatomy": None, "ranking": []}
    matrices, kinds = [tensor for tensor in offer.outline.tensors if tensor.is_matrix], offer.outline.block_sizes
    matrices.sort(
        key=lambda tensor: (tensor.layer or 0) >= offer.outline.loaded_layers
    )  # A pruned file lacks the last.
    for variant in variants:
        types = offer.tensor_types.get(variant["name"], {})
        if variant["name"] in offer.candidates:
            variant["kinds"] = [list(kinds).index(types[tensor.name]) for tensor in matrices if tensor.name in types]
        else:
            variant["layers"] = {name: kind for name, kind in types.items() if name.endswith(_MATRICES)}
    return data | {
        "anatomy": asdict(offer.anatomy),
        "ranking": offer.ranking,
        "tensors": [tensor.name.removesuffix(".weight") for tensor in matrices],
        "kinds": [[kind, 8 * block_bytes / weights] for kind, (weights, block_bytes) in kinds.items()],
    }


def _source(
    model: ModelEntry, entries: Sequence[Entry], offer: Offer, table: Sequence[hardware.Device]
) -> CandidateFile | None:
    """Return the model's own safetensors, if it has any that load as they are."""
    is_wrapped = any(flag.message.startswith(trainer_faults.WRAPPED) for entry in entries for flag in entry.flags)
    kind = _SOURCE_TYPES.get(model.shape.quantization)
    reference = next(entry for entry in entries if entry.method == paths.REFERENCE_NAME)
    is_refused = any(flag.code == NO_VLLM for flag in reference.flags)
    if model.shape == GGUF_SHAPE or model.adapter or is_wrapped or is_refused or not kind:
        return None
    sizes, timings = anatomy.safetensors_sizes(offer.outline, kind), advice.served_timings(reference.serving, table)
    return CandidateFile(paths.REFERENCE_NAME, model.source, sizes, timings)


def _file(candidate: CandidateFile, hub: dict[str, Any] | None, *, is_local: bool) -> dict[str, Any]:
    """Describe a file to the page's fit model. The readers of a published catalog have no local paths."""
    return {
        "name": candidate.name,
        "path": candidate.path if is_local else None,
        "hub": hub,
        "flags": candidate.flags if is_local else [],  # With `-hf`, llama.cpp finds a projector by itself.
        "sizes": asdict(candidate.sizes),
        "near_lossless": candidate.near_lossless,
        "timings": [timing._asdict() for timing in candidate.timings],
    }


def _kind(entry: Entry) -> str | None:
    """Name a row's format as `terms` does. A GGUF is the usual one, and needs no word."""
    made = entry.quantization
    if made and made.layout == "compressed-tensors":
        return "safetensors"
    return {"sinq": "SINQ", "mlx": "MLX"}.get(made.layout, made.layout) if made else None


def _why_not(entry: Entry, server: str, offer: Offer | None) -> str:
    """Say why a row has no figures under a server."""
    loaders = [other.title for other in SERVERS.values() if other.layout == fits.layout(entry)]
    if not entry.path:
        return "no file was made"
    refusal = next((flag.message for flag in entry.flags if flag.code == NO_VLLM), None)
    if refusal and (server == VLLM or entry.quantization):
        return refusal
    if SERVERS[server].layout != fits.layout(entry):
        return f"runs in {' and '.join(loaders) or 'transformers, with the loader of quantmill'}"
    if offer is None:
        return "the model's layout is not known"
    return "its tensors are not the model's"


def _text(model: ModelEntry, entries: Sequence[Entry], name: str, corpora: Sequence[str]) -> dict[str, Any]:
    """Describe an evaluation set, or the mean of several, with the baseline as it lies there."""
    if name == quality.OVERALL:
        about = f"This is the geometric mean over {', '.join(corpora)}, so each of them counts the same."
    else:
        about = texts.describe(model, entries, name)
    return {
        "name": name,
        "label": "all texts" if name == quality.OVERALL else name,
        "about": about,
        "count": len(corpora),
        "amount": texts.amount(entries, corpora),
        "baseline": quality.baseline(entries, corpora),
    }


def _quality(entry: Entry, entries: Sequence[Entry], views: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Return a row's figures on each text, and its comparisons in words."""
    found, scores = worth_showing(entry), {}
    ratios: dict[str, Ratio] = {quality.OVERALL: found, **found.by_corpus} if found and found.kld_ratio else {}
    for name, corpora in views.items():
        if score := quality.score(entry, corpora):
            ratio = _ratio(ratios[name]) if name in ratios else None
            scores[name] = score._asdict() | {"ratio": ratio, "dominator": quality.dominator(entry, entries, corpora)}
    return {
        "scores": scores,
        "comparisons": [_comparison(entry, each) for each in quality.comparisons(entry, entries)],
        "bytes_saved": found.bytes_saved if found and found.verdict != "same" else None,
    }


def _ratio(found: Ratio) -> dict[str, Any]:
    figures = quality.figures(found)
    return {"value": found.kld_ratio, "interval": found.kld_ratio_interval, "verdict": found.verdict, "text": figures}


def _comparison(entry: Entry, found: Against | AgainstStock) -> dict[str, Any]:
    return {
        "opponent": quality.opponent(found),
        "size_ratio": found.size_ratio if isinstance(found, Against) else 1,
        "outcome": quality.outcome(found),
        "headline": quality.headline(found),
        "losses": quality.losses(found),
        "sentence": comparison.sentence(entry.name, found),
        "ratio": _ratio(found),
        "by_text": [[corpus, _ratio(own)] for corpus, own in found.by_corpus.items() if own.kld_ratio],
    }
