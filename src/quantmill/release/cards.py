"""This module writes the model cards, from the catalog and the release's index alone."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any
from urllib.parse import quote

import jinja2
import jinja2.sandbox
import yaml

from quantmill import files, paths, text
from quantmill.catalog import fit_table, fits, markdown, objections, quality, texts
from quantmill.config.gguf_types import RECIPES
from quantmill.config.methods import GGUF, MLX
from quantmill.errors import QuantmillError, one_line
from quantmill.evaluate.comparison import unseen_corpora
from quantmill.fit.servers import SERVERS, VLLM
from quantmill.records import hub_names
from quantmill.records.catalog import NO_VLLM, Catalog, Entry, ModelEntry, Recommendation
from quantmill.records.fit import Fit
from quantmill.records.release import CARD, Release, Repo
from quantmill.release import chart, contrast

_CHART, _NONE = "quality.svg", "none fits"

# `reproduce --render` renders a stranger's template, so it runs in a sandbox.
_TEMPLATES = jinja2.sandbox.SandboxedEnvironment(
    loader=jinja2.PackageLoader("quantmill.release", "assets"),
    autoescape=jinja2.select_autoescape(["svg.jinja"], default_for_string=False),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def write(catalog: Catalog, release: Release, folder: Path, template: str | None = None) -> None:
    """Write every card. `template` is the text of the publisher's own template for the models' cards."""
    for repo in release.repos:
        rows = [entry for entry in catalog.variants if entry.model == repo.model]
        drawn = chart.layout(rows, repo.files)
        if drawn:
            files.write_text(folder / repo.name / _CHART, _TEMPLATES.get_template("chart.svg.jinja").render(drawn))
        fields = _fields(catalog, release, repo, rows) | {"chart": drawn and _CHART}
        files.write_text(folder / repo.name / CARD, _render(template, fields))
    links = "\n".join(f"- [{r.name}](https://huggingface.co/{release.owner}/{r.name})" for r in release.repos)
    files.write_text(
        folder / release.catalog / CARD,
        f"---\ntags: [quantmill]\nsdk: static\n---\n\n{markdown.render(catalog)}\n## Files\n\n{links}\n\n"
        "Download this repository and open `index.html` for the charts. "
        f"`quantmill reproduce {release.owner}/{release.catalog}` makes every file again.{_needs(release.inputs)}\n",
    )


def _render(template: str | None, fields: dict[str, Any]) -> str:
    """Render a card. One without front matter gets the usual, because that holds the licence and the gating terms."""
    if template is None:
        return _TEMPLATES.get_template("card.md.jinja").render(fields)
    try:
        card = _TEMPLATES.from_string(template).render(fields)
    except Exception as error:  # A template's expressions can raise anything.
        raise QuantmillError(f"publish.card: {one_line(error)}; docs/publishing.md lists what it may use") from error
    return card.lstrip() if card.lstrip().startswith("---") else f"---\n{fields['front_matter']}---\n\n{card}"


def _needs(inputs: Sequence[str]) -> str:
    listed = ", ".join(text.escape(Path(name).name) for name in inputs)
    return f" That may ask for your own copy of {listed}, which the catalog does not carry." * bool(inputs)


def _fields(catalog: Catalog, release: Release, repo: Repo, rows: Sequence[Entry]) -> dict[str, Any]:
    entries = [entry for entry in rows if entry.status == "ok" and not entry.rejected]
    model, hub_id = next(model for model in catalog.models if model.name == repo.model), f"{release.owner}/{repo.name}"
    own = sorted((entry for entry in entries if entry.name in repo.files), key=lambda entry: -(entry.bytes or 0))
    is_gguf, is_mlx = own[0].format == GGUF, own[0].format == MLX
    front = repo.front_matter | {
        "quantized_by": release.owner,
        "tags": ["quantmill", own[0].format if is_gguf or is_mlx else repo.method],
    }
    needs_loader = any(made.needs_loader or made.layout == "sinq" for e in own if (made := e.quantization))
    if not (is_gguf or needs_loader):  # The Hub does not infer this from config.json.
        front["library_name"] = MLX if is_mlx else "transformers"
    if model.shape.towers or is_mlx:
        front["pipeline_tag"] = "image-text-to-text" if repo.projectors else "text-generation"
    source = text.escape(model.name)
    if model.commit:
        front |= {"base_model": model.source, "base_model_relation": "quantized"}
        source = f"[{text.escape(model.source)}](https://huggingface.co/{model.source}/tree/{model.commit})"
    if adapter := model.adapter:
        base, source = (source if model.commit else "its base model"), text.escape(model.name)
        front = {key: value for key, value in front.items() if not key.startswith("base_model")}
        if adapter.commit:
            front |= {"base_model": adapter.source, "base_model_relation": "quantized"}
            source = f"[{text.escape(adapter.source)}](https://huggingface.co/{adapter.source}/tree/{adapter.commit})"
        source = f"The adapter {source}, merged into {base}, whose terms apply too"
    terms = [text.escape(str(name)) for name in [front.get("license_name") or front.get("license")] if name]
    terms += [f"[{name}]({name})" for name in repo.licences]

    homes = {name: other for other in release.repos if other.model == repo.model for name in other.files}
    rivals = [entry for entry in entries if is_gguf and entry.format == GGUF and entry.name in homes]
    better = {entry.name: found for entry in own if (found := objections.better_file(entry, rivals))}
    corpora = texts.averaged(own)
    described = {entry.name: _describe(entry, repo, release.owner, corpora, better.get(entry.name)) for entry in own}
    best, reason = _recommend(own)
    instead = better.get(best.name)
    unsplit = [entry for entry in own if len(repo.files[entry.name]) == 1]
    tuned = [entry for entry in own if entry.tuning]
    leading = _recommend(tuned)[0] if tuned else None
    smallest = model.smallest_passing and objections.smallest_passing([e for e in entries if e.name in homes])
    passing = next((entry for entry in entries if entry.name == smallest), None)
    shown = [entry for entry in entries if entry.name in repo.files or entry.method == paths.REFERENCE_NAME]
    engine = best.engine if is_gguf else None
    return {
        "repo": repo,
        "id": hub_id,
        "model": model.name,
        "catalog": f"{release.owner}/{release.catalog}",
        "front_matter": yaml.safe_dump(front, allow_unicode=True),
        "source": source,
        "methods": list(dict.fromkeys(entry.method for entry in own)),
        "licence": f"The source's licence applies: {', '.join(terms)}." if terms else "The source names no licence.",
        "towers": " and ".join(model.shape.towers),
        "is_gguf": is_gguf,
        "is_mlx": is_mlx,
        "mlx_lm": own[0].mlx_lm,
        "runtime": next((server.title for server in SERVERS.values() if server.layout == fits.layout(own[0])), ""),
        "needs_loader": needs_loader,
        "serves": fits.layout(own[0]) == SERVERS[VLLM].layout
        and not any(flag.code == NO_VLLM for flag in own[0].flags),
        "in_vllm": text.escape(own[0].vllm.sentence()) if own[0].vllm else "",
        "files": list(described.values()),
        "recommended": described[best.name] | {"reason": reason},
        "instead": instead and _describe(instead, homes[instead.name], release.owner, corpora, None),
        "addresses": {name: shlex.join(server.address) for name, server in SERVERS.items()},
        "whole": described[_recommend(unsplit)[0].name] if unsplit else None,
        "has_shards": len(unsplit) < len(own),
        "choices": _choices(own, better, [found for found in catalog.recommendations if found.model == repo.model]),
        "comparison": leading and contrast.sentence(leading, rows),
        "evidence": leading and contrast.evidence(model, leading, rows),
        "comparisons": contrast.table(tuned, rows),
        "scored_on": _scored_on(own, corpora),
        "smallest_passing": passing and _describe(passing, homes[passing.name], release.owner, corpora, None),
        "folded": [entry.name for entry in own if entry.folded],
        "calibration": _calibration(model, own),
        "prompt_format": repo.prompt_format and _fenced(repo.prompt_format),
        "engine": engine
        and text.escape(
            engine.version + f" ({engine.commit[:12]})"
            if engine.commit and engine.commit not in engine.version
            else engine.version
        ),
        "selection": shlex.join(["--model", model.name, "--variant", best.name]),
        "needs": _needs(release.inputs),
        "tables": "\n\n".join(filter(None, markdown.measurements(model, shown))),
    }


def _describe(entry: Entry, repo: Repo, owner: str, corpora: Sequence[str], better: Entry | None) -> dict[str, Any]:
    own, found, hub_id = repo.files[entry.name], quality.score(entry, corpora), f"{owner}/{repo.name}"
    tag = hub_names.tag(entry.name, repo.files)
    notes = [f"{RECIPES[entry.type]} with its embedding and head at Q8_0"] if entry.type in RECIPES else []
    notes += ["no importance matrix"] * (entry.format == GGUF and not (entry.calibration or entry.imatrix))
    given = {"a given importance matrix": entry.imatrix, "given tensor types": entry.type_list}
    notes += [what for what, file in given.items() if file]
    if found and found.seen:
        notes.append("measured on text that its calibration saw")
    if better:
        notes.append(f"{text.escape(better.name)} is closer to the original at no greater size")
    return {
        "name": entry.name,
        "repository": hub_id,
        "label": text.escape(entry.name),
        "file": own[0],
        "urls": [f"https://huggingface.co/{hub_id}/resolve/main/{quote(name)}" for name in own],
        "pattern": re.sub(r"-00001-of-", "-*-of-", own[0]) if len(own) > 1 else own[0],
        "tag": tag or hub_names.long_tag(entry.name, repo.files),
        "ollama_tag": tag or own[0],
        "size": text.size(entry.bytes),
        "bpw": f"{entry.bpw or 0:.2f}",
        "kld": f"{found.kld:.3g}" if found else "",
        "interval": "{:.3g} to {:.3g}".format(*found.interval) if found and found.interval else "",
        "top1": f"{found.top1:.1%}" if found else "",
        "notes": ", ".join(notes),
    }


def _scored_on(own: Sequence[Entry], corpora: Sequence[str]) -> str:
    if not corpora:
        return ""
    mean = " KLD is their geometric mean." * (len(corpora) > 1)
    return text.escape(f"KLD and top-1 are from {texts.amount(own, corpora)} of {', '.join(corpora)}.{mean}")


def _by_machine(entries: Sequence[Entry]) -> dict[tuple[str, int], list[tuple[Entry, Fit]]]:
    """Return each row with its fit, by the name of the machine and the context."""
    found: dict[tuple[str, int], list[tuple[Entry, Fit]]] = {}
    for entry in entries:
        for fit in entry.fit:
            found.setdefault((fit_table.machine(fit), fit.context), []).append((entry, fit))
    return found


def _recommend(own: Sequence[Entry]) -> tuple[Entry, str]:
    """Choose the best file for the first of the catalog's machines that runs any, or else one of middle size."""
    for (machine, context), fitted in _by_machine(own).items():
        if chosen := fits.chosen(fitted):
            entry, fit = chosen[0]
            merit = "the best choice here" if unseen_corpora(own) else "a choice"
            offload = f" and `{fit.offload_flags}`" if fit.offload else ""
            return entry, f"{merit} for {text.escape(machine)}, with {context:,} tokens of context{offload}"
    ranked = [next(entry for entry in own if entry.name == name) for name in fits.ranking(own)]
    ranked = [entry for entry in ranked if not objections.better_file(entry, own)] or ranked
    size = median_low(entry.bytes or 0 for entry in ranked)
    return next(entry for entry in ranked if (entry.bytes or 0) == size), "the one of middle size"


