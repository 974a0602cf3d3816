"""This module writes the end of `quantmill make`: how the files measured, and the command that serves each."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from quantmill import paths, text
from quantmill.catalog import fits, objections
from quantmill.cli.targets import USUAL_CONTEXT, MakeTarget
from quantmill.config import hardware
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import FitTarget
from quantmill.evaluate.against_stock import unseen_corpora
from quantmill.fit import advice, memory
from quantmill.fit.advice import Offer
from quantmill.fit.servers import LLAMA_CPP, SERVERS
from quantmill.fit.setup import Setup
from quantmill.records.catalog import Catalog, Entry
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import provision

_SERVER = "llama-server"


def summary(manifest: Manifest, model: str, made: Sequence[tuple[MakeTarget, list[str]]]) -> str:
    """Describe the rows with these names. Each target has a stock row, and perhaps a tuned one after it."""
    catalog = Catalog.load(Path(paths.CATALOG_JSON))
    rows = {row.name: row for row in catalog.variants if row.model == model and row.status == "ok"}
    shown = [rows[name] for name in dict.fromkeys(name for _, names in made for name in names) if name in rows]
    site = f"The whole catalog is in {Path(paths.CATALOG_SITE).absolute()}"
    if not shown:
        return site
    server, note = _server(manifest)
    offer = fits.offers(manifest, catalog).get(model)
    notes = [f"{row.name}: {flag.message}" for row in shown for flag in row.flags]
    blocks = [_table(shown), "\n".join(["KLD is the divergence from the unquantized model; lower is better.", *notes])]
    for target, names in made:
        own = [rows[name] for name in names if name in rows]
        lines = _comparison(own[1], own[0]) if len(own) > 1 else []
        meeting = [row for row in own if _meets(manifest, offer, row, target)]
        if ranked := fits.ranking(meeting):
            best = rows[ranked[0]]
            command = shlex.join([str(server), *_server_flags(manifest, offer, best, target)])
            lines += [f"The file is {_path(best)}", "Serve it with:", f"  {command}"]
        else:
            lines.append(f"There is no file for {target}, as each one failed, is rejected or is too large.")
        blocks.append("\n".join(lines))
    return "\n\n".join(filter(None, [site, *blocks[:2], note, *blocks[2:]]))


def _meets(manifest: Manifest, offer: Offer | None, row: Entry, target: MakeTarget) -> bool:
    """Say whether a file is small enough. A stock file may be there only to be compared with."""
    if target.key == "size":
        return (row.bytes or 0) <= parse_bytes(target.value)
    if not target.fit or row.tuning:
        return True
    if not offer:
        return False
    return memory.fits(offer.anatomy, offer.candidates[row.name].sizes, _setup(manifest, target.fit))


def _setup(manifest: Manifest, fit: FitTarget) -> Setup:
    return Setup.of(fit, hardware.resolve(fit.gpu, hardware.table(manifest.devices)))


def _path(row: Entry) -> str:
    return str(Path(row.path or "").absolute())


def _table(rows: Sequence[Entry]) -> str:
    cells = [["Variant", "Size", "bpw", "KLD", "Same top token", "Decode t/s"]]
    for row in rows:
        scores, speeds = list(row.divergence.values()), row.headline_speeds()
        klds = ", ".join(text.with_error(found.kld, found.kld_stderr) for found in scores)
        tops = ", ".join(f"{found.top1:.1%}" for found in scores)
        decode = text.rate(speeds[0].decode_tps, measured=True) if speeds else ""
        cells.append([row.name, text.size(row.bytes), f"{row.bpw:.2f}", klds, tops, decode])
    return text.table(cells)


def _comparison(tuned: Entry, stock: Entry) -> list[str]:
    corpora = unseen_corpora([tuned, stock])
    if not corpora:
        return (
            ["The files were measured only on text that calibration saw, so they are not compared."]
            if tuned.divergence
            else []
        )
    ours, theirs = objections.mean_kld(tuned, corpora), objections.mean_kld(stock, corpora)
    if not theirs:
        return []
    return [
        f"{tuned.name} has a KLD of {ours:.3g}, which is {ours / theirs:.2f} of the stock "
        f"{stock.name}'s {theirs:.3g}, at {(tuned.bytes or 0) / (stock.bytes or 1):.2f} of its size."
    ]


def _server(manifest: Manifest) -> tuple[Path, str]:
    """Return a llama-server that exists, with a note unless it belongs to the engine that measured the files."""
    own = provision.provide(manifest.jobs[0].link.load(EngineResult).request, 1)[0].tools / _SERVER
    if own.exists():
        return own, ""
    found = shutil.which(_SERVER)
    other = Path(found) if found else provision.provide(provision.default_request(), 1)[0].tools / _SERVER
    which = "the one on PATH" if found else "the packaged one, which is older and slower"
    return other, f"This llama.cpp was built without {_SERVER}, so the command names {which}."


def _server_flags(manifest: Manifest, offer: Offer | None, row: Entry, target: MakeTarget) -> list[str]:
    """Return the flags that the fit to a GPU assumed, or else just the file and a modest context."""
    if target.fit and offer:
        setup = _setup(manifest, target.fit)
        words = shlex.split(advice.assess(offer.anatomy, offer.candidates[row.name], setup).command)
        own = {row.path, *(each.path for each in row.projectors)}
        return [str(Path(word).absolute()) if word in own else word for word in words[1:]]
    context = min(USUAL_CONTEXT, (offer and offer.anatomy.native_context) or USUAL_CONTEXT)
    eyes = ["--mmproj", str(Path(row.projectors[0].path).absolute())] if row.projectors else []
    return ["-m", _path(row), *eyes, "-c", str(context), *SERVERS[LLAMA_CPP].address]
