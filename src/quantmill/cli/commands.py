"""This module reads the command line of `quantmill`, and calls the command that it names."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from quantmill import paths
from quantmill.cli import (
    fetch_command,
    fit_command,
    make_command,
    projects,
    prune_command,
    reports,
    reproduce_command,
    run_command,
    score_command,
)
from quantmill.config import config_file, hardware
from quantmill.config.fields import hub_id
from quantmill.config.sizes import parse_gib
from quantmill.corpus import preview
from quantmill.errors import QuantmillError
from quantmill.plan import changes, kept_models, staleness
from quantmill.records import lock
from quantmill.release import audience, config_subset, hub_sync
from quantmill.resources import forecast, timeline
from quantmill.system import devices, disks, locks
from quantmill.workflow import lifecycle


def run(named: list[str], flags: list[str], *, verbose: bool) -> None:
    outcome = run_command.run(named, flags, verbose=verbose)
    if outcome.has_catalog:
        lifecycle.show_catalog()
    sys.exit(outcome.status)


def pin(named: list[str], *, update: bool, move: Sequence[str] = ()) -> None:
    configfiles = lifecycle.configfiles(named)
    path = paths.lock_for(configfiles[-1])
    before = _commits(lock.read(path))
    manifest = lifecycle.make_plan(configfiles, update=update, move=move)
    for key, commit in _commits(lock.read(path)).items():
        print(f"{key}: {commit}" + (f" (was {before[key]})" if before.get(key, commit) != commit else ""))
    print(f"The pins are in {path}", *kept_models.notes(manifest), sep="\n")
    if update or move:
        due = (spec.link for spec in staleness.assess(manifest).due)
        print(reports.rebuilds([job for job in due if Path(job.record).exists()]))


def prune(named: list[str], *, confirmed: bool) -> None:
    manifest = lifecycle.make_plan(lifecycle.configfiles(named))
    locks.claim_directory()
    prune_command.prune(manifest, confirmed=confirmed)


def publish(named: list[str], *, confirmed: bool, take_over: bool = False) -> None:
    manifest = lifecycle.make_plan(lifecycle.configfiles(named))
    locks.claim_directory()
    hub_sync.publish(manifest, confirmed=confirmed, take_over=take_over)


def reproduce(arguments: argparse.Namespace, flags: list[str]) -> None:
    if arguments.render:
        reproduce_command.render(arguments.catalog)
        return
    part = config_subset.Subset(arguments.model, arguments.variant, not arguments.no_measure)
    if not reproduce_command.rebuild(
        arguments.catalog, arguments.input, flags, part, trusted=arguments.trust, verbose=arguments.verbose
    ):
        sys.exit(1)


def plan(named: list[str], cores: int, *, as_json: bool = False, gpu: str = "", ram_gib: float | None = None) -> None:
    if gpu and not ram_gib:
        raise QuantmillError("--gpu describes another machine, so its memory is needed too; add it, as in --ram 64GB")
    configs = lifecycle.configfiles(named)
    gpus = hardware.resolve(gpu, hardware.table(config_file.load(configs).devices)) if gpu else ()
    other = timeline.Named(gpus, ram_gib) if ram_gib else None
    manifest = lifecycle.make_plan(configs, planning=True, machine=other.machine() if other else None)
    assessment = staleness.assess(manifest)
    found = forecast.forecast(manifest, assessment.due, cores, named=other)
    found.warnings += assessment.warnings() + kept_models.notes(manifest)
    outdated, notice = changes.outdated(manifest, assessment.due), audience.notice(manifest)
    if as_json:
        print(reports.plan_json(found, assessment.due, outdated, notice))
    else:
        tables = preview.describe(manifest.jobs) + reports.plan(found)
        blocks = [tables, "\n".join(changes.describe(outdated)), *assessment.replacements(), "\n".join(notice)]
        print("\n\n".join(filter(None, blocks)))
    if names := [f"{file.name} of {file.model}" for file in found.files if file.too_small]:
        raise QuantmillError(f"{', '.join(names)} cannot be made; ask for at least the smallest size, or a larger card")
    if found.over_budget:
        raise QuantmillError(found.over_budget)


def _commits(pins: lock.Lock) -> dict[str, str]:
    models = {key: model.commit for key, model in pins.models.items() if model.commit}
    return models | pins.datasets | pins.engines


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="quantmill", description="Make a measured catalog of quantized models.")
    parser.add_argument("--version", action="version", version=f"quantmill {version('quantmill')}")
    commands = parser.add_subparsers(dest="command", required=True)
    maker = commands.add_parser("make", help="make a measured, quantized file of one model", allow_abbrev=False)
    make_command.add_flags(maker)
    scorer = commands.add_parser("score", help="measure and compare files that others made", allow_abbrev=False)
    score_command.add_flags(scorer)
    starter = commands.add_parser("init", help="write a commented config, a Snakefile and profiles")
    starter.add_argument("folder", nargs="?", default=Path(), type=Path, metavar="DIR")
    projects.add_engine_flag(starter)
    runner = commands.add_parser("run", help="run the workflow; other flags go to Snakemake", allow_abbrev=False)
    fetcher = commands.add_parser(
        "fetch", help="download all that the config needs; other flags go to Snakemake", allow_abbrev=False
    )
    locker = commands.add_parser("lock", help="check the config and pin its models, datasets and engine")
    locker.add_argument("--update", action="store_true", help="move every pin to what its name means now")
    locker.add_argument(
        "--move", action="extend", nargs="+", default=[], metavar="MODEL", help="move a model to the config's engine"
    )
    planner = commands.add_parser("plan", help="show what a run would make and take, without fetching weights")
    planner.add_argument("--cores", type=fit_command.at_least(1), default=devices.cores(), help="default: all")
    planner.add_argument("--json", action="store_true", help="print the plan as JSON")
    planner.add_argument("--gpu", action="append", default=[], help='of another machine, such as "8x H100 SXM"')
    planner.add_argument(
        "--ram", type=fit_command.checked(parse_gib), metavar="SIZE", help="of another machine, such as 64GB"
    )
    fit_command.add_flags(
        fitter := commands.add_parser("fit", help="say whether a model fits some hardware, and how fast it runs")
    )
    pruner = commands.add_parser("prune", help="show the intermediates and leftovers that can be deleted")
    pruner.add_argument("--yes", action="store_true", help="delete them")
    publisher = commands.add_parser("publish", help="show what the release would change on the Hub")
    publisher.add_argument("--yes", action="store_true", help="upload it")
    publisher.add_argument("--take-over", action="store_true", help="allow it to replace another project's release")
    again = commands.add_parser(
        "reproduce", help="make a published catalog again here; other flags go to Snakemake", allow_abbrev=False
    )
    again.add_argument("catalog", type=hub_id, metavar="CATALOG", help="its folder, or its Hub id or id@revision")
    again.add_argument("--input", action="append", default=[], metavar="NAME=PATH", help="your copy of a local input")
    again.add_argument("--trust", action="store_true", help="allow the models' and engines' code that it names to run")
    again.add_argument("--render", action="store_true", help="only write the site and the cards, from its records")
    for flag, what in (("--model", "model"), ("--variant", "variant")):
        again.add_argument(flag, action="append", default=[], metavar="NAME", help=f"make only this {what}")
    again.add_argument("--no-measure", action="store_true", help="make the files, and compare only their bytes")
    for command in (maker, scorer, runner, fetcher, again):
        command.add_argument("--verbose", action="store_true", help="show Snakemake's listing of the jobs")
    for command in (runner, planner, publisher):
        command.add_argument(
            "--verify", action="store_true", help="first hash every result, even if it looks unchanged"
        )
    for command in (runner, fetcher, locker, planner, fitter, pruner, publisher):
        command.add_argument(
            "--configfile",
            "--configfiles",
            action="extend",
            nargs="+",
            default=[],
            metavar="FILE",
            help=f"default: {paths.DEFAULT_CONFIG}",
        )
    return parser


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="replace")
    parser = _parser()
    arguments, flags = parser.parse_known_args()
    if flags and arguments.command not in ("run", "fetch", "reproduce"):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    try:
        if getattr(arguments, "verify", False):
            staleness.verify(lifecycle.make_plan(lifecycle.configfiles(arguments.configfile)))
        if arguments.command == "make":
            sys.exit(make_command.make(arguments))
        elif arguments.command == "score":
            sys.exit(score_command.score(arguments))
        elif arguments.command == "fetch":
            sys.exit(fetch_command.fetch(arguments.configfile, flags, verbose=arguments.verbose))
        elif arguments.command == "init":
            projects.init(arguments.folder, arguments.engine)
        elif arguments.command == "lock":
            pin(arguments.configfile, update=arguments.update, move=arguments.move)
        elif arguments.command == "plan":
            machine = {"gpu": " + ".join(arguments.gpu), "ram_gib": arguments.ram}
            plan(arguments.configfile, arguments.cores, as_json=arguments.json, **machine)
        elif arguments.command == "prune":
            prune(arguments.configfile, confirmed=arguments.yes)
        elif arguments.command == "publish":
            publish(arguments.configfile, confirmed=arguments.yes, take_over=arguments.take_over)
        elif arguments.command == "reproduce":
            reproduce(arguments, flags)
        elif arguments.command == "fit":
            fit_command.run(arguments)
        else:
            run(arguments.configfile, flags, verbose=arguments.verbose)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has what it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (QuantmillError, OSError) as error:
        sys.exit(f"error: {disks.explain_full(error) or error}")
    except KeyboardInterrupt:
        sys.exit(130)
