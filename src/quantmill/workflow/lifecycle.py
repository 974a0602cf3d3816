"""The Snakefile loads its plan here, which also arranges what happens at the start and the end of a run."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from quantmill import SNAKEFILE, files, paths, text
from quantmill.catalog import exports
from quantmill.config import config_file
from quantmill.config.models import Config
from quantmill.errors import QuantmillError
from quantmill.jobs import gpu_check, progress
from quantmill.plan import changes, choices, kept_models, resolver, staleness
from quantmill.plan.graph import Plan
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.lock import EngineRequest
from quantmill.records.steps import job_kinds
from quantmill.release import audience, claims, transfer
from quantmill.resources import forecast
from quantmill.resources.budget import Budget
from quantmill.resources.requests import Cluster, uses_gpu
from quantmill.resources.workloads import Workloads
from quantmill.runtimes.llamacpp import provision
from quantmill.system import devices, locks, slurm
from quantmill.system.machine import Machine
from quantmill.workflow import deployment, events, migration
from quantmill.workflow.disk_stages import Pacer
from quantmill.workflow.rules import Rules, is_download
from quantmill.workflow.snakemake_api import Snakemake, refuse

# `quantmill run` names its config here, because Snakemake's own reader answers a bad file with a traceback.
CONFIG_VARIABLE = "_QUANTMILL_CONFIGFILES"

# Snakemake reads a module's Snakefile anew for each `use rule`, so a workflow's plan is kept here with its `config`.
_loaded: dict[int, tuple[Mapping[str, Any] | None, Rules]] = {}


def configfiles(named: Sequence[str | Path], overrides: Mapping[str, Any] | None = None) -> list[Path]:
    """Return the config files to read. The default one is used only if none is named, so it leaks into no other."""
    if named:
        return [Path(name).expanduser() for name in named]
    if Path(paths.DEFAULT_CONFIG).exists():
        return [Path(paths.DEFAULT_CONFIG)]
    if overrides:
        return []
    raise QuantmillError(f"there is no {paths.DEFAULT_CONFIG} here; run `quantmill init`, or pass --configfile")


def command(named: Sequence[str], flags: Sequence[str], *, for_display: bool = False) -> list[str]:
    """Return the command line that starts Snakemake with these config files."""
    os.environ[CONFIG_VARIABLE] = "\n".join(str(Path(name).expanduser().absolute()) for name in named)
    logger = ["--logger", "quantmill"] if for_display else []
    words = [sys.executable, "-P", "-m", "snakemake", *logger, "--snakefile", str(SNAKEFILE)]
    if not any(flag.startswith("--workflow-profile") for flag in flags) and not Path("profiles/default").exists():
        words += ["--workflow-profile", str(paths.bundled("profiles/default"))]
    return [*words, *flags]


def make_plan(configs: Sequence[Path], overrides: Mapping[str, Any] | None = None, **how: Any) -> Manifest:
    config = config_file.load(configs, overrides)
    lock_path = paths.lock_for(configs[-1] if configs else Path(paths.DEFAULT_CONFIG))
    return _plan(config, lock_path, **how)


def _plan(config: Config, lock_path: Path, *, machine: Machine | None = None, **how: Any) -> Manifest:
    pins = resolver.resolve(config, lock_path, **how)
    config = choices.settle(config, pins, machine)
    manifest = Plan(config, pins).manifest
    while migration.migrate(manifest):  # The plan depends on the notes on edited headers, which a migration moves.
        manifest = Plan(config, pins).manifest
    Workloads(manifest).check_memory_limits()
    return manifest


def load_plan(workflow: Any) -> Rules:
    """Return the plan for a Snakefile's `workflow` object. Bad input ends the run with one message."""
    snakemake = Snakemake(workflow)
    with _refusing():
        if snakemake.moves_paths:
            raise QuantmillError(
                f"the module's results must stay in {paths.RESULTS}/; remove its `prefix` or `replace_prefix`, "
                "and move the whole run with --directory"
            )
        if id(workflow) not in _loaded:
            _loaded[id(workflow)] = (snakemake.module_config, _load(snakemake))
        config, plan = _loaded[id(workflow)]
        if config != snakemake.module_config:
            raise QuantmillError("a directory has one catalog; import quantmill once, with all models in one `config`")
    return plan


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (QuantmillError, OSError) as error:
        refuse(error)


def _manifest(snakemake: Snakemake) -> Manifest:
    if snakemake.on_node:  # A node has no network, and the config may have been edited while the job waited.
        return Manifest.load()
    cluster_gpus = "gpu_partition" in snakemake.default_resources
    if snakemake.module_config is not None:
        try:
            config = config_file.parse(snakemake.module_config)
        except QuantmillError as error:
            raise QuantmillError(f"the module's config: {error}") from error
        return _plan(config, paths.lock_for(Path(paths.DEFAULT_CONFIG)), cluster_gpus=cluster_gpus)
    named = snakemake.configfiles or [name for name in os.environ.get(CONFIG_VARIABLE, "").split("\n") if name]
    return make_plan(configfiles(named, snakemake.overrides), snakemake.overrides, cluster_gpus=cluster_gpus)


