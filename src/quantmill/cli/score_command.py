"""`quantmill score` measures files that others made against their model, and compares them with each other."""

import argparse
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

from quantmill import paths
from quantmill.cli import draft as drafts
from quantmill.cli import fit_command, own_text, reports, run_command, score_report
from quantmill.cli.draft import DraftConfig
from quantmill.config.fields import hub_id
from quantmill.evaluate import comparison
from quantmill.plan import staleness
from quantmill.records.catalog import Catalog
from quantmill.resources import forecast

_SUFFIX = "scores"
_MOST_PAIRED = 4  # Of more files than this, each is compared only with the next larger one.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, fit_command.checked(hub_id)
    add(
        "files",
        type=source,
        nargs="+",
        metavar="FILE",
        help="a GGUF, or a safetensors or MLX folder, here or on the Hub",
    )
    add("--against", type=source, required=True, metavar="MODEL", help="the model that they were made from")
    drafts.add_flags(parser, _SUFFIX)


def score(arguments: argparse.Namespace) -> int:
    """Measure and compare the files of these flags, and return the exit status."""
    sources, own = list(dict.fromkeys(map(drafts.absolute, arguments.files))), own_text.source_of(arguments)
    with drafts.editing(arguments.against, arguments, _SUFFIX) as draft:
        if draft.is_new:
            draft.set("evaluate.speed", False)
            draft.set("evaluate.chat", False)
        if own:
            own_text.add_evaluation(draft, own, alone=draft.is_new)
        names = [draft.add_existing(*pair) for pair in zip(sources, _names(draft, sources), strict=True)]
        manifest = draft.plan()
        plan = reports.plan(forecast.forecast(manifest, staleness.assess(manifest).due, arguments.cores))
    print(plan + "\n", flush=True)
    if arguments.dry_run:
        return 0
    status = run_command.run([], ["--cores", str(arguments.cores)], verbose=arguments.verbose).status
    draft.take_back_refused(manifest)
    if drafts.has_catalog(manifest):
        print("\n" + summary(Catalog.load(Path(paths.CATALOG_JSON)), draft.model, names), flush=True)
    return status


def _names(draft: DraftConfig, sources: Sequence[str]) -> list[str]:
    """Name each file after itself. Makers name their files alike, so those of one name also get their owner's."""
    entries = ({"method": "existing", "source": source, "model": draft.model, "name": "{type}"} for source in sources)
    stems = [draft.name_of(entry) for entry in entries]
    counts, names = Counter([*stems, *draft.variants()]), []
    for source, stem in zip(sources, stems, strict=True):
        path = PurePath(source)
        owner = "".join(filter(str.isalnum, path.parent.name if path.is_absolute() else path.parts[0]))[:20]
        names.append(f"{owner}-{stem}" if counts[stem] > 1 and owner else stem)
    return names


def summary(catalog: Catalog, model: str, names: Sequence[str]) -> str:
    """Describe the rows with these names, from the smallest file to the largest."""
    rows = [row for row in catalog.variants if row.model == model and row.name in names]
    failures = [f"{row.name} was not measured: {row.error or 'run it again'}" for row in rows if row.status != "ok"]
    shown = sorted((row for row in rows if row.status == "ok"), key=lambda row: row.bytes or 0)
    blocks = [*score_report.overview(shown), score_report.by_text(shown)] if shown else []
    pairs = itertools.combinations(shown, 2) if len(shown) <= _MOST_PAIRED else itertools.pairwise(shown)
    for smaller, larger in pairs:
        if found := comparison.between(smaller, larger):
            blocks.append(comparison.sentence(smaller.name, found))
    return "\n\n".join(filter(None, [score_report.catalog_line(), *blocks, "\n".join(failures)]))
