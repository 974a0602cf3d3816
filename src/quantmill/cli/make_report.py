"""This module writes the end of `quantmill make`: how the files measured, and the command that serves each."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantmill.catalog import collect, fits
from quantmill.cli import score_report, targets
from quantmill.cli.targets import USUAL_CONTEXT, Made, MakeTarget
from quantmill.config import hardware
from quantmill.config.methods import GGUF, MLX
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import FitTarget
from quantmill.errors import QuantmillError
from quantmill.evaluate import comparison
from quantmill.fit import advice
from quantmill.fit.advice import Offer
from quantmill.fit.servers import LLAMA_CPP, MLX_LM, SERVERS
from quantmill.fit.setup import Setup
from quantmill.records.catalog import Against, Catalog, Entry
from quantmill.records.jobs import Link, Manifest, Spec
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import provision

_SERVER = "llama-server"
_LATER_STEPS = ("speed", "chat")


class EarlyAnswer:
    """This watches a run, to name the file as soon as it is scored. Speed and chat are measured after that."""

    def __init__(self, manifest: Manifest, due: Sequence[Spec], model: str, made: Sequence[Made]) -> None:
        self._manifest, self._model, self._made = manifest, model, made
        names = {name for each in made for name in each.names}
        rows = [row for row in manifest.rows if row.model == model and row.name in names]
        needed = {link.fingerprint for row in rows for link in row.links() if link.step not in _LATER_STEPS}
        awaited = [spec.link for spec in due if spec.link.fingerprint in needed or spec.step in ("overlap", "outline")]
        self._awaited = [(link, _written(link)) for link in awaited]  # A due job may have a record from before.
        self._is_wanted = any(spec.step in _LATER_STEPS for spec in due)
        self.is_given = False

    def poll(self) -> str:
        """Return the answer once, when it is ready, and otherwise nothing."""
        while self._awaited and _written(self._awaited[-1][0]) not in (None, self._awaited[-1][1]):
            self._awaited.pop()
        if self._awaited or not self._is_wanted:
            return ""
        self._is_wanted = False
        try:
            catalog = collect.collect(self._manifest)
            rows = [row.model_copy(update={"status": "ok"}) if _is_scored(row) else row for row in catalog.variants]
            answer = _answer(self._manifest, catalog.model_copy(update={"variants": rows}), self._model, self._made)
        except (QuantmillError, OSError):  # The run goes on, and the report at its end meets the same error.
            return ""
        self.is_given = True
        return f"\n{answer}\n\nYou can use it now. Its speed and its chat are checked next, which Ctrl-C skips.\n"


def _written(job: Link) -> int | None:
    try:
        return Path(job.record).stat().st_mtime_ns
    except OSError:
        return None


def _is_scored(row: Entry) -> bool:
    return row.status == "missing" and row.path is not None and bool(row.divergence)


def summary(manifest: Manifest, catalog: Catalog, model: str, made: Sequence[Made], *, compare: bool = True) -> str:
    """Describe each target's rows, and name its file. Without `compare`, leave out what an early answer has said."""
    answer = _answer(manifest, catalog, model, made, compare=compare)
    return "\n\n".join(filter(None, [score_report.catalog_line(), answer]))


def _answer(manifest: Manifest, catalog: Catalog, model: str, made: Sequence[Made], *, compare: bool = True) -> str:
    rows = {row.name: row for row in catalog.variants if row.model == model and row.status == "ok"}
    shown = [rows[name] for name in dict.fromkeys(name for _, names in made for name in names) if name in rows]
    if not shown:
        return ""
    offer, blocks = fits.offers(manifest, catalog).get(model), score_report.overview(shown)
    for target, names in made:
        own = [rows[name] for name in names if name in rows]
        if compare and own:
            blocks += _comparison(own[::-1], is_contest=target.key == "beat")
            blocks += _calibrations(manifest, own[-1], rows)
        meeting = [row for row in own if _meets(manifest, offer, row, target)]
        # A file that chats well goes before a closer one.
        sound = [row for row in meeting if not (row.chat and row.chat.is_broken)]
        if ranked := fits.ranking(sound) or fits.ranking(meeting):
            blocks.append(_hand_over(manifest, offer, rows[ranked[0]], target))
        else:
            blocks.append(f"There is no file for {target}, as each one failed, is rejected or is too large.")
    return "\n\n".join(filter(None, blocks))