def _calibration(model: ModelEntry, own: Sequence[Entry]) -> list[str]:
    """Describe each text that the files were calibrated on."""
    found = []
    for name in dict.fromkeys(entry.calibration for entry in own if entry.calibration in model.corpora):
        corpus = model.corpora[str(name)]
        tokens = corpus.tokens or corpus.samples * corpus.length
        found.append(text.escape(f"{tokens:,} tokens of {name} ({texts.sources(corpus)})"))
    return found


def _fenced(block: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", block))])
    return f"{fence}text\n{block}\n{fence}"


def _choices(own: Sequence[Entry], better: Mapping[str, Entry], recommendations: Sequence[Recommendation]) -> str:
    """Name the best of these files and their betters for each machine, or else the answer of the whole catalog."""
    own_names = {entry.name for entry in own}
    entries = list({entry.name: entry for entry in (*own, *better.values())}.values())
    rows, lacking = [["Hardware", "Context", "File", "Fit", "Decode t/s (~ estimated)", "Offload"]], set()
    for (machine, context), fitted in _by_machine(entries).items():
        chosen = fits.chosen(fitted)
        if not chosen:
            rows.append([machine, str(context), _NONE, "", "", ""])
            lacking.add((fitted[0][1].engine, machine, context))
        for entry, fit in chosen:
            trade = "or, faster" if fit.decode_tps > chosen[0][1].decode_tps else "or, closer"
            place = [machine, str(context)] if entry is chosen[0][0] else [trade, ""]
            name = entry.name if entry.name in own_names else f"{entry.name}, in another repository"
            rate = text.rate(fit.decode_tps, measured=fit.speed_source == "measured")
            rows.append([*place, name, fit.verdict, rate, fit.offload_flags])
    if len(rows) == 1:
        return ""
    has_offload = any(row[-1] for row in rows[1:])
    table = text.table(rows, (0, 2, 3, 5)) if has_offload else text.table([row[:-1] for row in rows], (0, 2, 3))
    answers = (one for found in recommendations for one in (found, *found.other_engines))
    others = [one for one in answers if (one.engine, fit_table.machine(one), one.context) in lacking]
    bullets = "\n".join(f"- {text.escape(fit_table.recommendation(one))}" for one in others)
    if not others:
        return table
    return f"{table}\n\nWhere none fits, these are the answers among all of the catalog's files:\n\n{bullets}"