def _load(snakemake: Snakemake) -> Rules:
    if not (sys.stderr.isatty() or progress.is_shown()):
        os.environ |= progress.FOR_FILE
    plan = Rules(_manifest(snakemake), snakemake)
    snakemake.spare({str(spec.link.artifact) for spec in plan.manifest.jobs if spec.link.is_variant})
    snakemake.keep_local({name for name, kind in job_kinds().items() if kind.local})
    if snakemake.on_node:
        os.environ[locks.NODE_VARIABLE] = "1"
        return plan
    gpu_types = plan.manifest.parsed_config().evaluate.gpu_types
    if "slurm_partition" in snakemake.default_resources:
        _check_cluster(plan, gpu_types)
    else:
        _limit_to_workstation(snakemake, gpu_types)
    if not snakemake.is_dry_run:
        snakemake.before_changes(_claim_directory)
        snakemake.around_jobs(partial(_run, plan))
    handler = snakemake.log_handler
    if handler and not handler.must_list_jobs:
        handler.listener = events.Reporter(plan)
    return plan


def _claim_directory() -> None:
    with _refusing():
        locks.claim_directory()


def _check_cluster(plan: Rules, gpu_types: list[str]) -> None:
    cluster = plan.machine
    assert isinstance(cluster, Cluster)
    plan.snakemake.set_limit("turn", 1)
    if cluster.nodes is not None:
        slurm.select(cluster.nodes, cluster.partition(False))
    counts = [cluster.most_gpus(kind) for kind in gpu_types or [""]]
    if not all(counts) and not plan.snakemake.overrides_resources:
        print(f"The partition {cluster.partition(True)} has no GPUs, so all runs on CPUs", file=sys.stderr)