def _meets(manifest: Manifest, offer: Offer | None, row: Entry, target: MakeTarget) -> bool:
    """Say whether a file is small enough. A stock file may be there only to be compared with."""
    if target.key == "size":
        return (row.bytes or 0) <= parse_bytes(target.value)
    if row.method == "tuned":
        return True
    if target.fit:
        setup = _setup(manifest, target.fit)
        return offer is not None and targets.runs(offer.anatomy, offer.candidates[row.name].sizes, setup)
    return target.key != "bpw" or (row.bpw or 0) <= target.value


def _setup(manifest: Manifest, fit: FitTarget) -> Setup:
    return Setup.of(fit, hardware.resolve(fit.gpu, hardware.table(manifest.devices)))


def _path(row: Entry) -> str:
    return str(Path(row.path or "").absolute())


def _comparison(rows: Sequence[Entry], *, is_contest: bool = False) -> list[str]:
    """Give a file's KLD on each text, and set it against the second row if there is one."""
    table = score_report.by_text(rows)
    if len(rows) < 2 or not table:
        return [table]
    if not comparison.unseen_corpora(rows):
        return [table, "The files were measured only on text that calibration saw, so they are not compared."]
    found = comparison.between(rows[0], rows[1])
    if not found:
        return [table]
    return [table, comparison.sentence(rows[0].name, found) + (_winner(rows[0], found) if is_contest else "")]


def _winner(ours: Entry, found: Against) -> str:
    if found.trade_off:  # The comparison has said that neither wins.
        return ""
    return {"better": f" {ours.name} wins.", "same": " Neither wins.", "worse": f" {found.name} wins."}[found.verdict]


def _calibrations(manifest: Manifest, row: Entry, rows: dict[str, Entry]) -> list[str]:
    """Show what the user's own text gains and costs, against a file that differs only in its calibration."""
    variants = {each.name: each.variant for each in manifest.rows if each.model == row.model and each.variant}
    recipes = {name: each.model_dump(exclude={"name", "entry", "calibration"}) for name, each in variants.items()}
    twins = [rows[name] for name in recipes if name in rows and recipes[name] == recipes[row.name]]
    general = manifest.parsed_config().calibration
    plain = next((twin for twin in twins if twin.calibration == general), None)
    own = [twin for twin in twins if twin.calibration not in (general, None) and row in (twin, plain)]
    if not plain:
        hint = "To see what your text gains and what it costs elsewhere, run this command again without --data."
        return [hint] if own else []
    blocks = []
    for twin in own:
        blocks += [f"This is what calibrating on {twin.calibration} changes:", *_comparison([twin, plain])]
    return blocks


def _hand_over(manifest: Manifest, offer: Offer | None, row: Entry, target: MakeTarget) -> str:
    if row.format not in (GGUF, MLX):
        return f"The file is {_path(row)}"
    server, note = _server(manifest) if row.format == GGUF else (Path("mlx_lm.server"), "")
    command = shlex.join([str(server), *_server_flags(manifest, offer, row, target)])
    return "\n".join(filter(None, [note, f"The file is {_path(row)}", "Serve it with:", f"  {command}"]))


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
        engine = MLX_LM if row.format == MLX else LLAMA_CPP
        setup = replace(_setup(manifest, target.fit), engine=engine)
        words = shlex.split(advice.assess(offer.anatomy, offer.files[engine][row.name], setup).command)
        own = {row.path, *(each.path for each in row.projectors)}
        return [str(Path(word).absolute()) if word in own else word for word in words[1:]]
    if row.format == MLX:
        return ["--model", _path(row), *SERVERS[MLX_LM].address]
    context = min(USUAL_CONTEXT, (offer and offer.anatomy.native_context) or USUAL_CONTEXT)
    eyes = ["--mmproj", str(Path(row.projectors[0].path).absolute())] if row.projectors else []
    return ["-m", _path(row), *eyes, "-c", str(context), *SERVERS[LLAMA_CPP].address]
