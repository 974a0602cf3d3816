"""`quantmill make` writes or extends an ordinary project, and runs its workflow."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from quantmill import paths
from quantmill.cli import draft as drafts
from quantmill.cli import fit_command, make_report, own_text, reports, run_command, targets
from quantmill.cli.display import Display
from quantmill.cli.draft import DraftConfig
from quantmill.cli.targets import Made, MakeTarget
from quantmill.config import matrix
from quantmill.config.fields import hub_id
from quantmill.config.gguf_types import with_recipes
from quantmill.config.methods import GGUF, MLX
from quantmill.config.sizes import parse_bytes, parse_gib, parse_tokens
from quantmill.corpus import preview
from quantmill.errors import QuantmillError, suggestion
from quantmill.jobs.sizes import SizedModel, Sizer
from quantmill.plan import staleness
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest, Spec
from quantmill.release import audience
from quantmill.resources import forecast
from quantmill.resources.workloads import Workloads
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import devices
from quantmill.text import size

_SUFFIX = "quantized"
_CPU_CALIBRATION = {"samples": 32}
_CPU_SPEED = {"prompt": 128, "generate": 32, "repetitions": 3}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, checked = parser.add_argument, fit_command.checked
    several = partial(add, action="extend", nargs="+", default=[])
    add("model", type=checked(hub_id), metavar="MODEL", help="a Hub id or URL, a folder or a GGUF")
    usual = f"default: {targets.USUAL_TYPE}, or {targets.USUAL_MLX_BPW}bpw for MLX"
    several("--quant", metavar="TYPE", help=f"match the size of this stock type, or have these bits; {usual}")
    several("--size", type=checked(_as_written(parse_bytes)), help="be at most this large, such as 12GB")
    several("--kld", type=checked(targets.parse_kld), help="be the smallest file within this KLD, such as 0.05")
    several("--beat", type=checked(hub_id), metavar="FILE", help="be no larger than this file, and compare the two")
    add("--gpu", action="append", default=[], help='be the best file that fits this, such as "RTX 4090" or "2x 3090"')
    add("--ram", type=checked(_as_written(parse_gib)), metavar="SIZE", help="for --gpu: the RAM that may hold experts")
    add("--context", type=checked(parse_tokens), metavar="TOKENS", help="for --gpu; default: 8192")
    add("--format", type=str.lower, choices=[GGUF, MLX], default=GGUF, help=f"default: {GGUF}")
    add("--effort", type=str.lower, choices=["normal", "high"], help="high also trains the file, which takes longer")
    add("--tokens", type=checked(_as_written(parse_tokens)), help="the text that a high effort trains on, such as 2M")
    add("--stock", action="store_true", help="make only llama.cpp's own file, which is quicker, and no tuned one")
    drafts.add_flags(parser, _SUFFIX)


def _as_written(parse: Callable[[str], float]) -> Callable[[str], str]:
    """Return a check that leaves a flag's value as it was typed, for the config."""

    def check(word: str) -> str:
        parse(word)
        return word.strip()

    return check


def make(arguments: argparse.Namespace) -> int:
    """Make and measure the files for these flags, and return the exit status."""
    wanted, style, own = targets.asked(arguments), targets.style(arguments), own_text.source_of(arguments)
    has_gpu = bool(devices.visible_gpus())
    with drafts.editing(arguments.model, arguments, _SUFFIX) as draft:
        if draft.is_new:
            _start(draft, wanted, has_gpu=has_gpu)
        if own:
            style["calibration"] = own_text.add_calibration(draft, own, {} if has_gpu else _CPU_CALIBRATION)
        _check_types(draft, wanted)
        model = _sized(draft) if arguments.format == GGUF and any(target.needs_sizes for target in wanted) else None
        made = [targets.add(draft, target, style, model, stock_only=arguments.stock) for target in wanted]
        manifest = draft.plan()
        due = staleness.assess(manifest).due
        sources = preview.describe(job for job in due if job.key.get("corpus") == style.get("calibration"))
        plan = _forecast(manifest, due, arguments.cores, draft.model, made)
    print(f"{sources}{plan}\n", flush=True)
    if arguments.dry_run:
        for line in audience.notice(manifest):
            print(line)
        return 0
    early = make_report.EarlyAnswer(manifest, due, draft.model, made)
    display = Display(Console(stderr=True), early.poll)
    status = run_command.run([], ["--cores", str(arguments.cores)], verbose=arguments.verbose, display=display).status
    draft.take_back_refused(manifest)
    if drafts.has_catalog(manifest):
        catalog = Catalog.load(Path(paths.CATALOG_JSON))
        print("\n" + make_report.summary(manifest, catalog, draft.model, made, compare=not early.is_given), flush=True)
    return status


def _start(draft: DraftConfig, wanted: Sequence[MakeTarget], *, has_gpu: bool) -> None:
    """Give a new project the settings with which it measures no more than the answer needs."""
    for fit in filter(None, (target.fit for target in wanted)):
        draft.set("catalog", {"gpus": [fit.gpu], "contexts": [fit.context]} | ({"ram": fit.ram} if fit.ram else {}))
    draft.set("evaluate.run_reference", False)
    if not has_gpu:
        draft.set("evaluate.speed", _CPU_SPEED)
        draft.text += "\n# There was no GPU, so this is shorter than builtin-calibration.\ncalibration: calibration\n"
        draft.set("corpora.calibration", {"sources": [{"builtin": "mix"}], **_CPU_CALIBRATION})


def _check_types(draft: DraftConfig, wanted: Sequence[MakeTarget]) -> None:
    """Refuse an unknown type under the name of its flag. The engine is asked only about those that are unusual."""
    usual = with_recipes(matrix.PINNED_TYPES)
    for kind in (target.value for target in wanted if target.key == "match" and target.value not in usual):
        types = with_recipes(Engine(provision.for_sizing(draft.plan().engine), 1).types())
        if kind not in types:
            raise QuantmillError(f'--quant: "{kind}" is not a GGUF type; {suggestion(kind, types)}')


def _sized(draft: DraftConfig) -> SizedModel:
    """Return the model with the sizes of all its usual stock files."""
    manifest = draft.plan(draft.config({"method": "stock", "type": targets.LADDER}))
    return Workloads(manifest, Sizer(manifest.engine)).model(draft.model)


def _forecast(manifest: Manifest, due: Sequence[Spec], cores: int, model: str, made: Sequence[Made]) -> str:
    """Return the plan's sizes, disk and time as text, and refuse a target that leaves too little room."""
    found = forecast.forecast(manifest, due, cores)
    own = {file.name: file for file in found.files if file.model == model}
    for target, names in made:
        if target.key != "match" and (file := own[names[-1]]).too_small:
            smallest = size(file.smallest_bytes)
            raise QuantmillError(
                f"{target} is too small: the smallest file of {model} has about {smallest}; allow more"
            )
    return reports.plan(found)
