"""What the Snakefile calls: loading the plan, a step's command, and the start and end of a run."""

import os
import shlex
import sys
from base64 import urlsafe_b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from quantmill import exclusion, files, forecast, paths, pinning
from quantmill.catalog import writing
from quantmill.config import reading
from quantmill.errors import QuantmillError
from quantmill.plan import Plan

# `quantmill run` names its config here, because Snakemake's own reader answers a bad file with a traceback.
CONFIG_VARIABLE = "_QUANTMILL_CONFIGFILES"

PYTHON = shlex.quote(sys.executable)


def configfiles(named: Sequence[str | Path], overrides: Mapping[str, Any] | None = None) -> list[Path]:
    """The default config is used only when none is named, so that it never leaks into another."""
    if named:
        return [Path(name).expanduser() for name in named]
    if Path(paths.DEFAULT_CONFIG).exists():
        return [Path(paths.DEFAULT_CONFIG)]
    if overrides:
        return []
    raise QuantmillError(f"there is no {paths.DEFAULT_CONFIG} here; run `quantmill init`, or pass --configfile")


def make_plan(configs: Sequence[Path], overrides: Mapping[str, Any] | None = None, *, update: bool = False) -> Plan:
    config = reading.load(configs, overrides)
    lock_path = paths.lock_for(configs[-1] if configs else Path(paths.DEFAULT_CONFIG))
    return Plan(config, pinning.resolve(config, lock_path, update=update))


def load_plan(workflow: Any) -> Plan:
    """The plan for a Snakemake workflow. Bad input ends the run with one message."""
    settings = workflow.config_settings
    named = settings.configfiles or [name for name in os.environ.get(CONFIG_VARIABLE, "").split("\n") if name]
    try:
        plan = make_plan(configfiles(named, settings.config), settings.config)
        if workflow.is_main_process and not workflow.output_settings.dryrun:
            exclusion.claim_directory()
            _drop_untracked_stale_records(plan)
    except (QuantmillError, OSError) as error:
        _refuse(error)
    return plan


def step(name: str) -> str:
    """The interpreter is filled in when a job runs, so that a new environment does not count as new code."""
    return f"{{PYTHON}} -P -m quantmill.steps.{name} --threads {{threads}} {{params.spec:q}}"


def start(plan: Plan, workflow: Any) -> None:
    """A run that cannot fit on the disk ends here."""
    manifest, due = plan.manifest(), {str(path) for job in workflow.dag.needrun_jobs() for path in job.output}
    try:
        forecast.check_disk(manifest, [spec for spec in manifest.jobs if spec.link.record in due])
        files.sweep(Path(paths.MANIFEST))
        manifest.save()
    except (QuantmillError, OSError) as error:
        workflow.persistence.unlock()
        _refuse(error)


def _refuse(error: Exception) -> NoReturn:
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(1)  # Snakemake would add a traceback to any exception, SystemExit included


def finish() -> None:
    if Path(paths.CATALOG_TABLE).exists():
        table = Path(paths.CATALOG_TABLE).read_text(encoding="utf-8")
        print("\n" + table.encode(sys.stdout.encoding, errors="replace").decode(sys.stdout.encoding))
        print(f"The catalog is in {Path(paths.CATALOG_TABLE).parent.absolute()}; open index.html there", flush=True)


def finish_failed(plan: Plan) -> None:
    """Write the catalog of what there is. Without its record, the next run writes it again."""
    try:
        Path(plan.catalog.record).unlink(missing_ok=True)
        writing.write(plan.manifest())
    except (QuantmillError, OSError) as error:
        print(f"error: cannot write the catalog: {error}", file=sys.stderr)
    else:
        finish()


def _drop_untracked_stale_records(plan: Plan) -> None:
    """Snakemake notices changed params only through .snakemake, which is lost when results are copied or cleaned."""
    for link in plan.links():
        record = Path(link.record)
        tracked = os.path.exists(f".snakemake/metadata/{urlsafe_b64encode(link.record.encode()).decode()}")  # noqa: PTH110
        if not tracked and record.exists() and not link.is_done():
            record.unlink()