def _limit_to_workstation(snakemake: Snakemake, gpu_types: list[str]) -> None:
    """Set the limits that were not given to the machine's. In the default profile they would override a cluster's."""
    cores, jobs = snakemake.given_limits
    if jobs and cores is None:  # This is `--jobs` with another executor.
        return
    if gpu_types:
        raise QuantmillError("evaluate.gpu_types: only SLURM can choose a GPU; use profiles/slurm, or remove the key")
    snakemake.set_cores(cores or devices.cores())
    if not jobs:
        snakemake.set_limit("mem_mb", snakemake.limit("mem_mb") or devices.ram_bytes() // 10**6)
        os.environ[devices.MEMORY_VARIABLE] = str(snakemake.limit("mem_mb"))
        if gpus := len(devices.gpu_ids()):
            snakemake.set_limit("gpu", min(snakemake.limit("gpu") or gpus, gpus))


def _run(plan: Rules, run_jobs: Callable[[], bool]) -> bool:
    """Run the jobs, and end with the catalog unless the run only downloads, or has only another workflow's jobs."""
    outputs = plan.snakemake.outputs_to_make()
    due = [spec for spec in plan.assessment.due if spec.link.record in outputs]
    _start(plan, due)
    succeeded = run_jobs()
    if all(map(is_download, due)):
        return succeeded
    if succeeded or all(spec.link.is_done() for spec in due):
        _finish()
    else:
        _finish_failed(plan)
    return succeeded


def _start(plan: Rules, due: Sequence[Spec]) -> None:
    """Prepare a real run, which is the only kind that deletes anything. One that cannot fit on the disk ends here."""
    manifest, machine = plan.manifest, plan.machine
    try:
        budget = forecast.check_disk(manifest, due)
        if budget and all(map(is_download, due)):
            _check_room_for_all(budget)
        elif budget:
            plan.snakemake.pace(Pacer(budget))
        if plan.is_deployed:
            _deploy(plan.snakemake)
        if any(spec.step in ("upload", "release", "publish") for spec in due):
            print(*audience.notice(manifest), sep="\n", file=sys.stderr)
        if any(spec.step in ("upload", "publish") for spec in due):
            _check_hub(manifest)
        plan.assessment.discard_damaged()
        files.sweep(Path(paths.MANIFEST))
        manifest.save()
        if isinstance(machine, Cluster):
            used = {spec.parents["engine"].fingerprint for spec in due if "engine" in spec.parents}
            for spec in (spec for spec in manifest.jobs if spec.link.fingerprint in used):
                provision.fetch_for_nodes(EngineRequest.model_validate(spec.settings), gpus=bool(machine.most_gpus()))
        elif any(map(uses_gpu, due)):
            _check_gpus(plan, due)
        _warn_of_memory(plan, due)
        if isinstance(machine, Cluster):
            _warn_of_time(plan, due)
            submitted = (spec for spec in due if not spec.kind.local)
            slurm.note_scratch({spec.link.fingerprint: plan.request(spec).scratch_mb for spec in submitted})
        for caution in forecast.cautions(manifest, due):
            print(f"warning: {caution}", file=sys.stderr)
        for note in [*kept_models.notes(manifest), *changes.describe(changes.outdated(manifest, due))]:
            print(note, file=sys.stderr)
        handler = plan.snakemake.log_handler
        if handler and isinstance(handler.listener, events.Reporter):
            handler.listener.planned(due)
    except (QuantmillError, OSError) as error:
        plan.snakemake.unlock()
        refuse(error)


def _check_room_for_all(budget: Budget) -> None:
    """Refuse downloads that fit within `max_disk` only if one is deleted for the next."""
    added_bytes = sum(stage.needed_bytes for stage in budget.stages)
    if added_bytes and (needed_bytes := budget.used_bytes() + added_bytes) > budget.limit_bytes:
        raise QuantmillError(
            f"max_disk: all downloads at once need {text.size(needed_bytes)}, and {text.size(budget.limit_bytes)} is "
            "allowed; allow more, or use `quantmill run`, which fetches each model in its turn"
        )


def _deploy(snakemake: Snakemake) -> None:
    deployment.link_code()
    if "apptainer" in snakemake.deployment:
        if deployment.IMAGE in snakemake.images:
            deployment.check_image()
        deployment.open_container()


def _check_gpus(plan: Rules, due: Sequence[Spec]) -> None:
    """Refuse a run on a workstation whose jobs would not reach its GPUs. A deployed job checks its own libraries."""
    if devices.is_mac():
        print("On a Mac, llama.cpp uses the GPU where it can, and torch uses the CPU", file=sys.stderr)
    elif not devices.gpu_ids():
        print("No NVIDIA GPU is visible, so the work is done on the CPU", file=sys.stderr)
    elif not plan.is_deployed:
        gpu_check.check(plan.manifest, due)
        os.environ[gpu_check.DONE_VARIABLE] = "1"


def _check_hub(manifest: Manifest) -> None:
    """Refuse a run that could not upload its files, before it makes them."""
    transfer.require_token()
    claims.check(manifest)


def _warn_of_memory(plan: Rules, due: Sequence[Spec]) -> None:
    """Name the jobs that ask for more memory than is allowed, because Snakemake lowers their requests silently."""
    limit_mb, asked = plan.snakemake.limit("mem_mb"), Counter[str]()
    for spec in (spec for spec in due if limit_mb and "model" in spec.key):
        asked[spec.step] = max(asked[spec.step], int(plan.request(spec).resources["mem_mb"] or 0))
    if over := [f"{kind} ({size_mb} MB)" for kind, size_mb in asked.items() if size_mb > limit_mb]:
        print(
            f"warning: these may need more than the {limit_mb} MB allowed, and will run alone: "
            f"{', '.join(over)}; `max_memory` binds the methods that take it",
            file=sys.stderr,
        )


def _warn_of_time(plan: Rules, due: Sequence[Spec]) -> None:
    """Name the kinds of job that are expected to outlast a cluster's time limit, to which their requests are cut."""
    over = {}
    for spec in (spec for spec in due if not spec.kind.local):
        limit_minutes = plan.request(spec).most_minutes
        if limit_minutes and plan.estimated_seconds(spec) > 60 * limit_minutes:
            over[spec.step] = limit_minutes
    if over:
        kinds = ", ".join(f"{kind} ({minutes} minutes)" for kind, minutes in over.items())
        print(
            f"warning: these may outlast their time limit: {kinds}; use a partition with a longer one, "
            "or raise the model's `scatter`",
            file=sys.stderr,
        )


def _finish() -> None:
    """Show the catalog, or have the display show it once its bars are gone."""
    if progress.is_shown():
        events.Event(kind="catalog").send()
    else:
        show_catalog()


def show_catalog() -> None:
    if Path(paths.CATALOG_TABLE).exists():
        table = Path(paths.CATALOG_TABLE).read_text(encoding="utf-8")
        print("\n" + table.encode(sys.stdout.encoding, errors="replace").decode(sys.stdout.encoding))
        print(f"The catalog is in {Path(paths.CATALOG_TABLE).parent.absolute()}; open index.html there", flush=True)


def _finish_failed(plan: Rules) -> None:
    """Write the catalog of what there is. Without its record, the next run writes it again."""
    try:
        Path(job_kinds()["catalog"].record).unlink(missing_ok=True)
        exports.write(plan.manifest)
    except (QuantmillError, OSError) as error:
        print(f"error: cannot write the catalog: {error}", file=sys.stderr)
    else:
        _finish()
        _publish_the_rest(plan.manifest)


def _publish_the_rest(manifest: Manifest) -> None:
    """Upload the cards and the catalog of the variants that are complete, if nothing but failures keeps them back."""
    if not (manifest.publish and manifest.publish.upload):
        return
    from quantmill.release import hub_sync

    try:
        found = staleness.assess(manifest)
        if any(spec.key and spec.link.error() for spec in found.due) and not found.untried(manifest):
            sent = hub_sync.send(manifest, hub_sync.settled(manifest))
            for warning in sent.warnings:
                print(f"warning: {warning}", file=sys.stderr)
            print("The variants that are complete are published, with their cards", file=sys.stderr)
    except (QuantmillError, OSError) as error:
        print(f"error: cannot publish the cards: {error}", file=sys.stderr)
